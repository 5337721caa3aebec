"""Intervals match published figures, and cover a known truth about as often as they claim."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import utils_glue
import utils_qa
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_common.reporting.intervals import Ratio, Share


def test_wilson():
    assert Share(np.arange(872) < 794).interval()[:2] == pytest.approx((0.889764, 0.927736), abs=1e-6)


@pytest.mark.pretrained
def test_squad_by_article():
    if not os.getenv("EVERYRANK_DATA"):
        pytest.skip("EVERYRANK_DATA is not set")
    folder = Path(os.environ["EVERYRANK_DATA"], "squad")
    rows = list(
        utils_qa.questions.read_rows(
            [], file_source(folder / "dev-v1.1.json", Layout()), "validation", False, False
        )
    )
    said = json.loads((folder / "predictions-bert-v1.1.json").read_text())
    texts, golds = [said[row["id"]] for row in rows], [row["answers"] for row in rows]
    articles = [row[utils_qa.questions.ARTICLE] for row in rows]
    found = utils_qa.scores.measures(texts, golds, False, articles, "article")["f1"].interval()
    assert (found.low, found.high, found.units) == pytest.approx((91.2496, 93.1415, 48), abs=1e-4)


def test_too_few_units_give_a_reason_and_no_spread_gives_no_certainty():
    assert "there are 3" in Share(np.ones(3, bool)).interval().reason
    assert "there are 2" in Ratio(np.ones(99), np.ones(99), np.arange(99) % 2, "article").interval().reason
    assert Ratio(np.ones(99), np.ones(99), np.arange(99) % 9, "article", most=1).interval().low < 0.8


def classified(true, said, classes=3):
    labels = utils_glue.Labels(tuple(map(str, range(classes))))
    return utils_glue.scores.measures(said, true, labels, utils_glue.tasks.TASKS["mrpc"])


def scored(true, said):
    return utils_glue.scores.measures(said, true, utils_glue.Labels(None), None)


def test_a_resample_scores_as_the_libraries_do():
    random = np.random.default_rng(0)
    true, said, drawn = random.integers(3, size=60), random.integers(4, size=60), random.integers(60, size=60)
    pair, ours = (true[drawn], said[drawn]), classified(true, said, classes=5) | scored(true, said)
    expected = {
        "macro_f1": metrics.f1_score(*pair, average="macro"),
        "micro_f1": metrics.f1_score(*pair, average="micro"),
        "f1": metrics.f1_score(*pair, average=None)[1],
        "matthews_correlation": metrics.matthews_corrcoef(*pair),
        "pearson": stats.pearsonr(*pair).statistic,
        "spearmanr": stats.spearmanr(*pair).statistic,
        "mse": metrics.mean_squared_error(*pair),
    }
    assert {name: ours[name].of(np.bincount(drawn, minlength=60)) for name in expected} == pytest.approx(
        expected
    )


def classifiers(random, rows):
    """Two that find the same rows hard."""
    true, ease = random.choice(3, rows, p=[0.5, 0.3, 0.2]), random.random(rows)
    guesses = (
        np.where(ease + random.normal(0, 0.2, rows) > bar, true, random.integers(3, size=rows))
        for bar in (0.5, 0.4)
    )
    return [classified(true, said) for said in guesses]


def many_small_classes(random, rows):
    true, ease = random.integers(77, size=rows), random.random(rows)
    guesses = (
        np.where(ease + random.normal(0, 0.2, rows) > bar, true, random.integers(77, size=rows))
        for bar in (0.2, 0.1)
    )
    return [classified(true, said, classes=77) for said in guesses]


def regressors(random, rows):
    true, shared = random.normal(size=(2, rows))
    return [scored(true, true + shared / 2 + random.normal(0, noise, rows)) for noise in (0.8, 0.5)]


def readers(random, rows):
    """Articles of uneven size and difficulty."""
    clusters = np.repeat(np.arange(rows // 5), random.integers(1, 30, rows // 5))
    ease = random.normal(size=rows // 5)[clusters] + random.normal(size=len(clusters))
    right = ((ease + random.normal(0, 0.5, len(ease)) > bar) * 100.0 for bar in (0, -0.3))
    return [{"exact": Ratio(one, np.ones(len(one)), clusters, "article", most=100)} for one in right]


def language_models(random, rows):
    tokens, level = random.integers(20, 400, rows // 5), random.normal(3, 0.4, rows // 5)
    nats = (tokens * (level + random.normal(gain, 0.05, len(level))) for gain in (0, -0.1))
    return [
        {"perplexity": Ratio(one, tokens, np.arange(len(one)), "document", exponential=True)} for one in nats
    ]


@pytest.mark.parametrize(
    ("draw", "metric"),
    [
        (classifiers, "accuracy"),
        (readers, "exact"),
        pytest.param(many_small_classes, "macro_f1", marks=pytest.mark.slow),
        (language_models, "perplexity"),
        *(
            pytest.param(classifiers, name, marks=pytest.mark.slow)
            for name in ("macro_f1", "f1", "matthews_correlation")
        ),
        *(pytest.param(regressors, name, marks=pytest.mark.slow) for name in ("pearson", "spearmanr", "mse")),
    ],
)
def test_coverage(draw, metric):
    random, trials = np.random.default_rng(0), 400
    first, second = (model[metric].value for model in draw(random, 400_000))
    alone = paired = 0
    for _ in range(trials):
        a, b = (model[metric] for model in draw(random, 300))
        low, high, *_ = a.interval()
        alone += low <= first <= high
        low, high, *_ = a.interval_of_gain(b)
        paired += low <= second - first <= high
    print(metric, alone / trials, paired / trials)
    assert 0.92 <= alone / trials <= 0.98 and 0.92 <= paired / trials <= 0.98


def test_a_ratio_may_be_negative_and_its_counts_small():
    marks = np.tile([1, -1, -1, -1], 10)
    assert Ratio(marks, np.ones(40)).interval()[:2] == pytest.approx(
        stats.ttest_1samp(marks, 0).confidence_interval()
    )
    assert Ratio((marks > 0) / 1000, np.full(40, 0.001)).value == pytest.approx(0.25)
