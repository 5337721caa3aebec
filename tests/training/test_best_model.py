"""The best model is restored whole, on every rank, and early stopping is one decision."""

from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

from tests.helpers import faults, tiny
from tests.helpers.launch import history, read, results, script, slow, spawn, weight_gap
from tools.events import read_events
from utils_common import TrainingArguments

BEST = "--do_train --eval_strategy steps --eval_steps 2 --save_steps 2 --load_best_model_at_end"


def make_model(kind, folder):
    if kind == "tied":
        return tiny.gpt2()
    if kind == "legacy":
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder / "legacy")
    return torch.compile(tiny.bert(), backend="eager")


def train_and_restore(folder, kind):
    model, snapshots = make_model(kind, folder), {}
    data = tiny.rows(16, language_model=kind == "tied", longest=20)

    def compute_metrics(_):
        step = trainer.state.global_step
        snapshots[step] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        return {"worth": -abs(step - 2)}

    # The best step, 2, falls between two saves.
    schedule = {
        "max_steps": 6,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 3,
        "save_total_limit": 1,
    }
    parts = {"train_dataset": data, "eval_dataset": data, "compute_metrics": compute_metrics}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "worth"}
    trainer = tiny.trainer(folder / "out", model, trainer=parts, learning_rate=0.01, **schedule, **best)
    trainer.train()
    return {
        step: [name for name, tensor in model.state_dict().items() if not tensor.equal(snapshots[step][name])]
        for step in (2, 6)
    }


@pytest.mark.parametrize("kind", ["legacy", "tied", slow("compiled")])
def test_every_rank_holds_every_tensor_of_the_best_step(tmp_path, kind):
    tiny.bert().save_pretrained(tmp_path / "legacy")
    path = tmp_path / "legacy" / "model.safetensors"
    old_names = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor.clone()
        for name, tensor in safetensors.torch.load_file(path).items()
    }
    safetensors.torch.save_file(old_names, path, metadata={"format": "pt"})
    for differing in spawn(2, train_and_restore, tmp_path, kind).ok().values:
        assert differing[2] == []
        assert len(differing[6]) > 10
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert not any(
        "_orig_mod" in name
        for name in safetensors.torch.load_file(tmp_path / "out/checkpoint-2/model.safetensors")
    )


def test_a_lower_perplexity_is_better_and_the_curve_stays_clean(flags, tmp_path):
    command = (
        f"{flags('clm')} {BEST} --metric_for_best_model perplexity --max_steps 6 --output_dir {tmp_path}"
    )
    script("clm", f"{command} --learning_rate 3 --warmup_steps 0.99", 2).ok()
    curve = history(tmp_path, "eval_perplexity")
    assert results(tmp_path)["perplexity"] == min(curve.values()) < curve[6]
    events = read_events(tmp_path)
    assert events["eval/perplexity"] == [(step, pytest.approx(value)) for step, value in curve.items()]
    assert events["final/eval_perplexity"] == [(6, pytest.approx(min(curve.values())))]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "greater"),
    [("eval_f1", True), ("loss_mm", False), ("mse", False), ("eval_bits_per_byte", False)],
)
def test_which_way_is_better(name, greater):
    assert TrainingArguments(metric_for_best_model=name, use_cpu=True).greater_is_better is greater


def test_a_misspelt_metric_fails_before_training_and_before_any_overwriting(flags, tmp_path):
    script("glue", f"{flags('glue')} --do_train --max_steps 1 --output_dir {tmp_path}").ok()
    command = (
        f"{flags('glue')} {BEST} --metric_for_best_model acuracy --overwrite_output_dir "
        f"--output_dir {tmp_path}"
    )
    job = script("glue", command, 2, before=partial(faults.at_step, 1, faults.kill))
    job.refused("no eval_acuracy", "eval_accuracy")
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.cpu
def test_early_stopping_counts_on_after_a_resume(flags, tmp_path):
    # Nothing is learnt, so the first evaluation stays the best, and the third after it is the last.
    command = (
        f"{flags('glue')} {BEST} --learning_rate 0 --early_stopping_patience 3 --max_steps 40 "
        f"--output_dir {tmp_path}"
    )
    script("glue", f"{command}/whole", 2).ok()
    for step, event in (7, "on_step_end"), (8, "on_save"):
        job = script(
            "glue", f"{command}/broken", 2, before=partial(faults.at_step, step, faults.kill, None, event)
        )
        assert 0 not in job.codes
    script("glue", f"{command}/broken", 2).ok()
    for name in ("whole", "broken"):
        assert read(tmp_path / name / "trainer_state.json")["global_step"] == 8
    assert results(tmp_path / "whole") == results(tmp_path / "broken")
    assert weight_gap(tmp_path / "whole", tmp_path / "broken") == 0
