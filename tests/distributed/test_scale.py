"""Several nodes, with or without a shared disk, and FSDP2."""

from functools import partial

import pytest

from tests.helpers import faults, tiny
from tests.helpers.launch import (
    commands,
    free_port,
    history,
    read,
    results,
    script,
    script_path,
    slow,
    spawn,
    weight_gap,
)

pytestmark = pytest.mark.cpu
# The rate rises until the model is ruined, so the best step comes early.
RUN = (
    "--do_train --max_steps 8 --eval_strategy steps --eval_steps 2 --save_steps 2 --load_best_model_at_end "
    "--learning_rate 2 --warmup_steps 0.99"
)
KILL = partial(faults.at_step, 5, faults.kill)


def assert_ends_with_an_early_best(folder):
    state = read(folder / "trainer_state.json")
    assert results(folder)["eval_loss"] == state["best_metric"] < history(folder, "eval_loss")[8]


@pytest.mark.parametrize("node", ["{node}", slow("0")], ids=["separate disks", "a shared disk"])
def test_two_nodes_train_resume_restore_and_evaluate(flags, tmp_path, node):
    command = (
        f"{flags('clm', dropout=True)} {RUN} --save_on_each_node {node == '0'} "
        f"--cache_dir {tmp_path}/cache{node}"
    )
    script("clm", f"{command} --output_dir {tmp_path}/whole{node}", 4, nodes=2).ok()
    script("clm", f"{command} --output_dir {tmp_path}/out{node}", 4, nodes=2, before=KILL)
    assert (
        "resuming from" in script("clm", f"{command} --output_dir {tmp_path}/out{node}", 4, nodes=2).ok().log
    )
    assert_ends_with_an_early_best(tmp_path / "out0")
    assert weight_gap(tmp_path / "out0", tmp_path / "whole0") < 1e-5  # four ranks may sum in another order
    assert not (tmp_path / "out1").exists()
    assert (tmp_path / "cache1").exists() == (node != "0")


def test_nodes_may_swap_places_on_a_restart(flags, tmp_path):
    command = f"{flags('clm')} {RUN} --output_dir {tmp_path}/out{{node}}"
    script("clm", command, 2, nodes=2, before=KILL)
    (tmp_path / "out0").rename(tmp_path / "out1")
    assert "checkpoint-4" in script("clm", command, 2, nodes=2).ok().log
    assert_ends_with_an_early_best(tmp_path / "out0")


@pytest.mark.slow
@pytest.mark.parametrize("node", ["{node}", "0"], ids=["separate disks", "a shared disk"])
def test_two_torchrun_nodes(flags, tmp_path, node):
    dying = tmp_path / "dying.py"
    dying.write_text(
        "import runpy\nfrom tests.helpers import faults\nfaults.at_step(5, faults.kill, 1)\n"
        f"runpy.run_path({str(script_path('clm'))!r}, run_name='__main__')\n"
    )

    def on_two_nodes(path, rest):
        meeting = f"--nnodes 2 --master_addr 127.0.0.1 --master_port {free_port()} --node_rank {{node}}"
        line = f"-m torch.distributed.run {meeting} {path} {rest} --cache_dir {tmp_path}/cache{node}"
        return commands(*(line.replace("{node}", number) for number in "01"))

    command = f"{flags('clm', dropout=True)} {RUN} --output_dir"
    script("clm", f"{command} {tmp_path}/whole", 2).ok()
    assert 0 not in on_two_nodes(dying, f"{command} {tmp_path}/out{node}").codes
    assert "checkpoint-4" in on_two_nodes(script_path("clm"), f"{command} {tmp_path}/out{node}").ok().log
    assert_ends_with_an_early_best(tmp_path / "out0")
    assert weight_gap(tmp_path / "out0", tmp_path / "whole") == 0
    on_two_nodes(
        script_path("clm"), f"{flags('clm', tmp_path / 'out0')} --do_eval --output_dir {tmp_path}/eval{node}"
    ).ok()
    assert results(tmp_path / "eval0")["eval_loss"] == results(tmp_path / "whole")["eval_loss"]


@pytest.mark.parametrize(
    ("task", "extra"),
    [slow("glue", ""), slow("qa", ""), ("clm", ""), slow("glue", "--use_peft --lora_dropout 0")],
)
def test_fsdp_trains_resumes_and_evaluates_as_ddp_does(flags, tmp_path, task, extra):
    # A large epsilon keeps Adam from blowing rounding errors up, and its state still matters.
    run = f"{flags(task)} {extra} {RUN} --learning_rate 0.01 --adam_epsilon 1e-3 --max_train_samples 17"
    script(task, f"{run} --output_dir {tmp_path}/ddp", 2).ok()
    script(task, f"{run} --fsdp --output_dir {tmp_path}/fsdp", 2, before=KILL)
    assert "resuming from" in script(task, f"{run} --fsdp --output_dir {tmp_path}/fsdp", 2).ok().log
    script(task, f"{flags(task, tmp_path / 'fsdp')} --do_eval --fsdp --output_dir {tmp_path}/eval", 2).ok()
    assert weight_gap(tmp_path / "fsdp", tmp_path / "ddp") < 1e-5
    assert results(tmp_path / "fsdp") == pytest.approx(results(tmp_path / "ddp"), abs=1e-5, rel=1e-5)
    assert results(tmp_path / "eval")["eval_loss"] == pytest.approx(
        results(tmp_path / "ddp")["eval_loss"], abs=1e-5
    )


def test_fsdp_trains_and_scores_in_bf16(flags, tmp_path):
    run = f"{flags('clm')} --do_train --do_eval --max_steps 30 --learning_rate 0.03 --logging_steps 1 --bf16"
    script("clm", f"{run} --fsdp --output_dir {tmp_path}/fsdp", 2).ok()
    script("clm", f"{flags('clm', tmp_path / 'fsdp')} --do_eval --output_dir {tmp_path}/plain").ok()
    sharded, plain = results(tmp_path / "fsdp"), results(tmp_path / "plain")
    assert plain["eval_accuracy"] > 0.3
    assert sharded["eval_accuracy"] == pytest.approx(plain["eval_accuracy"], abs=0.02)
    assert sharded["eval_loss"] == pytest.approx(plain["eval_loss"], abs=0.02)


def share_of_weights_held(folder):
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.rows(1)}, fsdp=True, max_steps=1)
    trainer.evaluate(tiny.Stream(tiny.rows(1)))
    trainer.train()
    weights = list(trainer.model.parameters())
    return sum(weight.to_local().numel() for weight in weights) / sum(weight.numel() for weight in weights)


def test_fsdp_really_shards_also_with_fewer_rows_than_ranks(tmp_path):
    assert spawn(2, share_of_weights_held, tmp_path).ok().values == pytest.approx([0.5, 0.5], abs=0.01)
