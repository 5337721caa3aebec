"""What a release wrote still opens and resumes, and the programs written for the last one give its results.

Each release's folder holds runs on two ranks: `killed` at step 6 of 8, and `finished`. The last one's also
holds its three scripts and the programs of its docs, unedited.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers.launch import INPUTS, ROOT, SAMPLES, edited, lines, read, results, script, slow, weight_gap
from tools.events import read_events

pytestmark = pytest.mark.cpu
HERE = Path(__file__).parent
PROGRAMS = HERE / "0.2.0" / "programs"
TRAINING = (
    "--do_train --do_eval --max_steps 8 --per_device_train_batch_size 3 --learning_rate 0.01 "
    "--adam_epsilon 1e-3 --logging_steps 3 --save_steps 4 --eval_strategy steps --eval_steps 4 "
    "--metric_for_best_model loss"
)
CHAT = "--chat_template plain.jinja --test_file data/chat_dev.jsonl --do_predict --max_new_tokens 4"
TAGS = (
    "--max_seq_length 6 --test_file data/tags.jsonl --do_predict --tune_thresholds --class_weights balanced"
)
RUNS = {
    "glue": ("glue", "bert", "reviews_{}.csv", "--max_seq_length 48"),
    "qa": ("qa", "bert", "questions_{}.json", "--max_seq_length 48 --doc_stride 16"),
    "clm": ("clm", "gpt2", "logbook_{}.txt", "--block_size 48"),
    "chat": ("clm", "gpt2", "chat_{}.jsonl", CHAT),
    "tags": ("glue", "bert", "tags.jsonl", TAGS),
}


def unpack(release, folder):
    for part in ("models", release):
        shutil.copytree(HERE / part, folder, dirs_exist_ok=True)
    shutil.copytree(SAMPLES, folder / "data")
    shutil.copy(INPUTS / "glue/tags.jsonl", folder / "data")
    return folder


def flattened(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, part in parts for inner, leaf in flattened(part, (*path, key)).items()}


def command(name):
    _, model, data, extra = RUNS[name]
    files = f"--train_file data/{data.format('train')} --validation_file data/{data.format('dev')}"
    return f"--model_name_or_path {model} {files} {extra} {TRAINING}"


def run(program, name, folder, output):
    """Run to the end, with the weights, the scores and the files of the release's finished run."""
    job = script(program, f"{command(name)} --output_dir {output}", 2, cwd=folder).ok()
    ours, theirs = folder / output, folder / "finished" / name
    assert weight_gap(ours, theirs) < 1e-5
    assert {key: results(ours)[key] for key in results(theirs)} == pytest.approx(results(theirs), rel=1e-5)
    for path in theirs.glob("*.json*"):
        if path.stem.endswith(("_predictions", "_intervals", "_classes")):
            load = lines if path.suffix == ".jsonl" else read
            new, old = flattened(load(ours / path.name)), flattened(load(path))
            # Today's files have more, and an answer's probability is no longer among the n best alone.
            old = {key: old[key] for key in old if key[-1] != "probability"}
            assert {key: new[key] for key in old} == pytest.approx(old, abs=1e-4)
    return job


@pytest.mark.parametrize("name", RUNS)
def test_a_released_script_runs_unedited(tmp_path, name):
    run(PROGRAMS / f"run_{RUNS[name][0]}.py", name, unpack("0.2.0", tmp_path), "new")


@pytest.mark.parametrize(
    "killed", sorted(HERE.glob("*/killed/*")), ids=lambda path: "-".join(path.parts[-3::2])
)
def test_a_released_run_that_was_killed_resumes_with_todays_script(tmp_path, killed):
    folder, name = unpack(killed.parts[-3], tmp_path), killed.name
    saved = torch.load(killed / "checkpoint-4/training_args.bin", weights_only=False)
    assert saved.provenance.settings["max_steps"] == 8
    assert f"killed/{name}/checkpoint-4" in run(RUNS[name][0], name, folder, f"killed/{name}").log
    assert [step for step, _ in read_events(folder / "killed" / name)["train/loss"]] == [3, 6]


def test_a_released_run_resumes_with_its_own_script_and_not_with_an_edited_one(tmp_path):
    mine = edited(PROGRAMS / "run_glue.py", tmp_path / "mine.py", "losses.sum()", "-losses.sum()")
    folder = unpack("0.2.0", tmp_path)
    script(mine, f"{command('glue')} --output_dir killed/glue", cwd=folder).refused("the code differs")
    assert "checkpoint-4" in run(PROGRAMS / "run_glue.py", "glue", folder, "killed/glue").log


@pytest.mark.parametrize("name", ["qa", "clm", "tags", slow("glue"), slow("chat")])
def test_a_released_run_can_be_compared_with_todays_scores_of_its_model(tmp_path, name):
    folder, old = unpack("0.2.0", tmp_path), f"finished/{name}"
    task, _, data, _ = RUNS[name]
    scoring = f"--model_name_or_path {old} --validation_file data/{data.format('dev')} --do_eval"
    script(task, f"{scoring} --output_dir new", cwd=folder).ok()
    log = script(ROOT / "examples/compare_runs.py", f"{old} new --json", cwd=folder).ok().log
    gains = json.loads(log[log.index("{") :])
    assert gains.keys() >= read(folder / old / "eval_intervals.json").keys()
    assert [gain["difference"] for gain in gains.values()] == pytest.approx([0] * len(gains), abs=1e-4)


@pytest.mark.parametrize("name", ["new_metric", "custom_loss", "new_task"])
def test_a_program_of_the_released_docs_runs_unedited(tmp_path, name):
    folder = unpack("0.2.0", tmp_path)
    script(PROGRAMS / f"{name}.py", "bert new", 2, cwd=folder).ok()
    assert results(folder / "new") == pytest.approx(results(folder / "finished" / name), rel=1e-5)
