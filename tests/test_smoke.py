"""`./run_all.sh smoke`: does this machine train on two processes? NCCL on two GPUs, otherwise gloo."""

from functools import partial

import pytest

from tests.helpers import faults
from tests.helpers.compiled import MODES, check_compiled_run
from tests.helpers.launch import GPUS, commands, read, results, script, script_path, torchrun, weight_gap
from tools.events import read_events

pytestmark = pytest.mark.smoke
TASKS = ("glue", "qa", "clm")
BEST = "--do_train --max_steps 6 --eval_strategy steps --eval_steps 2 --save_steps 2 --load_best_model_at_end"
ON_GPUS = GPUS >= 2
TOLERANCE = 1e-4 if ON_GPUS else 0  # GPU kernels need not sum in the same order twice


@pytest.mark.parametrize("task", TASKS)
def test_torchrun_best_model_and_one_against_two(flags, tmp_path, task):
    job = commands(f"{torchrun()} {script_path(task)} {flags(task)} {BEST} --output_dir {tmp_path}/two").ok()
    assert f"over {'nccl' if ON_GPUS else 'gloo'}" in job.log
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
        script(task, f"{flags(task)} {BEST} {extra} --output_dir {tmp_path}/{name}", 2).ok()
    full, mixed = (results(tmp_path / name)["eval_loss"] for name in ("full", "mixed"))
    assert 0 < abs(mixed - full) < 0.02


@pytest.mark.parametrize(("task", "mode"), list(zip(("clm", "qa", "glue"), MODES, strict=True)))
def test_compile(flags, tmp_path, task, mode):
    check_compiled_run(flags, tmp_path, task, mode)
