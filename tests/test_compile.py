"""Compiled runs give the same metrics, under the same tags, from few graphs."""

import pytest
import safetensors.torch
import torch

from tools.events import read_events

from . import tiny
from .launch import results, script, spawn

MODES = ("default", "reduce-overhead", "max-autotune")


def watch_compiled_calls():
    """Note, for each call of an inductor graph, whether it was made for evaluation."""
    from torch._inductor.output_code import CompiledFxGraph

    calls, plain_call = set(), CompiledFxGraph.__call__

    def noting_call(graph, inputs):
        calls.add("evaluation" if graph.fx_kwargs["is_inference"] else "training")
        return plain_call(graph, inputs)

    CompiledFxGraph.__call__ = noting_call
    return calls


def check_compiled_run(flags, folder, task, mode):
    def eval_tags(name):
        return {tag for tag in read_events(folder / name) if tag.startswith("eval/")}

    # Whole batches of one length, so that a test compiles as little as it can.
    rows = "--max_eval_samples 8 --max_train_samples 32" * (task == "glue")
    command = f"{flags(task)} {rows} --do_train --do_eval --max_steps 2 --torch_compile_mode {mode}"
    job = script(
        task, f"{command} --output_dir {folder}/compiled", 2, before=watch_compiled_calls, timeout=900
    ).ok()
    assert job.values == [{"training", "evaluation"}] * 2
    script(task, f"{flags(task, folder / 'compiled')} {rows} --do_eval --output_dir {folder}/eager", 2).ok()
    assert eval_tags("compiled") == eval_tags("eager") >= {"eval/loss", "eval/samples"}
    compiled, eager = (results(folder / name, "eval") | {"epoch": 0} for name in ("compiled", "eager"))
    assert compiled == pytest.approx(eager, abs=1e-4, rel=1e-6)  # relative, for a perplexity in the hundreds
    for path in (folder / "compiled").rglob("*.safetensors"):
        assert not any("_orig_mod" in name for name in safetensors.torch.load_file(path))


@pytest.mark.parametrize(
    ("task", "mode"),
    [
        pytest.param(task, mode, marks=() if (task, mode) == ("glue", "max-autotune") else pytest.mark.slow)
        for task in ("glue", "qa", "clm")
        for mode in MODES
    ],
)
def test_a_compiled_run_logs_what_an_eager_one_does(flags, tmp_path, task, mode):
    check_compiled_run(flags, tmp_path, task, mode)


def count_graphs(folder):
    shapes = set()
    data = tiny.rows(203, longest=300)
    trainer = tiny.trainer(
        folder, trainer={"train_dataset": data}, num_train_epochs=1, torch_compile_backend="eager"
    )
    plain_move = trainer.to_device
    trainer.to_device = lambda inputs: shapes.add(inputs["input_ids"].shape) or plain_move(inputs)
    trainer.train()
    trainer.evaluate(data)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], shapes


def test_rows_of_many_lengths_make_few_shapes_and_few_graphs(tmp_path):
    graphs, shapes = spawn(1, count_graphs, tmp_path, timeout=300).ok().values[0]
    longest = max(len(row["input_ids"]) for row in tiny.rows(203, longest=300))
    assert {width for _, width in shapes} <= {32, 64, 128, 192, 256, longest}
    assert len(shapes) <= 8  # CUDA graphs are recorded once for each
    assert 2 <= graphs <= 6  # for training and evaluation each: fixed, any length, any length and rows
