"""`./run_all.sh smoke`: does this machine train on two processes? On its GPUs, if it has any."""

import os
from functools import partial

import pytest

from tests.helpers import chats, faults
from tests.helpers.compiled import MODES, check_compiled_run
from tests.helpers.launch import (
    GPUS,
    SAMPLES,
    commands,
    placement,
    read,
    results,
    script,
    script_path,
    torchrun,
    weight_gap,
)
from tools.events import read_events

pytestmark = pytest.mark.smoke
TASKS = ("glue", "qa", "clm")
BEST = "--do_train --max_steps 6 --eval_strategy steps --eval_steps 2 --save_steps 2 --load_best_model_at_end"
ON_GPUS = GPUS > 0
TOLERANCE = 1e-4 if ON_GPUS else 0  # GPU kernels need not sum in the same order twice


@pytest.fixture(autouse=True)
def _ran_on(request, _hide_gpus):
    """For the table. Each forked rank asserts its device, and `launch` reads it from the log."""
    ranks = 1 if request.node.name.endswith("with_one_rank") else 2
    request.node.user_properties.append(("ran on", "{} x {} {}".format(ranks, *placement(ranks))))


def launch(ranks, task, command):
    device, backend = placement(ranks)
    job = commands(
        f"{torchrun(ranks)} {script_path(task)} {command} --ddp_backend {backend}", env=os.environ
    ).ok()
    assert f"over {backend}" in job.log and (" x cpu" in job.log) == (device == "cpu")


def test_torchrun_with_one_rank(flags, tmp_path):
    launch(1, "clm", f"{flags('clm')} {BEST} --output_dir {tmp_path}")


@pytest.mark.parametrize("task", TASKS)
def test_torchrun_best_model_and_one_against_two(flags, tmp_path, task):
    launch(2, task, f"{flags(task)} {BEST} --output_dir {tmp_path}/two")
    script(task, f"{flags(task, tmp_path / 'two')} --do_eval --output_dir {tmp_path}/one").ok()
    one, two = (results(tmp_path / name, "eval") | {"epoch": 0} for name in ("one", "two"))
    assert one == pytest.approx(two, abs=TOLERANCE, rel=TOLERANCE)
    assert two["eval_loss"] == pytest.approx(
        read(tmp_path / "two/trainer_state.json")["best_metric"], abs=TOLERANCE
    )
    events = read_events(tmp_path / "two")
    for key in (key for key in two if key.startswith("eval_")):
        assert [step for step, _ in events[key.replace("_", "/", 1)]] == [2, 4, 6]
        assert events[f"final/{key}"] == [(6, pytest.approx(two[key]))]


@pytest.mark.parametrize("task", TASKS)
def test_kill_and_resume(flags, tmp_path, task):
    command = (
        f"{flags(task, dropout=True)} {BEST} --optim sgd --learning_rate 0.1 --ddp_timeout 60 "
        f"--output_dir {tmp_path}"
    )
    script(task, f"{command}/whole", 2).ok()
    assert (
        0 not in script(task, f"{command}/broken", 2, before=partial(faults.at_step, 3, faults.kill, 1)).codes
    )
    assert "resuming from" in script(task, f"{command}/broken", 2).ok().log
    assert weight_gap(tmp_path / "whole", tmp_path / "broken") <= TOLERANCE


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "precision", ["bf16", pytest.param("fp16", marks=pytest.mark.skipif(not ON_GPUS, reason="needs GPUs"))]
)
def test_mixed_precision(flags, tmp_path, task, precision):
    for name, extra in ("full", ""), ("mixed", f"--{precision}"):
        script(task, f"{flags(task)} {BEST} --max_steps 12 {extra} --output_dir {tmp_path}/{name}", 2).ok()
    full, mixed = (results(tmp_path / name)["eval_loss"] for name in ("full", "mixed"))
    assert 0 < abs(mixed - full) < 0.02


@pytest.mark.parametrize(("task", "mode"), list(zip(("clm", "qa", "glue"), MODES, strict=True)))
def test_compile_with_accumulation(flags, tmp_path, task, mode):
    check_compiled_run(flags, tmp_path, task, mode)


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[pytest.mark.cpu] * (GPUS == 1)) for task in TASKS]
)
def test_fsdp2(flags, tmp_path, task):
    for name, extra in ("ddp", ""), ("fsdp", "--fsdp"):
        command = f"{flags(task)} {BEST} --optim sgd --learning_rate 0.1 {extra}"
        script(task, f"{command} --output_dir {tmp_path}/{name}", 2).ok()
    assert weight_gap(tmp_path / "ddp", tmp_path / "fsdp") < 1e-5 + TOLERANCE


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_one_ranks_failure_ends_the_job(flags, tmp_path, fault):
    before = partial(faults.at_step, 2, getattr(faults, fault), 1, "on_step_begin")
    job = script("glue", f"{flags('glue')} {BEST} --output_dir {tmp_path}", 2, before=before)
    assert 0 not in job.codes and job.seconds_apart < 30
    assert not read(tmp_path / "run_record.json")["finished"]


def test_chat_lora_generation_and_merging(tmp_path):
    data = " ".join(f"--{split}_file {SAMPLES}/chat_dev.jsonl" for split in ("train", "validation", "test"))
    command = f"{data} --do_eval --do_predict --max_new_tokens 8 --output_dir {tmp_path}"
    lora = f"{BEST} --use_peft --merge_adapter --learning_rate 0.01"
    script("clm", f"--model_name_or_path {chats.save(tmp_path / 'base')} {lora} {command}/two", 2).ok()
    script("clm", f"--model_name_or_path {tmp_path}/two/merged {command}/one").ok()
    one, two = (tmp_path / name for name in ("one", "two"))
    assert results(one)["eval_loss"] == pytest.approx(results(two)["eval_loss"], abs=1e-4)
    assert (one / "predict_predictions.jsonl").read_text() == (two / "predict_predictions.jsonl").read_text()
