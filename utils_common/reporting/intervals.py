"""A metric's one definition, as plain data. It gives the score, its 95% interval, and the score of a sample.

`units` has a number for each row. Rows with the same one, such as copies, are not independent.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from . import formulas

LEVEL = 0.95
RESAMPLES = 1000
FEWEST_UNITS = 5
FEWEST_TO_RESAMPLE = 10
CELLS_AT_ONCE = 1_000_000  # rows times samples


class Interval(NamedTuple):
    low: float | None
    high: float | None
    method: str
    units: int  # how many independent ones it rests on
    reason: str | None = None  # why there is none

    def as_json(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if name != "reason" or value}


def too_few(method: str, units: int, fewest: int) -> Interval:
    return Interval(None, None, method, units, f"it takes {fewest} independent units, and there are {units}")


def numbered(names: Sequence | np.ndarray) -> np.ndarray:
    """Number equal names alike, from 0, in the order in which they first come."""
    numbers: dict = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in np.asarray(names).tolist()], int)


@contextmanager
def _undefined_allowed() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def scores_of_samples(
    measure: "Measure", units: np.ndarray, draw: Callable[[int], np.ndarray], samples: int
) -> np.ndarray:
    """The score of each sample, or NaN. `draw` says, for so many samples, how often each unit counts."""
    step = max(1, CELLS_AT_ONCE // len(units))
    sizes = (min(step, samples - done) for done in range(0, samples, step))
    with _undefined_allowed():
        return np.concatenate([measure.of(draw(size).T[units].astype(float)) for size in sizes])


@dataclass
class Share:
    """The share of rows that are right."""

    PER_ROW: ClassVar = ("right",)
    right: np.ndarray

    def __post_init__(self) -> None:
        self.right = np.asarray(self.right, dtype=bool)

    @property
    def value(self) -> float:
        return float(self.right.mean())

    def of(self, times: np.ndarray) -> np.ndarray:
        """The score of each sample. `times` has a column for each, which says how often each row counts."""
        return self.right @ times / times.sum(0)

    def interval(self, units: np.ndarray | None = None) -> Interval:
        sizes = np.ones(len(self.right)) if units is None else np.bincount(units)
        if len(sizes) < FEWEST_UNITS:
            return too_few("Wilson", len(sizes), FEWEST_UNITS)
        rows = sizes.sum() ** 2 / (sizes**2).sum()  # Kish's effective number
        pull = special.ndtri((1 + LEVEL) / 2) ** 2 / rows
        centre, margin = self.value + pull / 2, math.sqrt(pull * (self.value * (1 - self.value) + pull / 4))
        low, high = (float((centre + side) / (1 + pull)) for side in (-margin, margin))
        return Interval(low if self.value else 0.0, high if self.value < 1 else 1.0, "Wilson", len(sizes))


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

    def of(self, times: np.ndarray) -> np.ndarray:
        ratio = self.sums @ times / (self.counts @ times)
        return np.exp(ratio) if self.exponential else ratio

    def interval(self, units: np.ndarray | None = None) -> Interval:
        clusters = independent_units(self, np.arange(len(self.sums)) if units is None else units)
        errors = (self.sums - self._ratio * self.counts) / (self.counts.sum() or 1)  # what each row adds
        errors = np.bincount(numbered(clusters[self.counts > 0]), errors[self.counts > 0])
        method, count = f"ratio, clustered by {self.by}, with Student's t", len(errors)
        if count < FEWEST_UNITS:
            return too_few(method, count, FEWEST_UNITS)
        # With no spread at all, only the number of clusters tells anything.
        if self.most and self._ratio in (0, self.most):
            low, high, *_ = Share(np.full(count, bool(self._ratio))).interval()
            return Interval(self.most * (low or 0), self.most * (high or 0), f"Wilson, by {self.by}", count)
        margin = special.stdtrit(count - 1, (1 + LEVEL) / 2) * np.sqrt(
            count / (count - 1) * (errors**2).sum()
        )
        ends = np.clip(
            self._ratio + np.array([-margin, margin]), 0 if self.sums.min() >= 0 else -np.inf, self.most
        )
        low, high = (np.exp(ends) if self.exponential else ends).tolist()
        return Interval(low, high, method, count)


@dataclass
class Resampled:
    """A score that is no mean over rows, by its name in `formulas`, or the average of several."""

    PER_ROW: ClassVar = ("true", "said")
    names: Sequence[str]
    true: list  # each row's number, or its list of class ids
    said: list  # the same or, for a score of ranks, its level for each class
    classes: int | None = None  # None for numbers
    are_tags: bool = False  # a row may have any number of classes
    positive: int | None = None

    @cached_property
    def _formulas(self) -> dict[str, formulas.Score]:
        if self.classes is None:
            return formulas.of_numbers(np.array(self.true, float), np.array(self.said, float))
        if self.names[0] in formulas.OF_RANKS:
            return formulas.of_ranks(self.true, self.said, self.classes)
        return formulas.of_classes(self.true, self.said, self.classes, self.are_tags, self.positive)

    def of(self, times: np.ndarray) -> np.ndarray:
        return np.mean([self._formulas[name](times) for name in self.names], axis=0)

    @property
    def value(self) -> float:
        with _undefined_allowed():
            return float(self.of(np.ones((len(self.true), 1)))[0])

    @property
    def excess(self) -> float:
        """By how much chance may raise the score, in a way that resampling does not show."""
        if "calibration_error" not in self.names:
            return 0
        return formulas.calibration_error_by_chance(np.array(self.true, float), np.array(self.said))

    def interval(self, units: np.ndarray | None = None) -> Interval:
        units = np.arange(len(self.true)) if units is None else units
        method, count = f"percentile bootstrap of {RESAMPLES} resamples, less its bias", int(units.max()) + 1
        if count < FEWEST_TO_RESAMPLE:
            return too_few(method, count, FEWEST_TO_RESAMPLE)
        random, value = np.random.default_rng(0), self.value

        def draw(samples: int) -> np.ndarray:
            return np.array(
                [np.bincount(one, None, count) for one in random.integers(0, count, (samples, count))]
            )

        scores = scores_of_samples(self, units, draw, RESAMPLES)
        if np.isnan(scores).mean() > (1 - LEVEL) / 2:
            return Interval(None, None, method, count, "the score is not defined in some resamples")
        # A macro-F1 over small classes is too low, and its resamples are too low by as much again.
        low, high = np.nanquantile(scores, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]) - 2 * (
            np.nanmean(scores) - value
        )
        if math.isclose(low, high, abs_tol=1e-12):
            return Interval(None, None, method, count, "every resample gives the same score")
        lows, highs = zip(*(formulas.BOUNDS.get(name, (0.0, 1.0)) for name in self.names), strict=True)
        low, high = max(min(low, value) - self.excess, min(lows)), min(max(high, value), max(highs))
        return Interval(float(low), float(high), method, count)


Measure = Share | Ratio | Resampled


def independent_units(measure: Measure, units: np.ndarray) -> np.ndarray:
    """The `units`, or the measure's own clusters if it has any. A copy then goes to its original's."""
    if (clusters := getattr(measure, "clusters", None)) is None:
        return units
    firsts = np.unique(units, return_index=True)[1]
    return numbered(np.asarray(clusters)[firsts[units]])


def values_of(measures: Mapping[str, Measure]) -> dict[str, float]:
    return {name: measure.value for name, measure in measures.items()}
