"""Intervals match published figures, and cover a known truth about as often as they claim."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

import utils_glue
import utils_qa
from benchmarks import verdicts
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_common.reporting import gains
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
    times = np.bincount(drawn, minlength=60)[:, None].astype(float)
    assert {name: ours[name].of(times)[0] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("classes", "are_tags"), [(2, False), (4, False), (3, True)])
def test_the_scores_of_probabilities_equal_scikit_learns(classes, are_tags):
    random, labels = np.random.default_rng(0), utils_glue.Labels(tuple("abcd"[:classes]), are_tags=are_tags)
    true = (random.random((80, classes)) < 0.3) * 1.0 if are_tags else random.integers(classes, size=80)
    marks, drawn = true if are_tags else np.eye(classes)[true], random.integers(80, size=80)
    logits = (marks + random.normal(size=marks.shape)).round()  # with ties
    shares = (special.expit(logits) if are_tags else special.softmax(logits, axis=1))[drawn]
    pair = (marks[drawn, 1], shares[:, 1]) if classes == 2 else (marks[drawn], shares)
    expected = {
        "roc_auc": metrics.roc_auc_score(*pair),
        "average_precision": metrics.average_precision_score(*pair),
    }
    if not are_tags:
        sure, right = shares.max(1), shares.argmax(1) == true[drawn]
        bins = [(low / 15 < sure) & (sure <= (low + 1) / 15) for low in range(15)]
        expected["calibration_error"] = sum(
            one.mean() * abs(sure[one].mean() - right[one].mean()) for one in bins if one.any()
        )
    ours, times = (
        utils_glue.scores.probability_measures(logits, true, labels),
        np.bincount(drawn, minlength=80),
    )
    assert {name: one.of(times[:, None] * 1.0)[0] for name, one in ours.items()} == pytest.approx(expected)
    assert all(one.interval().low < one.value < one.interval().high for one in ours.values())


def gain(a, b, units):
    return gains.interval_of_gain(*gains.score_groups([[a], [b]], units))


@pytest.mark.parametrize(("changed", "is_clear"), [(1, False), (4, False), (8, True)])
def test_a_few_changed_rows_name_no_winner_however_often_they_are_copied(changed, is_clear):
    true = np.arange(200) % 3
    said = np.where(np.arange(200) < 40, (true + 1) % 3, true)
    better = np.where(np.arange(200) < changed, true, said)
    for rows in (np.arange(200), np.tile(np.arange(200), 9)):
        a, b = (classified(true[rows], one[rows]) for one in (said, better))
        assert {gain(a[name], b[name], rows).low > 0 for name in ("macro_f1", "accuracy")} == {is_clear}


def test_copies_do_not_narrow_an_interval():
    true, rows = np.arange(60) % 3, np.tile(np.arange(60), 5)
    once, often = (
        classified(true[one], (true * true % 4 * (np.arange(60) > 9))[one]) for one in (np.arange(60), rows)
    )
    for name in ("accuracy", "macro_f1"):
        assert often[name].interval(rows)[:2] == pytest.approx(once[name].interval()[:2])
    assert Ratio(true[rows], np.ones(300)).interval(rows)[:2] == pytest.approx(
        Ratio(true, np.ones(60)).interval()[:2]
    )


@pytest.mark.parametrize("kind", verdicts.KINDS)
def test_equally_good_models_seldom_get_a_winner_and_a_clear_gain_is_found(kind):
    trials = 60
    for few_differ in (False, True):
        found = verdicts.rates(kind, verdicts.Case(50, few_differ, [2, 2]), trials)
        assert max(found.values()) * trials <= stats.binom.ppf(0.999, trials, 0.05) + 1e-9
    assert max(verdicts.rates(kind, verdicts.Case(200, False, [1, 3]), 5).values()) == pytest.approx(1)


def test_the_seeds_noise_names_no_winner():
    assert verdicts.sweep_rate(2, 2, 0, trials=200, rows=300) * 200 <= stats.binom.ppf(0.999, 200, 0.05)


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
        low, high, *_ = gain(a, b, np.arange(len(getattr(a, a.PER_ROW[0]))))
        paired += low <= second - first <= high
    print(metric, alone / trials, paired / trials)
    assert 0.92 <= alone / trials <= 0.98 and 0.92 <= paired / trials <= 0.98


def test_a_ratio_may_be_negative_and_its_counts_small():
    marks = np.tile([1, -1, -1, -1], 10)
    assert Ratio(marks, np.ones(40)).interval()[:2] == pytest.approx(
        stats.ttest_1samp(marks, 0).confidence_interval()
    )
    assert Ratio((marks > 0) / 1000, np.full(40, 0.001)).value == pytest.approx(0.25)
