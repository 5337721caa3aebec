"""Ranks that differ in their settings, weights or data stop before any work."""

import os
import shutil

import datasets
import pytest

from tests.helpers import faults, tiny
from tests.helpers.launch import SAMPLES, script, slow, spawn

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("--do_train --seed 4{node}", "--seed is 41, not 40"),
        ("--do_train --learning_rate 0.{node}1", "--learning_rate is 0.11, not 0.01"),
        ("--do_eval --per_device_eval_batch_size 1{node}", "--per_device_eval_batch_size is 11, not 10"),
        ("--do_eval --max_seq_length 2{node}", "--max_seq_length is 21, not 20"),
    ],
)
def test_nodes_with_other_flags(flags, tmp_path, extra, words):
    job = script("glue", f"{flags('glue')} {extra} --output_dir {tmp_path}/out", 2, nodes=2).refused()
    assert all(f"Rank 1 has other settings than rank 0: {words}" in log for log in job.logs)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("work", ["--do_train", "--do_eval"])
def test_nodes_with_other_weights(flags, models, tmp_path, work):
    for node in "01":
        shutil.copytree(models / "sentiment", tmp_path / node)
    command = f"{flags('glue', tmp_path / '{node}')} {work} --max_steps 1 --output_dir {tmp_path}"
    script("glue", f"{command}/same", 2, nodes=2).ok()
    faults.flip_a_bit(tmp_path / "1/model.safetensors", -12)
    script("glue", f"{command}/out", 2, nodes=2).refused(
        "Rank 1 has other weights than rank 0: classifier.weight"
    )


@pytest.mark.parametrize("work", ["--do_train --do_eval", "--do_eval"])
def test_nodes_with_one_other_validation_label(flags, models, tmp_path, work):
    text = (SAMPLES / "reviews_dev.csv").read_text()
    (tmp_path / "0.csv").write_text(text)
    (tmp_path / "1.csv").write_text(text.replace("positive", "negative", 1))
    command = f"{flags('glue', models / 'sentiment')} {work} --validation_file {tmp_path}/{{node}}.csv"
    job = script("glue", f"{command} --output_dir {tmp_path}/out", 2, nodes=2)
    assert "steps" not in job.refused("Rank 1 read different evaluation data").log


def work_on(folder, kind, work, difference):
    rank = int(os.environ["RANK"])
    rows = [
        {"input_ids": [5, 6], "labels": int(difference == "row" and n == 1 and rank)} for n in range(9000)
    ]
    if kind == "table":  # equal tables may be laid out differently
        parts = [datasets.Dataset.from_list(part) for part in (rows[: 10 + rank], rows[10 + rank :])]
        rows = datasets.concatenate_datasets(parts)
    seed = rank if difference == "seed" else 0
    trainer = tiny.trainer(
        folder, trainer={"train_dataset": rows}, max_steps=1, seed=seed, run_name=str(rank)
    )
    trainer.train() if work == "train" else trainer.evaluate(rows)


@pytest.mark.parametrize("work", [slow("train"), "evaluate"])
@pytest.mark.parametrize("kind", ["list", "table"])
def test_a_users_own_script_is_checked_to_the_last_row(tmp_path, kind, work):
    spawn(2, work_on, tmp_path / "same", kind, work, None).ok()
    for difference, words in ("row", "Rank 1 read different"), ("seed", "--seed is 1, not 0"):
        job = spawn(2, work_on, tmp_path / "out", kind, work, difference)
        assert job.codes == [1, 1] and all(words in log for log in job.logs)
