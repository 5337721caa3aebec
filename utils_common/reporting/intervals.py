"""95% intervals for a score, and for the difference of two scores on the same rows."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import stats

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

    right: np.ndarray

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

    sums: np.ndarray
    counts: np.ndarray
    clusters: np.ndarray  # each row's, numbered from 0
    by: str  # what a cluster is
    most: float = np.inf  # the highest score there is
    exponential: bool = False  # the score is e to the power of the ratio

    @property
    def _ratio(self) -> float:
        return float(self.sums.sum() / max(self.counts.sum(), 1))

    @property
    def value(self) -> float:
        return float(np.exp(self._ratio)) if self.exponential else self._ratio

    def _errors(self) -> np.ndarray:
        """What each cluster adds to the ratio's error."""
        return np.bincount(self.clusters, self.sums - self._ratio * self.counts) / max(self.counts.sum(), 1)

    def _around(self, centre: float, errors: np.ndarray) -> Interval:
        method, units = f"ratio, clustered by {self.by}, with Student's t", len(errors)
        if units < FEWEST_UNITS:
            return _too_few(method, units, FEWEST_UNITS)
        standard_error = np.sqrt(units / (units - 1) * (errors**2).sum())
        margin = float(stats.t.ppf((1 + LEVEL) / 2, units - 1) * standard_error)
        return Interval(centre - margin, centre + margin, method, units)

    def interval(self) -> Interval:
        found = self._around(self._ratio, self._errors())
        if found.low is None or found.high is None:
            return found
        # With no spread at all, only the number of clusters tells anything.
        if self._ratio in (0, self.most) and self.most < np.inf:
            low, high, *_ = Share(np.full(found.units, bool(self._ratio))).interval()
            return Interval(
                self.most * (low or 0), self.most * (high or 0), f"Wilson, by {self.by}", found.units
            )
        low, high = np.clip([found.low, found.high], 0, self.most).tolist()
        if self.exponential:
            low, high = np.exp([low, high]).tolist()
        return found._replace(low=low, high=high)

    def interval_of_gain(self, other: "Ratio") -> Interval:
        before, after = (
            replace(one, clusters=self.clusters)._errors() * (one.value if one.exponential else 1)
            for one in (self, other)
        )
        return self._around(other.value - self.value, after - before)


@dataclass
class Resampled:
    """A score that is no mean. `of` computes it from how often each row counts."""

    of: Callable[[np.ndarray], float]
    rows: int
    bounds: tuple[float, float] = (0.0, 1.0)

    @property
    def value(self) -> float:
        return float(self.of(np.ones(self.rows)))

    def interval(self) -> Interval:
        found = self._bootstrap(self.of)
        if found.low is None or found.high is None:
            return found
        if math.isclose(found.low, found.high, abs_tol=1e-12):
            return Interval(None, None, found.method, found.units, "every resample gives the same score")
        return found._replace(low=max(found.low, self.bounds[0]), high=min(found.high, self.bounds[1]))

    def interval_of_gain(self, other: "Resampled") -> Interval:
        return self._bootstrap(lambda times: other.of(times) - self.of(times))

    def _bootstrap(self, score: Callable[[np.ndarray], float]) -> Interval:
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
