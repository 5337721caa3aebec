"""The check of a compiled run, which the tests and the smoke run share."""

import pytest
import safetensors.torch

from tools.events import read_events

from .launch import results, script, weight_gap
from .watch import watch_compiled_calls

MODES = ("default", "reduce-overhead", "max-autotune")


def check_compiled_run(flags, folder, task, mode, ranks=2):
    def eval_tags(name):
        return {tag for tag in read_events(folder / name) if tag.startswith("eval/")}

    # Batches of one size, so that a test compiles little. CUDA graphs are replayed from the third pass on.
    rows = "--max_eval_samples 8 --max_train_samples 32" * (task == "glue")
    steps = "--max_steps 4 --gradient_accumulation_steps 2 --per_device_train_batch_size 2"
    command = f"{flags(task)} {rows} --do_train --do_eval {steps} --optim sgd --learning_rate 0.05"
    script(task, f"{command} --output_dir {folder}/plain", ranks).ok()
    command += f" --torch_compile_mode {mode}"
    job = script(
        task, f"{command} --output_dir {folder}/compiled", ranks, before=watch_compiled_calls, timeout=900
    ).ok()
    assert job.values == [{"training", "evaluation"}] * ranks
    assert weight_gap(folder / "plain", folder / "compiled") < 1e-4
    script(task, f"{flags(task, folder / 'compiled')} {rows} --do_eval --output_dir {folder}/eager", 2).ok()
    assert eval_tags("compiled") == eval_tags("eager") >= {"eval/loss", "eval/samples"}
    compiled, eager = (results(folder / name, "eval") | {"epoch": 0} for name in ("compiled", "eager"))
    assert compiled == pytest.approx(eager, abs=1e-4, rel=1e-6)  # relative, for a perplexity in the hundreds
    for path in (folder / "compiled").rglob("*.safetensors"):
        assert not any("_orig_mod" in name for name in safetensors.torch.load_file(path))
