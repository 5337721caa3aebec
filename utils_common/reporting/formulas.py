"""Scores that are no mean, as functions of how often each row counts. That is what a bootstrap needs."""

from collections.abc import Callable
from itertools import chain

import numpy as np
from scipy import sparse

Score = Callable[[np.ndarray], float]

BOUNDS = dict.fromkeys(("pearson", "spearmanr", "matthews_correlation"), (-1.0, 1.0)) | {"mse": (0.0, np.inf)}


def of_classes(true_ids: list, said_ids: list, classes: int, are_tags: bool, positive: int | None) -> dict:
    """The scores of a classifier, from a list of class ids for each row. `f1` is the `positive` class's."""

    def by_class(column: list[list[int]]) -> sparse.csr_array:
        ids, ends = np.fromiter(chain.from_iterable(column), np.int32), np.cumsum([0, *map(len, column)])
        return sparse.csc_array((np.ones(len(ids), np.int8), ids, ends), (classes, len(column))).tocsr()

    true, said = by_class(true_ids), by_class(said_ids)
    hits, either = true.multiply(said).tocsr(), true + said

    def f1(times: np.ndarray) -> np.ndarray:
        return 2 * (hits @ times) / np.maximum(either @ times, 1)

    def macro_f1(times: np.ndarray) -> float:
        # As in scikit-learn, a class that is neither true nor predicted counts only among tags.
        return f1(times).mean() if are_tags else f1(times)[either @ times > 0].mean()

    def matthews(times: np.ndarray) -> float:
        total, ours, theirs = times.sum(), said @ times, true @ times
        spread = np.sqrt((total**2 - ours @ ours) * (total**2 - theirs @ theirs))
        return ((hits @ times).sum() * total - ours @ theirs) / spread if spread else 0.0

    return {
        "accuracy": lambda times: (hits @ times).sum() / times.sum(),  # of one class a row
        "macro_f1": macro_f1,
        "micro_f1": lambda times: 2 * (hits @ times).sum() / max((either @ times).sum(), 1),
        "matthews_correlation": matthews,
        "f1": lambda times: f1(times)[positive],
    }


def of_numbers(true: np.ndarray, said: np.ndarray) -> dict[str, Score]:
    """The scores of a regression."""

    def pearson(first: np.ndarray, second: np.ndarray, times: np.ndarray) -> float:
        first, second = (values - np.average(values, weights=times) for values in (first, second))
        spread = np.sqrt((times @ first**2) * (times @ second**2))
        return times @ (first * second) / spread if spread else np.nan

    levels = [np.unique(values, return_inverse=True)[1] for values in (true, said)]

    def ranks(level: np.ndarray, times: np.ndarray) -> np.ndarray:
        tied = np.bincount(level, times)
        return (tied.cumsum() - tied / 2)[level]

    return {
        "pearson": lambda times: pearson(true, said, times),
        "spearmanr": lambda times: pearson(ranks(levels[0], times), ranks(levels[1], times), times),
        "mse": lambda times: np.average((true - said) ** 2, weights=times),
    }
