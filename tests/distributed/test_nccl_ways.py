"""NCCL blocks where gloo returns. These tests add that blocking to real processes."""

import atexit
import ctypes
import sys
import time
from functools import partial

import pytest
import torch

from tests.helpers import faults
from tests.helpers.launch import script, slow, spawn
from utils_common import TrainingArguments, UserError, cli
from utils_common.distributed import placement, ranks
from utils_common.distributed.heartbeat import Heartbeat

pytestmark = pytest.mark.cpu


def end(folder, how):
    """Rank 1 is busy for a while, unless all goes well. A teardown waits for it, as NCCL's does."""

    def main():
        TrainingArguments(folder)
        if how != "well" and faults.on_rank(1):
            time.sleep(9)
        elif how != "well":
            raise UserError("the disk is full") if how == "mistake" else SystemExit(3)

    def tear_down():
        print("tearing down", flush=True)
        torch.distributed.barrier()

    torch.distributed.destroy_process_group = tear_down
    try:
        cli.run(main)
    finally:
        atexit._run_exitfuncs()  # a forked process would skip them


@pytest.mark.parametrize("how", ["well", "mistake", slow("exit")])
def test_only_a_job_that_ends_well_is_torn_down(tmp_path, how):
    job = spawn(2, end, tmp_path, how, timeout=40)
    assert job.codes == [{"well": 0, "mistake": 1, "exit": 3}[how], 0]
    assert job.log.count("tearing down") == (2 if how == "well" else 0)


def fill_the_disk_and_block():
    faults.at_step(2, faults.fill_disk, 0, "on_train_end")
    faults.at_step(2, faults.stall, 1, "on_prediction_step")


def test_a_full_disk_at_the_final_save_ends_every_rank(flags, tmp_path):
    command = f"{flags('glue')} --do_train --do_eval --max_steps 2 --output_dir {tmp_path}"
    job = script("glue", command, 2, before=fill_the_disk_and_block, timeout=40)
    assert 0 not in job.codes and all("Could not write" in log for log in job.logs), job.log


def kill_one_and_block_the_others(dead):
    faults.at_step(2, faults.kill if faults.on_rank(dead) else faults.stall, None, "on_step_begin")


@pytest.mark.parametrize("dead", [0, slow(2)])
def test_ranks_that_are_blocked_behind_a_dead_one_end(flags, tmp_path, dead):
    command = f"{flags('glue')} --do_train --dataloader_num_workers 1 --output_dir {tmp_path}"
    job = script("glue", command, 3, before=partial(kill_one_and_block_the_others, dead), timeout=60)
    assert 0 not in job.codes and job.seconds_apart < 30
    assert job.log.count(f"rank {dead} has died") == 2, job.log


def kill_rank_0_just_after_a_look_at_it():
    """Only a look that follows the store's error sees the death, whenever the kill lands."""
    look = Heartbeat.dead_rank
    Heartbeat.dead_rank = lambda self: look(self) if sys.exception() else None
    kill_one_and_block_the_others(0)


def test_a_death_is_named_also_if_the_store_shows_it_first(flags, tmp_path):
    command = f"{flags('glue')} --do_train --output_dir {tmp_path}"
    job = script("glue", command, 2, before=kill_rank_0_just_after_a_look_at_it, timeout=60)
    assert 0 not in job.codes and "rank 0 has died" in job.logs[1], job.log


def hold_the_gil():
    ctypes.PyDLL(None).sleep(8)


def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(flags, tmp_path):
    command = f"{flags('glue')} --do_train --max_steps 3 --output_dir {tmp_path}"
    script("glue", command, 2, before=partial(faults.at_step, 2, hold_the_gil, 1)).ok()


def share_one_card(backend, shards=False):
    ranks.join()
    torch.cuda.device_count = lambda: 1
    torch.distributed.get_backend_config = lambda: f"cpu:gloo,cuda:{backend}"
    placement.check_gpus(shards)


def test_more_processes_than_gpus_need_gloo():
    assert all("more processes than GPUs: 2 for 1" in log for log in spawn(2, share_one_card, "nccl").logs)
    spawn(2, share_one_card, "gloo").ok()
    assert all("--fsdp needs NCCL" in log for log in spawn(2, share_one_card, "gloo", True).logs)


def make_arguments_beside_one_card(folder):
    share_one_card("gloo")
    torch.distributed.get_backend_config = lambda: "cpu:gloo,cuda:nccl"
    placement.must_use_cpu = lambda: False
    TrainingArguments(folder)


def test_the_arguments_count_the_gpus_before_the_libraries_take_one(tmp_path):
    job = spawn(2, make_arguments_beside_one_card, str(tmp_path))
    assert all("more processes than GPUs" in log for log in job.logs), job.log


def have_another_accelerator():
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("xpu")


def test_another_kind_of_accelerator_is_not_replaced_by_the_cpu(flags):
    script("clm", f"{flags('clm')} --do_eval", 2, before=have_another_accelerator).refused("xpu", "--use_cpu")
