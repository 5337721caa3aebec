"""The three scripts on the pretend GPU, offline: they give the CPU's results, with few launches and waits."""

import re
from functools import partial

import pytest
import torch

from benchmarks import launches
from tests.helpers import chats, faults, pretend, tiny, zoo
from tests.helpers.launch import (
    ROOT,
    SAMPLES,
    alone,
    edited,
    history,
    lines,
    results,
    script,
    slow,
    weight_gap,
)
from tools.pretend_gpu import KIND, USAGE
from utils_common.training.loop import saved

pytestmark = pytest.mark.cpu
STEPS = "--do_train --do_eval --max_steps 4 --save_steps 2 --logging_steps 1 --max_eval_samples 9"
SGD = f"{STEPS} --optim sgd --learning_rate 0.1"
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(scope="module")
def jobs(flags, tmp_path_factory):
    base = chats.save(tmp_path_factory.mktemp("chat"), num_key_value_heads=1)
    chat = " ".join(f"--{split}_file {SAMPLES}/chat_dev.jsonl" for split in ("train", "validation", "test"))
    predict = "--check_saved_model true --do_predict --max_predict_samples 5 --test_file"
    return {
        "glue": ("glue", f"{flags('glue')} {predict} {SAMPLES}/reviews_dev.csv"),
        "qa": ("qa", f"{flags('qa')} {predict} {SAMPLES}/questions_dev.json"),
        "text": ("clm", flags("clm")),
        "chat": ("clm", f"--model_name_or_path {base} {chat} --do_predict --max_new_tokens 4"),
    }


@pytest.mark.parametrize("job", ["glue", slow("qa"), slow("text"), "chat"])
def test_a_run_that_is_killed_and_resumed_gives_the_cpus_results(jobs, tmp_path, job):
    task, command = jobs[job][0], f"{jobs[job][1]} {SGD} --output_dir {tmp_path}"
    script(task, f"{command}/cpu").ok()
    killed = script(
        task, f"{command}/gpu", before=partial(pretend.install, partial(faults.at_step, 3, faults.kill))
    )
    assert killed.codes == [-9], killed.log
    resumed = script(task, f"{command}/gpu", before=pretend.install).ok()
    assert "pretend GPU" in resumed.log and "resuming from" in resumed.log
    assert weight_gap(tmp_path / "cpu", tmp_path / "gpu") < 1e-5
    assert results(tmp_path / "gpu") == pytest.approx(results(tmp_path / "cpu"), rel=1e-4, abs=1e-6)
    for path in tmp_path.glob("cpu/*_predictions.jsonl"):
        said = (
            [row.get("prediction", row.get("generation")) for row in lines(one)]
            for one in (path, tmp_path / "gpu" / path.name)
        )
        assert next(said) == next(said)


def count_from_step_1():
    """But not in the check of the saved folder, which is meant to run in full precision."""

    def check_uncounted(trainer):
        counted = USAGE.product_types.copy()
        check(trainer)
        USAGE.product_types = counted

    check, saved.check = saved.check, check_uncounted
    faults.at_step(0, USAGE.product_types.clear, None, "on_step_begin")


@pytest.mark.parametrize(
    ("job", "precision"), [("glue", "fp16"), slow("qa", "bf16"), slow("text", "fp16"), ("chat", "bf16")]
)
def test_lora_in_half_precision_trains_generates_and_reloads(jobs, tmp_path, job, precision):
    task, command = jobs[job][0], f"{jobs[job][1]} --{precision} --output_dir {tmp_path}"
    lora = f"{STEPS} --use_peft --merge_adapter --learning_rate 0.01"
    before = partial(pretend.install, count_from_step_1)
    (usage,) = script(task, f"{command}/lora {lora}", before=before).ok().values
    assert set(usage.product_types) == {HALF[precision]}
    assert not usage.cudnn_plans
    again = f"--do_eval --max_eval_samples 9 --model_name_or_path {tmp_path}/lora"
    script(task, f"{command}/again {again}", before=pretend.install).ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "lora")["eval_loss"]


def load_an_adapter(folder):
    """Returns where its file was read to."""
    import peft.peft_model

    from utils_common import lora

    places, load = [], peft.peft_model.load_peft_weights
    peft.peft_model.load_peft_weights = lambda name, device, **options: (
        places.append(device) or load(name, device="cpu", **options)
    )
    peft.get_peft_model(tiny.bert(), peft.LoraConfig()).save_pretrained(folder)
    assert peft.utils.infer_device() == KIND
    lora.load_adapter(tiny.bert(), str(folder), False, {})
    return places


def test_an_adapter_is_not_read_onto_the_first_gpu(tmp_path):
    assert pretend.alone(load_an_adapter, tmp_path) == ["cpu"]


def overflow_in_step_2(folder, optimiser):
    settings = {"fp16": True, "optim": optimiser, "max_steps": 4, "logging_steps": 1, "learning_rate": 4e-3}
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.rows(8)}, **settings)
    trainer.accelerator.scaler = torch.amp.GradScaler(KIND, init_scale=64)
    trainer.model.to(KIND).classifier.bias.register_hook(
        lambda gradient: gradient * (torch.inf if trainer.state.global_step == 1 else 1)
    )
    trainer.train_and_save()


@pytest.mark.parametrize("optimiser", ["adamw_torch_fused", "adamw_torch"])
def test_the_schedule_stands_still_in_a_step_that_fp16_skips(tmp_path, optimiser):
    pretend.alone(overflow_in_step_2, tmp_path, optimiser)
    assert list(history(tmp_path, "learning_rate").values()) == pytest.approx([4e-3, 3e-3, 3e-3, 2e-3])


def train_a_model_of_my_own(folder):
    model = zoo.HEADS["clm"].from_pretrained(zoo.save(folder / "base", "llama", "clm"))
    parts = {"train_dataset": tiny.rows(4, language_model=True)}
    return tiny.trainer(folder / "out", model, trainer=parts, max_steps=1).train().global_step


def test_a_script_of_your_own_downloads_no_kernels(tmp_path):
    assert pretend.alone(train_a_model_of_my_own, tmp_path) == 1


def test_kernels_that_cannot_be_fetched_are_refused_before_any_work(jobs, tmp_path):
    command = f"{jobs['chat'][1]} {STEPS} --use_kernels --output_dir {tmp_path}"
    assert "Training" not in script("clm", command, before=pretend.install).refused("--use_kernels").log


def note_kernels():
    """The Hub has a kernel for no layer. Returns the mode of each look for them."""
    from transformers.integrations import hub_kernels

    modes = []
    hub_kernels._kernels_kernelize = lambda model, device, mode, **_: modes.append((device, mode.name))
    pretend.install(partial(faults.at_step, 0, partial(modes.append, "step 1"), None, "on_step_begin"))
    return modes


def test_use_kernels_fetches_them_for_both_modes_at_the_start(jobs, tmp_path):
    command = f"{jobs['chat'][1]} {STEPS} --use_kernels --output_dir {tmp_path}"
    (modes,) = script("clm", command, before=note_kernels).ok().values
    assert set(modes[: modes.index("step 1")]) == {("cuda", "TRAINING"), ("cuda", "INFERENCE")}


def count_attention_from_step_1():
    faults.at_step(0, partial(setattr, USAGE, "quadratic_attention", 0), None, "on_step_begin")


@pytest.mark.parametrize("passes", ["True", "False"])
def test_grouped_queries_in_float32_avoid_the_quadratic_kernel(jobs, tmp_path, passes):
    mine = edited("clm", tmp_path / "mine.py", "takes_flat_passes = True", f"takes_flat_passes = {passes}")
    # The check's few tokens go through the model as plain transformers loads it.
    command = f"{jobs['chat'][1]} {STEPS} --check_saved_model false --output_dir {tmp_path}/out"
    (usage,) = script(mine, command, before=partial(pretend.install, count_attention_from_step_1)).ok().values
    assert usage.quadratic_attention == 0 < usage.launches["_scaled_dot_product_flash_attention_for_cpu"]


def read_the_switches(folder, tf32):
    """As the compiler does when it tunes a matrix product or a convolution."""
    from torch._inductor.select_algorithm import create_precompile_key

    from utils_common import TrainingArguments

    TrainingArguments(folder, tf32=tf32, torch_compile_mode="max-autotune")
    return create_precompile_key("mm", "", []), torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("tf32", "expected"), [(True, ("mm::high", True)), (None, ("mm::highest", False))])
def test_max_autotune_can_read_the_tf32_switches(tmp_path, tf32, expected):
    assert pretend.alone(read_the_switches, tmp_path, tf32) == expected


@pytest.mark.parametrize("name", [name if name.endswith("step") else slow(name) for name in launches.CASES])
def test_launches_and_waits_beside_the_stock_trainers(tmp_path, name):
    ours, stock = alone(launches.count, launches.CASES[name], tmp_path)
    assert 0.8 * stock[0] < ours[0] <= 1.05 * stock[0] and ours[1] <= 1


def tokens_that_reach_a_layer(folder, cost):
    from utils_common.batching import flat

    flat.LAUNCHES_COST, seen = cost, []
    trainer = tiny.trainer(folder, per_device_eval_batch_size=2)
    layer = trainer.model.bert.encoder.layer[0].intermediate
    layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:2].numel()))
    rows = [{"input_ids": [9] * length, "labels": 0} for length in (90, 20, 12, 10)]
    return seen, trainer.evaluate(rows)["eval_loss"]


def test_a_pass_is_flat_only_where_its_padding_costs_more_than_the_launches(tmp_path):
    weights = sum(weight.numel() for weight in tiny.bert().bert.encoder.parameters())
    seen, loss = pretend.alone(tokens_that_reach_a_layer, tmp_path / "gpu", 50 * weights)
    on_cpu, its_loss = alone(tokens_that_reach_a_layer, tmp_path / "cpu", 50 * weights)
    assert (seen, on_cpu) == ([110, 24], [110, 22]) and loss == pytest.approx(its_loss, abs=1e-6)


@pytest.mark.parametrize("edit", ['inputs["labels"][:, 1] = 7', 'inputs["labels"] = inputs["input_ids"]'])
def test_the_head_follows_labels_that_a_loss_has_changed_on_the_device(jobs, tmp_path, edit):
    last = "        return self.next_token_loss"
    mine = edited("clm", tmp_path / "mine.py", last, f"        {edit}\n{last}")
    command = f"{jobs['chat' if 'input_ids' in edit else 'text'][1]} {SGD} --output_dir {tmp_path}"
    script(mine, f"{command}/cpu").ok()
    script(mine, f"{command}/gpu", before=pretend.install).ok()
    assert weight_gap(tmp_path / "cpu", tmp_path / "gpu") < 1e-5
    assert results(tmp_path / "gpu") == pytest.approx(results(tmp_path / "cpu"), rel=1e-4)


def test_one_file_asks_for_the_kind_of_device():
    asks = re.compile(r"""["']cuda|torch\.cuda|\.is_(cuda|cpu)\b(?!\()|device\.type [!=]=""")
    sources = [path for folder in ("utils_*", "examples") for path in ROOT.glob(f"{folder}/**/*.py")]
    found = {path.name for path in sources if asks.search(path.read_text().replace('"cudagraphs"', ""))}
    assert found == {"devices.py"}
