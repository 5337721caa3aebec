"""What the first release wrote still resumes, and the programs written for it still give its results.

`programs` holds its three scripts and the programs of its docs, unedited. `folder` holds two tiny
models, a run of each script that was killed at step 6 of 8, and the results of whole runs.
"""

import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers.launch import SAMPLES, results, script, weight_gap
from tools.events import read_events

pytestmark = pytest.mark.cpu
HERE = Path(__file__).parent
TRAINING = (
    "--do_train --do_eval --max_steps 8 --per_device_train_batch_size 3 --learning_rate 0.01 "
    "--adam_epsilon 1e-3 --logging_steps 3 --save_steps 4 --eval_strategy steps --eval_steps 4 "
    "--metric_for_best_model loss"
)
TASKS = {
    "glue": ("bert", "reviews_{}.csv", "--max_seq_length 48"),
    "qa": ("bert", "questions_{}.json", "--max_seq_length 48 --doc_stride 16"),
    "clm": ("gpt2", "logbook_{}.txt", "--block_size 48"),
}


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(HERE / "folder", tmp_path, dirs_exist_ok=True)
    (tmp_path / "data").symlink_to(SAMPLES)
    return tmp_path


def run(program, task, folder, output):
    model, data, extra = TASKS[task]
    files = f"--train_file data/{data.format('train')} --validation_file data/{data.format('dev')}"
    command = f"--model_name_or_path {model} {files} {extra} {TRAINING} --output_dir {output}"
    job = script(program, command, 2, cwd=folder).ok()
    assert weight_gap(folder / output, folder / "finished" / task) < 1e-5
    assert results(folder / output) == pytest.approx(results(folder / "finished" / task), rel=1e-5)
    return job


@pytest.mark.parametrize("task", TASKS)
def test_a_released_script_runs_unedited(folder, task):
    run(HERE / "programs" / f"run_{task}.py", task, folder, "new")


@pytest.mark.parametrize("task", TASKS)
def test_a_released_run_that_was_killed_resumes(folder, task):
    saved = torch.load(folder / "killed" / task / "checkpoint-4/training_args.bin", weights_only=False)
    assert saved.provenance.settings["max_steps"] == 8
    assert f"killed/{task}/checkpoint-4" in run(task, task, folder, f"killed/{task}").log
    assert [step for step, _ in read_events(folder / "killed" / task)["train/loss"]] == [3, 6]


@pytest.mark.parametrize("name", ["new_metric", "custom_loss", "new_task"])
def test_a_program_of_the_released_docs_runs_unedited(folder, name):
    script(HERE / "programs" / f"{name}.py", "bert new", 2, cwd=folder).ok()
    assert results(folder / "new") == pytest.approx(results(folder / "finished" / name), rel=1e-5)
