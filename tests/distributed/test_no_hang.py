"""A failure anywhere ends every rank, with its cause. No launcher is there to help."""

import os
import signal
import time
from functools import partial

import pytest
import torch

from tests.helpers import faults, tiny
from tests.helpers.launch import read, script, slow, spawn
from utils_common import TrainingArguments, UserError, rank_zero_first

pytestmark = pytest.mark.cpu


def take_turns(folder):
    with rank_zero_first(), rank_zero_first():  # before any arguments exist, and nested
        earlier = sorted(path.name for path in folder.iterdir())
        time.sleep(0.2)
        (folder / os.environ["RANK"]).touch()
    return earlier


def test_rank_zero_goes_first_then_each_nodes_first_rank(tmp_path):
    seen = spawn(4, take_turns, tmp_path, nodes=2).ok().values
    assert seen[0] == [] and seen[2] == ["0"]
    assert {"0", "2"} <= set(seen[1]) & set(seen[3])


def preprocess_slowly(folder):
    TrainingArguments(ddp_timeout=3)
    with rank_zero_first():
        time.sleep(5 * faults.on_rank(0))
    return tiny.trainer(folder).evaluate(tiny.rows(5))["eval_samples"]


def test_preprocessing_may_outlast_the_time_out(tmp_path):
    assert spawn(2, preprocess_slowly, tmp_path).ok().values == [5, 5]


def fail(folder, where, rank):
    def work(_=None):
        if faults.on_rank(rank):
            raise BaseException("the cause") if where == "panic" else KeyError("the cause")
        if where == "beside a busy rank" and faults.on_rank(2):
            faults.stall()
        return {}

    if where == "compute_metrics":
        tiny.trainer(folder, trainer={"compute_metrics": work}).evaluate(tiny.rows(5))
    else:
        with rank_zero_first():
            work()


@pytest.mark.parametrize(
    ("where", "rank"),
    [
        ("preprocessing", 0),
        ("panic", 2),
        ("beside a busy rank", 1),
        ("compute_metrics", 0),
        ("compute_metrics", 1),
    ],
)
def test_an_exception_on_any_rank_ends_all_with_the_cause(tmp_path, where, rank):
    job = spawn(3, fail, tmp_path, where, rank, timeout=30)
    assert 0 not in job.codes
    assert all("the cause" in log for log in job.logs), job.log


@pytest.fixture
def train(flags, tmp_path):
    def run(fault, extra="", ranks=2):
        command = f"{flags('glue')} --do_train --max_steps 9 {extra} --output_dir {tmp_path}"
        return script("glue", command, ranks, before=partial(faults.at_step, *fault), timeout=60)

    return run


@pytest.mark.parametrize("rank", [0, slow(2)])
def test_a_killed_rank_ends_the_others(train, rank):
    job = train((2, faults.kill, rank), ranks=3)
    assert 0 not in job.codes
    assert job.seconds_apart < 30


def test_a_stalled_rank_is_named_with_where_it_stood(train):
    job = train((2, faults.stall, 1), "--ddp_timeout 4")
    assert 0 not in job.codes
    assert "in stall" in job.logs[0].partition("rank 1 stood at:")[2]


def freeze():
    """Stop this process, threads and all. A child wakes it later, or the test could not end."""
    me = os.getpid()
    if os.fork() == 0:
        time.sleep(10)
        os.kill(me, signal.SIGCONT)
        os._exit(0)
    os.kill(me, signal.SIGSTOP)


@pytest.mark.slow
def test_a_frozen_rank_is_named(train):
    job = train((2, freeze, 1), "--ddp_timeout 4")
    assert 0 not in job.codes
    assert "rank 1 does not answer" in job.logs[0]


def test_the_save_after_sigterm_has_a_deadline(train):
    job = train((2, faults.terminate_and_stall, 1), "--sigterm_timeout 1")
    assert job.codes[0] != 0 and job.codes[1] == 143
    assert "rank 1 could not save within 1 s" in job.logs[1]


def test_sigterm_outside_training_ends_the_process_at_once(train, tmp_path):
    job = train((9, faults.terminate, None, "on_prediction_step"), "--do_eval", ranks=1)
    assert job.codes == [-signal.SIGTERM]
    assert not (tmp_path / "eval_results.json").exists()


@pytest.mark.parametrize(
    ("step", "rank", "event", "kind"),
    [
        (2, 0, "on_step_begin", KeyError),
        (2, 1, "on_step_end", UserError),
        (9, 1, "on_train_end", KeyError),
        (9, 2, "on_predict", KeyError),
    ],
)
def test_a_callbacks_exception_is_the_cause_on_every_rank(train, tmp_path, step, rank, event, kind):
    job = train((step, partial(faults.fail, kind), rank, event), "--do_eval", ranks=3)
    assert 0 not in job.codes and all("the cause" in log for log in job.logs), job.log
    assert "dead" not in job.log
    assert not read(tmp_path / "run_record.json")["finished"]


class FailingRows(list):
    def __getitem__(self, number):
        if torch.utils.data.get_worker_info() and faults.on_rank(1):
            faults.fail()
        return super().__getitem__(number)


def train_with_a_failing_worker(folder):
    tiny.trainer(
        folder, trainer={"train_dataset": FailingRows(tiny.rows(20))}, dataloader_num_workers=1
    ).train()


def test_a_workers_exception_is_the_cause_on_every_rank(tmp_path):
    job = spawn(2, train_with_a_failing_worker, tmp_path, timeout=60)
    assert 0 not in job.codes and all("the cause" in log for log in job.logs), job.log
    assert "dead" not in job.log and not read(tmp_path / "run_record.json")["finished"]
