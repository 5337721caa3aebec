"""The weights' types, 4 bits, and what is saved in which type."""

import json
import re
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import faults, plain, tiny, zoo
from tests.helpers.launch import alone, read, results, script, slow, weight_gap
from utils_common.storage.identity import differences
from utils_common.storage.weights import BASE_DIGEST

pytestmark = pytest.mark.cpu


def in_bfloat16(folder, task, **settings):
    """A Llama's files in bfloat16. A classifier's head is new."""
    zoo.save(folder, "llama", "clm", hidden_size=64, intermediate_size=128, **settings)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder)
    return f"--model_name_or_path {folder} {plain.write_data(folder.parent / 'rows.jsonl', task)} --do_eval"


def types_in(folder):
    return {one.dtype for one in load_file(next(folder.glob("*model.safetensors"))).values()}


def note_types():
    seen = {}

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            for weight in (one for name, one in model.named_parameters() if "original_module" not in name):
                seen.setdefault(weight.requires_grad, set()).add(weight.dtype)

    transformers.trainer.DEFAULT_CALLBACKS.append(Watch)
    return seen


@pytest.mark.parametrize(
    ("task", "ranks", "extra"),
    [("glue", 1, ""), slow("qa", 1, ""), ("clm", 2, "--fsdp"), slow("glue", 2, "--fsdp")],
)
def test_an_adapter_is_float32_on_a_half_base_and_merges_in_float32(tmp_path, task, ranks, extra):
    command = f"{in_bfloat16(tmp_path / 'base', task)} --bf16 --output_dir {tmp_path}"
    lora = f"{plain.STEPS} --use_peft --merge_adapter {extra}"
    job = script(task, f"{command}/out {lora}", ranks, before=note_types).ok()
    assert job.values[0] == {True: {torch.float32}, False: {torch.bfloat16}}
    assert types_in(tmp_path / "out") == types_in(tmp_path / "out/merged") == {torch.float32}
    script(task, f"{command}/again --model_name_or_path {tmp_path}/out").ok()
    loss = results(tmp_path / "out")["eval_loss"]
    assert results(tmp_path / "again")["eval_loss"] == pytest.approx(loss, rel=0.01 if extra else 1e-6)
    if task == "clm":
        merged = peft.PeftModel.from_pretrained(plain.load(tmp_path / "base", task).float(), tmp_path / "out")
        assert plain.gap(plain.load(tmp_path / "out/merged", task), merged.merge_and_unload()) < 1e-7


def test_small_updates_are_kept_unless_pure_bf16_is_asked_for(tmp_path):
    command = f"{in_bfloat16(tmp_path / 'base', 'clm')} --do_train --max_steps 1 --learning_rate 1e-6"
    norms = {}
    for name, extra in (
        ("kept", "--dtype bfloat16"),
        ("pure", "--pure_bf16"),
        ("small", "--save_dtype bfloat16"),
    ):
        script("clm", f"{command} {extra} --output_dir {tmp_path}/{name}").ok()
        norms[name] = load_file(tmp_path / name / "model.safetensors")["model.norm.weight"]
    assert (norms["kept"] != 1).all() and (norms["pure"] == 1).all()
    assert [read(tmp_path / name / "config.json")["dtype"] for name in norms] == [
        "float32",
        "bfloat16",
        "bfloat16",
    ]
    assert norms["small"].dtype == torch.bfloat16 and "dtype" not in json.dumps(
        read(tmp_path / "kept/tokenizer_config.json")
    )


def test_the_check_says_how_far_rounding_moves_the_outputs(flags, tmp_path):
    command = f"{flags('clm')} --do_train --max_steps 1 --use_peft --merge_adapter --check_saved_model"
    log = script("clm", f"{command} --save_dtype bfloat16 --output_dir {tmp_path}").ok().log
    assert re.search(
        r"Saved in bfloat16, \S+merged gives outputs that differ by \d", log.partition("weakens")[2]
    )


def train_a_users_half_model(folder):
    trainer = tiny.trainer(
        folder, tiny.bert().bfloat16(), trainer={"train_dataset": tiny.rows(4)}, max_steps=1
    )
    trainer.train()
    return {weight.dtype for weight in trainer.model.parameters()}


def test_a_users_own_half_model_trains_in_float32(tmp_path):
    assert alone(train_a_users_half_model, tmp_path) == {torch.float32}


@pytest.mark.parametrize(
    ("task", "kind", "extra"),
    [
        ("clm", "llama", "--bf16"),
        slow("glue", "bert", ""),
        slow("qa", "bert", ""),
        slow("clm", "gpt2", ""),
        slow("glue", "deberta-v2", ""),
        slow("clm", "mamba", "--bf16"),
    ],
)
def test_4_bits_train_resume_reload_and_merge(tmp_path, task, kind, extra):
    base = zoo.save(tmp_path / "base", kind, task)
    data = f"{plain.write_data(tmp_path / 'rows.jsonl', task)} --do_eval {extra} --output_dir {tmp_path}"
    training = (
        f"--model_name_or_path {base} {plain.STEPS} --save_strategy steps --save_steps 1 --load_in_4bit"
    )
    script(task, f"{training} {data}/no").refused("--use_peft")
    training += " --use_peft --lora_dropout 0 --merge_adapter"
    types = script(task, f"{training} {data}/whole", 2, before=note_types).ok().values[0]
    assert torch.uint8 in types[False] and types[True] == {torch.float32}
    script(
        task,
        f"{training} {data}/broken",
        2,
        before=partial(faults.at_step, 1, faults.kill, 1, "on_step_begin"),
    )
    assert "resuming from" in script(task, f"{training} {data}/broken", 2).ok().log
    assert weight_gap(tmp_path / "whole", tmp_path / "broken") == 0
    loss = results(tmp_path / "whole")["eval_loss"]
    for name, model in ("again", "whole"), ("merged", "whole/merged"), ("before", "base --load_in_4bit"):
        script(task, f"--model_name_or_path {tmp_path}/{model} {data}/{name}").ok()
    again, merged, before = (results(tmp_path / name)["eval_loss"] for name in ("again", "merged", "before"))
    assert again == loss != before and merged == pytest.approx(loss, rel=5e-3 if extra else 1e-5)


@pytest.mark.parametrize(("is_half", "extra"), [(False, "--bf16"), slow(True, ""), slow(True, "--bf16")])
def test_an_adapter_starts_alike_with_and_without_fsdp(tmp_path, is_half, extra):
    command = in_bfloat16(tmp_path / "base", "glue")
    if not is_half:
        zoo.save(tmp_path / "base", "llama", "glue")
    for ranks in (1, 2):
        own = f"--use_peft {'--fsdp' * (ranks - 1)} {extra} --output_dir {tmp_path}/{ranks}"
        script("glue", f"{command} {plain.STEPS} {own}", ranks).ok()
    assert len({read(tmp_path / f"{n}/run_record.json")["identity"]["starting weights"] for n in (1, 2)}) == 1


def test_only_a_released_adapters_half_base_may_have_another_digest():
    old = {"mixed_precision": "bf16", "max_steps": 1, "starting weights": "a", "model settings": {}}
    new = old | {"starting weights": "b", "pure_bf16": False}
    assert differences(old, new) and not differences(old, new | {"model settings": {BASE_DIGEST: "c"}})


def test_the_attention_is_passed_on_and_no_flat_pass_replaces_it(flags, tmp_path):
    command = f"{flags('clm')} --do_eval --output_dir {tmp_path} --attn_implementation"
    assert "Passes: padded" in script("clm", f"{command} eager").ok().log
    assert "Passes: flat" in script("clm", f"{command} sdpa").ok().log
    script("clm", f"{command} flash_attention_2").refused("Cannot load")
