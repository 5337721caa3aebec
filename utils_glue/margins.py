"""The metrics as functions of how often each row counts, which is what their intervals need."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from utils_common.reporting.evidence import Evidence
from utils_common.reporting.intervals import Measure, Resampled, Share

BOUNDS = dict.fromkeys(("pearson", "spearmanr", "matthews_correlation", "combined_score"), (-1.0, 1.0))
BOUNDS["mse"] = (0.0, np.inf)

Score = Callable[[np.ndarray], float]


def measures(rows: Evidence) -> dict[str, Measure]:
    """`true` and `said` hold scores, or else each row's class ids, in a list."""
    true, said = rows.columns["true"], rows.columns["said"]
    scores = _correlations(np.array(true), np.array(said)) if rows.facts["classes"] is None else _f1s(rows)
    if combined := rows.facts.get("combined"):
        scores["combined_score"] = lambda times: sum(scores[name](times) for name in combined) / len(combined)
    found: dict[str, Measure] = {
        name: Resampled(score, len(true), BOUNDS.get(name, (0.0, 1.0))) for name, score in scores.items()
    }
    if "accuracy" in found:
        found["accuracy"] = Share(np.array([ours == theirs for ours, theirs in zip(true, said, strict=True)]))
    return found


def _f1s(rows: Evidence) -> dict[str, Score]:
    def by_class(column: list[list[int]]) -> sparse.csr_array:
        pairs = [(one, row) for row, ids in enumerate(column) for one in ids]
        places = np.array(pairs, dtype=int).reshape(-1, 2)
        return sparse.csr_array((np.ones(len(places)), places.T), shape=(rows.facts["classes"], len(column)))

    true, said = by_class(rows.columns["true"]), by_class(rows.columns["said"])
    hits, either = true.multiply(said).tocsr(), true + said

    def f1(times: np.ndarray) -> np.ndarray:
        return 2 * (hits @ times) / np.maximum(either @ times, 1)

    def macro_f1(times: np.ndarray) -> float:
        # As in scikit-learn, a class that is neither true nor predicted counts only among tags.
        return f1(times).mean() if rows.facts["are_tags"] else f1(times)[either @ times > 0].mean()

    def matthews(times: np.ndarray) -> float:
        total, ours, theirs = times.sum(), said @ times, true @ times
        spread = np.sqrt((total**2 - ours @ ours) * (total**2 - theirs @ theirs))
        return ((hits @ times).sum() * total - ours @ theirs) / spread if spread else 0.0

    scores: dict[str, Score] = {
        "accuracy": lambda times: (hits @ times).sum() / times.sum(),
        "macro_f1": macro_f1,
        "micro_f1": lambda times: 2 * (hits @ times).sum() / max((either @ times).sum(), 1),
    }
    if not rows.facts["are_tags"]:
        scores["matthews_correlation"] = matthews
    if (positive := rows.facts.get("positive")) is not None:
        scores["f1"] = lambda times: f1(times)[positive]
    return scores


def _correlations(true: np.ndarray, said: np.ndarray) -> dict[str, Score]:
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
