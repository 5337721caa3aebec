"""The code and the layouts in the docs work as printed."""

import csv
import re

import numpy as np
import pytest

from tests.examples.test_copies import edit_from_the_docs
from tests.helpers.launch import ROOT, SAMPLES, lines, read, results, script

pytestmark = pytest.mark.cpu
LAYOUTS = re.findall(r"```(csv|json|text)\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)


def program_in(page, path):
    path.write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1])
    return path


def test_the_trainer_alone_gives_one_score(models, tmp_path):
    for ranks in (1, 3):
        script(
            program_in("extending.md", tmp_path / "mine.py"), f"{models}/bert {tmp_path}/{ranks}", ranks
        ).ok()
    assert "eval_accuracy" in results(tmp_path / "1")
    assert results(tmp_path / "3") == pytest.approx(results(tmp_path / "1"), abs=1e-5)


@pytest.fixture(scope="module")
def scoring(flags, models):
    return f"{flags('glue', models / 'sentiment')} --do_eval --output_dir"


@pytest.fixture(scope="module")
def plain(scoring, tmp_path_factory):
    """The unedited script's output folder."""
    script("glue", f"{scoring} {(folder := tmp_path_factory.mktemp('plain'))}").ok()
    return folder


def test_the_smallest_task_scores_as_run_glue_does(scoring, plain, tmp_path):
    script(program_in("new-task.md", tmp_path / "mine.py"), f"{scoring} {tmp_path}/out", 2).ok()
    assert results(tmp_path / "out") == pytest.approx(
        {key: results(plain)[key] for key in results(tmp_path / "out")}
    )
    assert read(tmp_path / "out/eval_intervals.json") == {
        "eval_accuracy": read(plain / "eval_intervals.json")["eval_accuracy"]
    }


def follow(section, command, folder):
    script(
        edit_from_the_docs("glue", folder / "mine.py", section),
        command.replace("--output_dir", f"--output_dir {folder}/out"),
    ).ok()
    return results(folder / "out")


def test_the_recipe_for_another_column(scoring, tmp_path):
    (tmp_path / "a.csv").write_text("title,text,label\nsoup,cold,negative\n")
    (tmp_path / "b.csv").write_text("text,label\nsoup: cold,negative\n")
    script("glue", f"{scoring} {tmp_path}/joined --validation_file {tmp_path}/b.csv").ok()
    found = follow("Use another column", f"{scoring} --validation_file {tmp_path}/a.csv", tmp_path)
    assert found == results(tmp_path / "joined")


def test_the_recipe_for_a_loss_with_a_flag(scoring, plain, tmp_path):
    shares = np.array([row["probabilities"][row["label"]] for row in lines(plain / "eval_predictions.jsonl")])
    found = follow("Change the loss", f"{scoring} --gamma 3", tmp_path)
    assert found["eval_loss"] == pytest.approx(np.mean((1 - shares) ** 3 * -np.log(shares)), rel=1e-4)


def test_the_recipe_for_a_metric(scoring, plain, tmp_path):
    rows = lines(plain / "eval_predictions.jsonl")
    low, high = (
        [row["probabilities"]["POSITIVE"] for row in rows if row["label"] == label]
        for label in ("NEGATIVE", "POSITIVE")
    )
    assert follow("Add a metric", scoring, tmp_path)["eval_auc"] == pytest.approx(
        np.less.outer(low, high).mean()
    )


def test_the_recipe_for_changing_the_rows(scoring, tmp_path):
    with (SAMPLES / "reviews_dev.csv").open() as file:
        short = [len(row["text"]) < 60 for row in csv.DictReader(file)]
    assert follow("Change the rows", scoring, tmp_path)["eval_samples"] == sum(short) < len(short)


@pytest.mark.parametrize(
    ("number", "task", "extra", "rows"),
    [
        (0, "glue", "", 2),
        (1, "glue", "--do_regression", 1),
        *((n, "qa", "", 1) for n in (2, 3, 4)),
        (5, "clm", "", 2),
        (6, "clm", "", 2),
    ],
)
def test_each_layout_loads(flags, tmp_path, number, task, extra, rows):
    kind, content = LAYOUTS[number]
    path = tmp_path / f"rows.{kind}"
    path.write_text(content)
    extra += " --allow_random_head"
    script(task, f"{flags(task)} --do_eval --validation_file {path} {extra} --output_dir {tmp_path}").ok()
    assert results(tmp_path)["eval_samples"] == rows


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
