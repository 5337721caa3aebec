"""Training gives one model, however the global batch is split."""

import json

import pytest
import torch
import transformers

from tests.helpers import tiny
from tests.helpers.launch import history, results, script, slow, spawn, weight_gap
from utils_common.training.passes import Layout

pytestmark = pytest.mark.cpu
PLAIN_SGD = "--optim sgd --max_grad_norm 0 --learning_rate 0.1 --logging_steps 1 --save_strategy no"


@pytest.mark.parametrize("task", ["glue", slow("qa"), "clm"])
def test_weights_losses_and_gradient_norms_agree_across_splits(flags, tmp_path, task):
    common = f"{flags(task)} --do_train --num_train_epochs 2 --max_train_samples 29 {PLAIN_SGD}"
    script(task, f"{common} --learning_rate 0 --output_dir {tmp_path}/untrained").ok()
    for ranks, batch, accumulation in (1, 12, 1), (2, 3, 2), (3, 4, 1):
        folder, split = (
            tmp_path / str(ranks),
            f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {accumulation}",
        )
        script(task, f"{common} {split} --output_dir {folder}", ranks).ok()
        assert weight_gap(folder, tmp_path / "1") < 1e-5
        assert results(folder) == pytest.approx(results(tmp_path / "1"), abs=1e-5)
        for key in ("loss", "grad_norm"):
            assert history(folder, key) == pytest.approx(history(tmp_path / "1", key), abs=1e-5)
    assert weight_gap(tmp_path / "1", tmp_path / "untrained") > 1e-3  # a hundred times the tolerance


def summed_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


def take_one_step(folder, count, language_model, loss_function):
    data, model = (
        tiny.rows(count, language_model, longest=120),
        tiny.gpt2() if language_model else tiny.bert(),
    )
    parts = {"train_dataset": data, "compute_loss_func": loss_function}
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = tiny.trainer(
        folder, model, trainer=parts, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0, **sizes
    )
    trainer.evaluate(data)  # this must not keep DDP away from the training that follows
    return trainer.train().training_loss, {
        name: weight.detach().numpy() for name, weight in model.named_parameters()
    }


@pytest.mark.parametrize(
    ("count", "language_model", "loss_function"),
    [(13, False, None), (2, False, None), (13, True, None), (13, False, summed_loss)],
)
def test_one_step_equals_a_plain_loop(tmp_path, count, language_model, loss_function):
    model, total, targets = tiny.gpt2() if language_model else tiny.bert(), 0, 0
    for row in tiny.rows(count, language_model, longest=120):
        logits, labels = model(torch.tensor([row["input_ids"]])).logits, torch.tensor([row["labels"]])
        logits, labels = (logits[0, :-1], labels[0, 1:]) if language_model else (logits, labels)
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        targets += len(labels)
    (total / targets).backward()
    for loss, trained in spawn(3, take_one_step, tmp_path, count, language_model, loss_function).ok().values:
        assert loss == pytest.approx(total.item() / targets, abs=1e-5)
        for name, weight in model.named_parameters():
            torch.testing.assert_close(
                torch.from_numpy(trained[name]), weight - weight.grad, atol=1e-5, rtol=0
            )


def watch_batches(folder, kind, own_loss):
    seen = []
    parts = {
        "train_dataset": kind(tiny.rows(30, longest=400)),
        "compute_loss_func": summed_loss if own_loss else None,
    }
    length = {"max_steps": 6} if kind is tiny.Stream else {"num_train_epochs": 2}
    trainer = tiny.trainer(folder, trainer=parts, per_device_train_batch_size=6, **length)
    trainer.passes.layout = Layout.PADDED  # flat passes have less need to split

    def note(model, _, inputs):
        if trainer.is_in_train:  # and no probe's pass
            seen.append((trainer.state.global_step, (inputs["input_ids"][:, 0] - 4).tolist()))

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    return seen


@pytest.mark.parametrize("kind", [list, tiny.SizedStream, tiny.Stream])
def test_each_row_is_used_once_an_epoch(tmp_path, kind):
    batches = sum(spawn(2, watch_batches, tmp_path, kind, False).ok().values, [])
    steps = [sorted(row for step, rows in batches if step == number for row in rows) for number in range(6)]
    assert [len(rows) for rows in steps] == [12, 12, 6] * 2
    assert sorted(sum(steps[:3], [])) == sorted(sum(steps[3:], [])) == list(range(30))
    assert (steps[0] != steps[3]) == (kind is list)
    assert len(batches) > 2 * 6  # the steps were split by length


def train_on_a_wrong_length(folder, claimed):
    kind = type("Wrong", (tiny.Stream,), {"__len__": lambda self: claimed})
    tiny.trainer(folder, trainer={"train_dataset": kind(tiny.rows(24))}).train()


@pytest.mark.parametrize("claimed", [16, 23, 25])
def test_a_stream_must_be_as_long_as_it_says(tmp_path, claimed):
    assert f"does not hold {claimed} rows" in spawn(1, train_on_a_wrong_length, tmp_path, claimed).log


def test_a_users_own_loss_gets_whole_batches(tmp_path):
    batches = spawn(1, watch_batches, tmp_path, list, True).ok().values[0]
    assert [len(rows) for _, rows in batches] == [6] * 10


def test_evaluating_and_loader_workers_leave_the_model_alone(flags, tmp_path):
    common = f"{flags('glue', dropout=True)} --do_train --max_steps 6"
    script("glue", f"{common} --output_dir {tmp_path}/a", 2).ok()
    busy = "--eval_strategy steps --eval_steps 2 --eval_on_start --dataloader_num_workers 1"
    script("glue", f"{common} {busy} --output_dir {tmp_path}/b", 2).ok()
    assert weight_gap(tmp_path / "a", tmp_path / "b") == 0


def train_into_nan(folder):
    def loss(outputs, labels, num_items_in_batch):
        poisoned = trainer.state.global_step == 2 and trainer.args.process_index == 1
        return summed_loss(outputs, labels, num_items_in_batch) + (torch.nan if poisoned else 0)

    trainer = tiny.trainer(
        folder, trainer={"train_dataset": tiny.rows(99), "compute_loss_func": loss}, save_steps=1
    )
    trainer.train()


def test_a_nan_loss_on_one_rank_stops_all_and_names_the_step(tmp_path):
    job = spawn(2, train_into_nan, tmp_path)
    assert job.codes == [1, 1]
    assert all("at step 3 the loss is nan" in log for log in job.logs)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


def train_with_overflow(folder):
    trainer = tiny.trainer(
        folder, trainer={"train_dataset": tiny.rows(40)}, max_steps=4, logging_steps=1, optim="sgd"
    )
    # accelerate makes a scaler only for GPUs. This one starts so high that the first steps overflow.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-20)
    trainer.model.classifier.weight.data *= 100
    trainer.train()
    return trainer.state.log_history


def test_a_step_that_loss_scaling_skips_is_normal(tmp_path):
    steps = spawn(1, train_with_overflow, tmp_path).ok().values[0][:4]
    assert not torch.tensor(steps[0]["grad_norm"]).isfinite()
    assert steps[0]["learning_rate"] == steps[1]["learning_rate"] > steps[3]["learning_rate"]


@pytest.mark.parametrize("task", [slow("qa"), "clm"])
def test_gradient_checkpointing_changes_nothing_and_bf16_little(flags, tmp_path, task):
    common = f"{flags(task)} --do_train --do_eval --max_steps 3 --gradient_accumulation_steps 2 {PLAIN_SGD}"
    for name, extra in {"plain": "", "recomputed": "--gradient_checkpointing", "bf16": "--bf16"}.items():
        script(task, f"{common} {extra} --output_dir {tmp_path}/{name}", 2).ok()
    assert weight_gap(tmp_path / "plain", tmp_path / "recomputed") < 1e-6
    assert 0 < weight_gap(tmp_path / "plain", tmp_path / "bf16") < 1e-2
    assert results(tmp_path / "bf16")["eval_loss"] == pytest.approx(
        results(tmp_path / "plain")["eval_loss"], abs=0.02
    )


def test_a_bf16_checkpoint_is_trained_in_float32(flags, tmp_path, models):
    tiny.gpt2().bfloat16().save_pretrained(tmp_path / "half")
    command = f"{flags('clm', tmp_path / 'half')} --tokenizer_name {models}/gpt2 --do_train --max_steps 1"
    script("clm", f"{command} --output_dir {tmp_path}/out").ok()
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float32
