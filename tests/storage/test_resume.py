"""A run that is killed, or runs out of disk, goes on as if nothing had happened."""

import random
import signal
import time
from functools import partial

import pytest

from tests.helpers import faults
from tests.helpers.launch import history, read, results, script, slow, weight_gap
from tools.events import read_events

pytestmark = pytest.mark.cpu
# Four steps an epoch. Saves, logs and evaluations each keep their own beat.
RUN = (
    "--do_train --max_train_samples 29 --per_device_train_batch_size 4 --num_train_epochs 3 "
    "--learning_rate 0.01 "
    "--save_steps 2 --save_total_limit 2 --logging_steps 3 --eval_strategy epoch"
)


@pytest.fixture(scope="module")
def command(flags):
    return f"{flags('glue', dropout=True)} {RUN} --use_cpu --output_dir"


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    script("glue", f"{command} {folder}", 2).ok()
    return folder


def curves(folder):
    timed = ("runtime", "per_second", "memory_mb")
    return {tag: points for tag, points in read_events(folder).items() if not tag.endswith(timed)}


def assert_same_run(folder, unbroken):
    assert weight_gap(folder, unbroken) == 0
    assert results(folder) == results(unbroken)
    assert curves(folder) == curves(unbroken)
    assert not list(folder.glob(".partial-*"))


def checkpoints(folder):
    return sorted(
        int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*") if "." not in path.name
    )


@pytest.mark.parametrize(
    ("fault", "resumes_from"),
    [
        pytest.param((7, faults.kill, 1), 6, id="mid-epoch"),
        slow((4, faults.kill, 0, "on_save"), 4, id="at an epoch's end"),
        pytest.param((8, faults.kill, 0, "on_evaluate"), 6, id="in an epoch's evaluation"),
        pytest.param((5, faults.kill_in_next_save, 0), 4, id="inside a save"),
        pytest.param((12, faults.kill, 0, "on_predict"), 12, id="in the final evaluation"),
    ],
)
def test_a_killed_run_ends_bit_identical(command, unbroken, tmp_path, fault, resumes_from):
    assert 0 not in script("glue", f"{command} {tmp_path}", 2, before=partial(faults.at_step, *fault)).codes
    # The flag must not make a restart wipe its own checkpoints.
    job = script("glue", f"{command} {tmp_path} --overwrite_output_dir", 2).ok()
    assert f"{tmp_path}/checkpoint-{resumes_from}\n" in job.log
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_kill_points(command, unbroken, tmp_path, seed):
    chance = random.Random(seed)
    fault = chance.randrange(1, 10), partial(faults.kill_after, chance.uniform(0, 0.06)), chance.randrange(2)
    assert -9 in script("glue", f"{command} {tmp_path}", 2, before=partial(faults.at_step, *fault)).codes
    script("glue", f"{command} {tmp_path}", 2).ok()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("rank", [1, None], ids=["to one rank", "to all"])
def test_sigterm_saves_at_the_next_step(command, unbroken, tmp_path, rank):
    job = script(
        "glue", f"{command} {tmp_path}", 2, before=partial(faults.at_step, 5, faults.terminate, rank)
    )
    assert job.codes == [143, 143]
    assert checkpoints(tmp_path) == [4, 5]
    script("glue", f"{command} {tmp_path}", 2).ok()
    assert_same_run(tmp_path, unbroken)


def test_sigterm_in_the_last_step_still_saves(command, unbroken, tmp_path):
    command = f"{command} {tmp_path} --save_strategy no"
    assert script("glue", command, 2, before=partial(faults.at_step, 12, faults.terminate, 1)).codes == [
        143,
        143,
    ]
    assert "checkpoint-12" in script("glue", command, 2).ok().log
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_gives_a_message_and_leaves_the_last_checkpoint(command, unbroken, tmp_path):
    job = script(
        "glue",
        f"{command} {tmp_path} --save_total_limit 1",
        2,
        before=partial(faults.at_step, 3, faults.fill_disk, 0),
    )
    job.refused(f"Could not write {tmp_path}/checkpoint-4", "File too large")
    assert checkpoints(tmp_path) == [2]
    script("glue", f"{command} {tmp_path}", 2).ok()
    assert_same_run(tmp_path, unbroken)


def test_a_damaged_checkpoint_does_not_count(command, unbroken, tmp_path):
    script("glue", f"{command} {tmp_path}", 2, before=partial(faults.at_step, 7, faults.kill))
    (tmp_path / "checkpoint-6" / "optimizer.pt").write_bytes(b"half")
    assert f"{tmp_path}/checkpoint-4\n" in script("glue", f"{command} {tmp_path}", 2).ok().log
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("task", "extra"), [("glue", "--max_train_samples 29"), ("clm", "--streaming --max_train_samples 20")]
)
def test_resuming_on_another_number_of_ranks_goes_on_with_the_right_rows(flags, tmp_path, task, extra):
    command = f"{flags(task)} {extra} --do_train --max_steps 8 --save_steps 4 --optim sgd --learning_rate 0.1"
    two, three = (
        "--per_device_train_batch_size 3 --gradient_accumulation_steps 2",
        "--per_device_train_batch_size 4",
    )
    script(task, f"{command} {two} --output_dir {tmp_path}/a", 2).ok()
    script(
        task, f"{command} {two} --output_dir {tmp_path}/b", 2, before=partial(faults.at_step, 5, faults.kill)
    )
    job = script(task, f"{command} {three} --logging_steps 1 --output_dir {tmp_path}/b", 3).ok()
    assert "resuming from" in job.log
    assert list(history(tmp_path / "b", "loss")) == [5, 6, 7, 8]
    assert weight_gap(tmp_path / "a", tmp_path / "b") < 1e-5


def test_an_explicit_checkpoint_resumes_elsewhere_and_restarts_keep_their_progress(
    command, unbroken, tmp_path
):
    command = f"{command} {tmp_path} --resume_from_checkpoint {unbroken}/checkpoint-10 --save_steps 1"
    script("glue", command, 2, before=partial(faults.at_step, 12, faults.kill))
    assert f"{tmp_path}/checkpoint-11\n" in script("glue", command, 2).ok().log
    assert weight_gap(tmp_path, unbroken) == 0


def test_an_explicit_checkpoint_extends_a_finished_run_but_takes_no_other_change(command, tmp_path):
    script("glue", f"{command} {tmp_path} --num_train_epochs 1", 2).ok()
    again = f"{command} {tmp_path} --resume_from_checkpoint {tmp_path}/checkpoint-4"
    script("glue", f"{again} --learning_rate 0.5", 2).refused("learning_rate was 0.01, now 0.5")
    script("glue", again, 2).ok()
    assert read(tmp_path / "trainer_state.json")["global_step"] == 12
    assert [step for step, _ in read_events(tmp_path)["eval/loss"]] == [4, 8, 12]
    assert checkpoints(tmp_path) == [10, 12]


@pytest.mark.parametrize("number", [signal.SIGINT, slow(signal.SIGHUP), signal.SIGUSR1])
def test_other_signals_save_as_sigterm_does(command, unbroken, tmp_path, number):
    job = script(
        "glue", f"{command} {tmp_path}", 2, before=partial(faults.at_step, 5, partial(faults.send, number), 1)
    )
    assert job.refused(f"{number.name} at step 5").codes == [128 + number] * 2
    script("glue", f"{command} {tmp_path}", 2).ok()
    assert_same_run(tmp_path, unbroken)


def interrupt_twice():
    for _ in range(2):
        faults.send(signal.SIGINT)
        time.sleep(0.1)
    faults.stall()


def test_a_second_ctrl_c_exits_at_once(command, tmp_path):
    job = script(
        "glue",
        f"{command} {tmp_path} --sigterm_timeout 500",
        before=partial(faults.at_step, 3, interrupt_twice),
        timeout=60,
    )
    assert job.refused().codes == [130] and checkpoints(tmp_path) == [2]


def test_ctrl_c_outside_training_shows_no_traceback(command, tmp_path):
    fault = 24, partial(faults.send, signal.SIGINT), None, "on_predict"
    assert script(
        "glue", f"{command} {tmp_path}", before=partial(faults.at_step, *fault)
    ).refused().codes == [130]


def terminate_and_crawl():
    faults.terminate()
    time.sleep(1)


@pytest.mark.parametrize("step", [4, slow(12)])
def test_a_signal_in_a_long_evaluation_saves_and_the_restart_evaluates(command, tmp_path, step):
    command = f"{command} {tmp_path}/{{}} --per_device_eval_batch_size 1"
    command += " --load_best_model_at_end --save_strategy epoch"
    script("glue", command.format("whole"), 2).ok()
    fault = step, terminate_and_crawl, 1, "on_prediction_step"
    job = script(
        "glue", f"{command.format('cut')} --sigterm_timeout 6", 2, before=partial(faults.at_step, *fault)
    )
    assert job.codes == [143, 143] and checkpoints(tmp_path / "cut")[-1] == step
    assert step not in history(tmp_path / f"cut/checkpoint-{step}", "eval_loss")
    script("glue", command.format("cut"), 2).ok()
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert checkpoints(tmp_path / "cut") == checkpoints(tmp_path / "whole")


@pytest.mark.parametrize("step", [5, 6], ids=["between saves", "at a save"])
def test_a_signals_save_can_be_resumed_under_save_only_model(command, unbroken, tmp_path, step):
    command = f"{command} {tmp_path} --save_only_model"
    assert script("glue", command, 2, before=partial(faults.at_step, step, faults.terminate)).codes == [
        143,
        143,
    ]
    assert f"checkpoint-{step}\n" in script("glue", command, 2).ok().log
    assert_same_run(tmp_path, unbroken)
