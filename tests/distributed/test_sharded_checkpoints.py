"""FSDP's checkpoints go on with any number of ranks, and running out of memory ends them all."""

from functools import partial

import pytest
import torch
import transformers

from tests.helpers import faults, plain, zoo
from tests.helpers.launch import read, script, slow

pytestmark = pytest.mark.cpu
STEPS = "--do_train --max_steps 4 --save_steps 1 --learning_rate 0.01 --lr_scheduler_type constant"
STEPS += " --max_grad_norm 0 --adam_epsilon 1e-3"  # so that Adam does not blow up a gradient's rounding


@pytest.fixture
def run(tmp_path):
    """On a base in bfloat16, which FSDP converts only once it is sharded. Each step has all the rows."""
    zoo.save(base := tmp_path / "base", "llama", "clm", hidden_size=64, intermediate_size=1100)
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16").save_pretrained(base)
    command = f"--model_name_or_path {base} {plain.write_data(tmp_path / 'a.jsonl', 'clm')} {STEPS}"

    def go(ranks, extra="", task="clm", **options):
        own = f"--per_device_train_batch_size {12 // ranks} {'--fsdp' * (ranks > 1)}"
        return script(task, f"{command} {own} --output_dir {tmp_path}/out {extra}", ranks, **options)

    return go


def assert_equals_a_plain_loop(tmp_path, out="out"):
    model = plain.load(tmp_path / "base", "clm").float()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    for _ in range(4):
        optimizer.zero_grad()
        plain.loss(model, tmp_path / "base", "clm").backward()
        optimizer.step()
    assert plain.gap(plain.load(tmp_path / out, "clm"), model) < 2e-5


def test_from_4_ranks_to_1_and_from_1_to_3_after_kills_in_a_save(run, tmp_path):
    for ranks, step in (4, 2), (1, 3):
        job = run(ranks, before=partial(faults.at_step, step, faults.kill_in_next_save, 0))
        assert 0 not in job.codes and not (tmp_path / f"out/checkpoint-{step}").exists()
    sharded = tmp_path / "out/checkpoint-1"
    assert (
        len(list(sharded.glob("optimizer/*.distcp"))) == 4
        and read(sharded / "checkpoint.json")["format"] == 2
    )
    assert "checkpoint-1" in job.log and "checkpoint-2" in run(3).ok().log
    assert_equals_a_plain_loop(tmp_path)


@pytest.mark.parametrize("fault", ["a full disk", slow("a damaged shard")])
def test_a_spoilt_save_leaves_the_checkpoint_before_it(run, tmp_path, fault):
    if fault == "a full disk":
        run(2, before=partial(faults.at_step, 3, faults.fill_disk, 1)).refused(
            "Could not write", "checkpoint-3"
        )
    else:
        run(2, before=partial(faults.at_step, 3, faults.kill, 1, "on_step_begin"))
        faults.flip_a_bit(max((tmp_path / "out/checkpoint-3/optimizer").glob("*.distcp")))
    assert f"resuming from    {tmp_path}/out/checkpoint-2" in run(3).ok().log
    assert_equals_a_plain_loop(tmp_path)


@pytest.mark.slow
def test_nodes_with_separate_disks_write_a_whole_optimiser(run, tmp_path):
    own = f"--output_dir {tmp_path}/{{node}}"
    run(2, own, nodes=2, before=partial(faults.at_step, 2, faults.kill, 1, "on_step_begin"))
    assert not (tmp_path / "0/checkpoint-2/optimizer").exists()
    assert "checkpoint-2" in run(2, own, nodes=2).ok().log
    assert_equals_a_plain_loop(tmp_path, "0")


def test_a_new_head_starts_alike_with_and_without_fsdp(run, tmp_path):
    command = (
        f"--model_name_or_path {tmp_path}/base {plain.write_data(tmp_path / 'b.jsonl', 'glue')} {plain.STEPS}"
    )
    for ranks, extra in (1, ""), (2, "--fsdp"):
        script("glue", f"{command} {extra} --output_dir {tmp_path}/{ranks}", ranks).ok()
    assert plain.gap(plain.load(tmp_path / "1", "glue"), plain.load(tmp_path / "2", "glue")) < 1e-5
    first, second = (read(tmp_path / f"{n}/run_record.json")["identity"]["starting weights"] for n in (1, 2))
    assert first == second


def ask_for_too_much():
    torch.nn.modules.module.register_module_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))


def test_running_out_of_memory_ends_every_rank_with_the_shape_and_the_flags(flags, tmp_path):
    before = partial(faults.at_step, 1, ask_for_too_much, 1, "on_step_begin")
    job = script("clm", f"{flags('clm')} --do_train --output_dir {tmp_path}", 2, before=before)
    job.refused("--gradient_checkpointing")
    assert all("Out of memory on a batch of 8 x 48 tokens" in log for log in job.logs)


def test_a_dry_run_steps_on_the_longest_rows(models, tmp_path):
    data = plain.write_data(tmp_path / "a.jsonl", "glue", ["good"] * 60 + ["good " * 50])
    command = (
        f"--model_name_or_path {models}/bert {data} --do_train --dry_run --per_device_train_batch_size 1"
    )
    before = partial(faults.at_step, 0, ask_for_too_much, 0, "on_step_begin")
    script("glue", command, before=before).refused("1 x 128 tokens")
