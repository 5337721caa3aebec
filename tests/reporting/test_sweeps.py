"""Comparing many runs, refusing scores of different things, and saying what weakens a score."""

import json

import numpy as np
import pytest

from tests.helpers.launch import ROOT, SAMPLES, commands, script, slow
from utils_common.reporting import evidence
from utils_common.reporting.intervals import Share

COMPARE = ROOT / "examples/compare_runs.py"


def write_run(folder, right, reading=(), **flags):
    """A folder as a run with these flags leaves it, which has the first `right` of 400 rows right."""
    folder.mkdir()
    marks = np.arange(400) < right
    columns = {name: list(map(str, range(400))) for name in ("key", "id", "output")} | {"score": marks * 1}
    found = evidence.Evidence(
        "glue", columns, "right", {"accuracy": Share(marks)}, "validation", {}, dict(reading)
    )
    (folder / "eval_evidence.json").write_text(evidence.to_json([found]))
    (folder / "run_record.json").write_text(
        json.dumps({"identity": flags | {"starting weights": str(folder)}})
    )


def test_groups_their_names_and_their_verdicts(tmp_path):
    runs = {1e-5: (200, 204, 196), 1e-4: (380, 376, 372), 1e-3: (375, 300, 330)}
    for rate, seeds in runs.items():
        for seed, right in enumerate(seeds):
            write_run(tmp_path / f"{rate}-{seed}", right, learning_rate=rate, seed=seed, optim="sgd")
    write_run(tmp_path / "again", 380, learning_rate=1e-4, seed=0, optim="sgd")
    folders = " ".join(sorted(path.name for path in tmp_path.iterdir()))
    log = script(COMPARE, f"{folders} --json", cwd=tmp_path).ok().log
    found = json.loads(log[log.index("{") :])["eval_accuracy"]
    assert "again repeats another run" in log
    assert [(one["group"], one["verdict"]) for one in found] == [
        ("--learning_rate 0.0001", "the best mean"),
        ("--learning_rate 0.001", "no clear difference"),  # the rows alone would call it worse
        ("--learning_rate 1e-05", "worse than the best"),
    ]
    assert (found[0]["mean"], found[0]["spread"]) == pytest.approx((0.94, 0.01))
    assert "unmeasured" not in script(COMPARE, folders, cwd=tmp_path).ok().log
    assert "unmeasured" in script(COMPARE, "0.001-0 0.0001-0 1e-05-0", cwd=tmp_path).ok().log


def test_one_model_that_reads_in_two_ways_makes_two_groups(tmp_path):
    for name, seed, windows in ("a", 1, 1), ("b", 1, 32), ("c", 2, 32):
        write_run(tmp_path / name, 200, {"max_windows": windows}, seed=seed, max_windows=32)
    found = json.loads(script(COMPARE, "a b c --json", cwd=tmp_path).ok().log)["eval_accuracy"]
    assert [(one["group"], one["folders"]) for one in found] == [
        ("--max_windows 1", ["a"]),
        ("--max_windows 32", ["b", "c"]),
    ]


def test_it_needs_no_torch(tmp_path):
    write_run(tmp_path / "a", 9)
    log = commands(f"-X importtime {COMPARE} a a", cwd=tmp_path).ok().log
    assert "no clear difference" in log and "torch" not in log and "transformers" not in log


@pytest.mark.parametrize("other", ["--block_size 32", slow("--eval_stride 24")])
def test_losses_of_different_things_are_not_compared(flags, tmp_path, other):
    for name, extra in ("a", ""), ("b", other):
        script("clm", f"{flags('clm')} --do_eval {extra} --output_dir {tmp_path}/{name}").ok()
    script(COMPARE, "a b", cwd=tmp_path).refused(f"one {other.split()[0]}")


def test_the_closing_table_says_what_weakens_a_score_and_real_runs_are_grouped(models, tmp_path):
    (tmp_path / "a.csv").write_text((SAMPLES / "reviews_dev.csv").read_text() + "too,many,cells,here\n")
    command = (
        f"--model_name_or_path {models}/bert --train_file a.csv --validation_file a.csv --skip_bad_rows "
        "--do_train --do_eval --max_seq_length 6 --max_steps 1 --eval_strategy epoch --save_strategy epoch "
        "--load_best_model_at_end --check_saved_model false"
    )
    for name, extra in ("a", "--seed 1"), ("b", "--seed 2"), ("c", "--seed 1 --weight_decay 0.5"):
        log = script("glue", f"{command} {extra} --output_dir {name}", cwd=tmp_path).ok().log
    table = log.partition("What weakens these results")[2]  # of a run whose tables come from the cache
    for words in (
        "Skipped 1 bad",
        "truncated to 6",
        "--doc_stride",
        "also training rows",
        "checkpoint is chosen",
    ):
        assert words in table
    found = json.loads(script(COMPARE, "a b c --json --metric roc_auc", cwd=tmp_path).ok().log)[
        "eval_roc_auc"
    ]
    groups = {one["group"]: one["folders"] for one in found}
    assert groups == {"--weight_decay 0.0": ["a", "b"], "--weight_decay 0.5": ["c"]}
