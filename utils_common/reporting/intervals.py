"""A metric's one definition, as plain data. It gives the score, its 95% interval, and a comparison's."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import stats

from . import formulas

LEVEL = 0.95
RESAMPLES = 1000
FEWEST_UNITS = 5
FEWEST_TO_RESAMPLE = 10


class Interval(NamedTuple):
    low: float | None
    high: float | None
    method: str
    units: int  # how many independent ones it rests on
    reason: str | None = None  # why there is none

    def as_json(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if name != "reason" or value}


def _too_few(method: str, units: int, fewest: int) -> Interval:
    return Interval(None, None, method, units, f"it takes {fewest} independent units, and there are {units}")


@dataclass
class Share:
    """The share of independent rows that are right."""

    PER_ROW: ClassVar = ("right",)
    right: np.ndarray

    def __post_init__(self) -> None:
        self.right = np.asarray(self.right, dtype=bool)

    @property
    def value(self) -> float:
        return float(self.right.mean())

    def interval(self) -> Interval:
        if (rows := len(self.right)) < FEWEST_UNITS:
            return _too_few("Wilson", rows, FEWEST_UNITS)
        low, high = stats.binomtest(int(self.right.sum()), rows).proportion_ci(LEVEL, "wilson")
        return Interval(float(low), float(high), "Wilson", rows)

    def interval_of_gain(self, other: "Share") -> Interval:
        """Agresti and Min's: half a row is added to each cell, or few changed rows would seem certain."""
        if (rows := len(self.right)) < FEWEST_UNITS:
            return _too_few("Agresti-Min", rows, FEWEST_UNITS)
        won, lost = (other.right & ~self.right).sum() + 0.5, (self.right & ~other.right).sum() + 0.5
        gain = (won - lost) / (rows + 2)
        margin = stats.norm.ppf((1 + LEVEL) / 2) * np.sqrt(((won + lost) / (rows + 2) - gain**2) / (rows + 2))
        return Interval(max(float(gain - margin), -1), min(float(gain + margin), 1), "Agresti-Min", rows)


@dataclass
class Ratio:
    """A ratio of sums, over rows that are independent only between their clusters."""

    PER_ROW: ClassVar = ("sums", "counts", "clusters")
    sums: np.ndarray
    counts: np.ndarray
    clusters: Sequence | None = None  # each row's, by any name; by default each row is its own
    by: str = "row"  # what a cluster is
    most: float | None = None  # the highest score there is
    exponential: bool = False  # the score is e to the power of the ratio
    unit: str | None = None  # what is counted, if that differs by run; only equal units are compared

    def __post_init__(self) -> None:
        self.sums, self.counts = np.asarray(self.sums, dtype=float), np.asarray(self.counts, dtype=float)
        self._ratio = float(self.sums.sum() / (self.counts.sum() or 1))

    @property
    def value(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self._ratio)) if self.exponential else self._ratio

    def _errors(self) -> np.ndarray:
        """What each row adds to the ratio's error."""
        return (self.sums - self._ratio * self.counts) / (self.counts.sum() or 1)

    def _around(self, centre: float, errors: np.ndarray, counts: np.ndarray) -> Interval:
        clusters = np.arange(len(errors)) if self.clusters is None else np.asarray(self.clusters)
        errors = np.bincount(np.unique(clusters[counts > 0], return_inverse=True)[1], errors[counts > 0])
        method, units = f"ratio, clustered by {self.by}, with Student's t", len(errors)
        if units < FEWEST_UNITS:
            return _too_few(method, units, FEWEST_UNITS)
        standard_error = np.sqrt(units / (units - 1) * (errors**2).sum())
        margin = float(stats.t.ppf((1 + LEVEL) / 2, units - 1) * standard_error)
        return Interval(centre - margin, centre + margin, method, units)

    def interval(self) -> Interval:
        found = self._around(self._ratio, self._errors(), self.counts)
        if found.low is None or found.high is None:
            return found
        # With no spread at all, only the number of clusters tells anything.
        if self.most and self._ratio in (0, self.most):
            low, high, *_ = Share(np.full(found.units, bool(self._ratio))).interval()
            bounds = self.most * (low or 0), self.most * (high or 0)
            return Interval(*bounds, f"Wilson, by {self.by}", found.units)
        low, high = np.clip(
            [found.low, found.high], 0 if self.sums.min() >= 0 else -np.inf, self.most
        ).tolist()
        if self.exponential:
            low, high = np.exp([low, high]).tolist()
        return found._replace(low=low, high=high)

    def interval_of_gain(self, other: "Ratio") -> Interval:
        before, after = (one._errors() * (one.value if one.exponential else 1) for one in (self, other))
        return self._around(other.value - self.value, after - before, self.counts + other.counts)


@dataclass
class Resampled:
    """A score that is no mean over rows, by its name in `formulas`, or the average of several."""

    PER_ROW: ClassVar = ("true", "said")
    names: Sequence[str]
    true: list  # each row's number, or its list of class ids
    said: list
    classes: int | None = None  # None for numbers
    are_tags: bool = False  # a row may have any number of classes
    positive: int | None = None

    def __post_init__(self) -> None:
        self.rows = len(self.true)

    @cached_property
    def _formulas(self) -> dict[str, formulas.Score]:
        if self.classes is None:
            return formulas.of_numbers(np.array(self.true), np.array(self.said))
        return formulas.of_classes(self.true, self.said, self.classes, self.are_tags, self.positive)

    def of(self, times: np.ndarray) -> float:
        """The score, if each row counts so many times."""
        return sum(self._formulas[name](times) for name in self.names) / len(self.names)

    @property
    def value(self) -> float:
        return float(self.of(np.ones(self.rows)))

    def interval(self) -> Interval:
        found = self._bootstrap(self.of)
        if found.low is None or found.high is None:
            return found
        if math.isclose(found.low, found.high, abs_tol=1e-12):
            return Interval(None, None, found.method, found.units, "every resample gives the same score")
        lows, highs = zip(*(formulas.BOUNDS.get(name, (0.0, 1.0)) for name in self.names), strict=True)
        return found._replace(low=max(found.low, min(lows)), high=min(found.high, max(highs)))

    def interval_of_gain(self, other: "Resampled") -> Interval:
        return self._bootstrap(lambda times: other.of(times) - self.of(times))

    def _bootstrap(self, score: formulas.Score) -> Interval:
        method = f"percentile bootstrap of {RESAMPLES} resamples, less its bias"
        if self.rows < FEWEST_TO_RESAMPLE:
            return _too_few(method, self.rows, FEWEST_TO_RESAMPLE)
        with warnings.catch_warnings(action="ignore"):  # about resamples in which a score is not defined
            result = stats.bootstrap(
                (np.arange(self.rows),),
                lambda drawn: score(np.bincount(drawn, minlength=self.rows).astype(float)),
                n_resamples=RESAMPLES,
                batch=max(1, 1_000_000 // self.rows),
                vectorized=False,
                confidence_level=LEVEL,
                method="percentile",
                rng=0,
            )
        if not np.isfinite(result.confidence_interval).all():
            return Interval(None, None, method, self.rows, "the score is not defined in some resamples")
        # A macro-F1 over small classes is too low, and its resamples are too low by as much again.
        value = score(np.ones(self.rows))
        low, high = np.array(result.confidence_interval) - 2 * (result.bootstrap_distribution.mean() - value)
        return Interval(float(min(low, value)), float(max(high, value)), method, self.rows)


Measure = Share | Ratio | Resampled


def values_of(measures: Mapping[str, Measure]) -> dict[str, float]:
    return {name: measure.value for name, measure in measures.items()}
