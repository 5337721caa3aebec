"""The code and the layouts in the docs work as printed."""

import re

import pytest

from tests.helpers.launch import ROOT, results, script

pytestmark = pytest.mark.cpu
PROGRAMS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
LAYOUTS = re.findall(r"```(csv|json|text)\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)


@pytest.mark.parametrize(("number", "metric"), list(enumerate(["eval_auc", "eval_loss", "eval_accuracy"])))
def test_each_program_gives_one_score(models, tmp_path, number, metric):
    (tmp_path / "mine.py").write_text(PROGRAMS[number])
    for ranks in (1, 3):
        script(tmp_path / "mine.py", f"{models}/bert {tmp_path}/{ranks}", ranks).ok()
    assert metric in results(tmp_path / "1")
    assert results(tmp_path / "3") == pytest.approx(results(tmp_path / "1"), abs=1e-5)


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
