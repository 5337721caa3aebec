"""Scores that are no mean, as functions of how often each row counts. That is what resampling needs.

`times` has a line for each row and a column for each sample, and a score has a value for each sample.
"""

from collections.abc import Callable
from itertools import chain

import numpy as np
from scipy import sparse

Score = Callable[[np.ndarray], np.ndarray]

BOUNDS = dict.fromkeys(("pearson", "spearmanr", "matthews_correlation"), (-1.0, 1.0)) | {"mse": (0.0, np.inf)}
OF_RANKS = ("roc_auc", "average_precision")
CALIBRATION_BINS = 15


def _by_class(column: list[list[int]], classes: int) -> sparse.csr_array:
    ids, ends = np.fromiter(chain.from_iterable(column), np.int32), np.cumsum([0, *map(len, column)])
    return sparse.csc_array((np.ones(len(ids), np.int8), ids, ends), (classes, len(column))).tocsr()


def _by_level(levels: np.ndarray, count: int, values: np.ndarray | None = None) -> sparse.csr_array:
    """The matrix that sums the rows of each level, times their `values`."""
    values = np.ones(len(levels)) if values is None else values.astype(float)
    kept = np.flatnonzero(values)
    return sparse.csr_array((values[kept], (levels[kept], kept)), (count, len(levels)))


def of_classes(true_ids: list, said_ids: list, classes: int, are_tags: bool, positive: int | None) -> dict:
    """The scores of a classifier, from a list of class ids for each row. `f1` is the `positive` class's."""
    true, said = _by_class(true_ids, classes), _by_class(said_ids, classes)
    hits, either = true.multiply(said).tocsr(), true + said

    def f1(times: np.ndarray) -> np.ndarray:
        return 2 * (hits @ times) / np.maximum(either @ times, 1)

    def macro_f1(times: np.ndarray) -> np.ndarray:
        # As in scikit-learn, a class that is neither true nor predicted counts only among tags.
        return f1(times).sum(0) / (classes if are_tags else (either @ times > 0).sum(0))

    def matthews(times: np.ndarray) -> np.ndarray:
        total, ours, theirs = times.sum(0), said @ times, true @ times
        spread = np.sqrt((total**2 - (ours**2).sum(0)) * (total**2 - (theirs**2).sum(0)))
        return ((hits @ times).sum(0) * total - (ours * theirs).sum(0)) / np.where(spread, spread, np.inf)

    return {
        "accuracy": lambda times: (hits @ times).sum(0) / times.sum(0),  # of one class a row
        "macro_f1": macro_f1,
        "micro_f1": lambda times: 2 * (hits @ times).sum(0) / np.maximum((either @ times).sum(0), 1),
        "matthews_correlation": matthews,
        "f1": lambda times: f1(times)[positive],
    }


def levels_of(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """All that OF_RANKS need of a class's scores: 2n + 1 for one equal to the nth of its positives' distinct
    scores, from 0, and an even number for one between them.
    """
    steps = np.unique(scores[is_positive])
    return steps.searchsorted(scores, "left") + steps.searchsorted(scores, "right")


def of_ranks(true_ids: list, levels: list, classes: int) -> dict[str, Score]:
    """Each class against the rest, averaged over the classes that a sample has on both sides."""
    true, by_class = _by_class(true_ids, classes), []
    for number, level in enumerate(np.array(levels, np.int32).T):
        is_positive, falling = true[[number]].toarray()[0] > 0, level.max() - level
        by_class.append([_by_level(falling, falling.max() + 1, side) for side in (is_positive, ~is_positive)])

    def area(good: np.ndarray, bad: np.ndarray) -> np.ndarray:
        return (bad * (good.cumsum(0) - good / 2)).sum(0) / (good.sum(0) * bad.sum(0))

    def precision(good: np.ndarray, bad: np.ndarray) -> np.ndarray:
        return (good * good.cumsum(0) / np.maximum((good + bad).cumsum(0), 1)).sum(0) / good.sum(0)

    def mean_of(score: Callable) -> Score:
        return lambda times: np.nanmean([score(good @ times, bad @ times) for good, bad in by_class], axis=0)

    return {"roc_auc": mean_of(area), "average_precision": mean_of(precision)}


def _bins(confidences: np.ndarray) -> np.ndarray:
    return (np.ceil(confidences * CALIBRATION_BINS).astype(int) - 1).clip(0, CALIBRATION_BINS - 1)


def calibration_error_by_chance(is_right: np.ndarray, confidences: np.ndarray) -> float:
    """What the rows' noise adds to the calibration error, at most and on average."""
    variances = np.bincount(_bins(confidences), (is_right - confidences) ** 2)
    return float(np.sqrt(2 / np.pi * variances).sum() / len(is_right))


def of_numbers(true: np.ndarray, said: np.ndarray) -> dict[str, Score]:
    """The scores of a regression; and of confidences, where `true` says whether each row is right."""

    def pearson(first: np.ndarray, second: np.ndarray, times: np.ndarray) -> np.ndarray:
        first, second = (one - (one * times).sum(0) / times.sum(0) for one in (first, second))
        spread = np.sqrt((times * first**2).sum(0) * (times * second**2).sum(0))
        return (times * first * second).sum(0) / np.where(spread, spread, np.nan)

    def ranks(values: np.ndarray, times: np.ndarray) -> np.ndarray:
        distinct, level = np.unique(values, return_inverse=True)
        tied = _by_level(level, len(distinct)) @ times
        return (tied.cumsum(0) - tied / 2)[level]

    def calibration_error(times: np.ndarray) -> np.ndarray:
        return np.abs(_by_level(_bins(said), CALIBRATION_BINS, true - said) @ times).sum(0) / times.sum(0)

    return {
        "pearson": lambda times: pearson(true[:, None], said[:, None], times),
        "spearmanr": lambda times: pearson(ranks(true, times), ranks(said, times), times),
        "mse": lambda times: (true - said) ** 2 @ times / times.sum(0),
        "calibration_error": calibration_error,
    }
