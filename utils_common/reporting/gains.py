"""By how much one group of runs beats another, with the noise of both the rows and the seeds.

The rows' noise comes from random halves of them (Hartigan's subsamples). For a mean this inverts the exact
sign-flip test, so it holds however few rows differ: fewer than six can never show a gain.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from .intervals import LEVEL, Interval, Measure, independent_units, scores_of_samples, too_few

HALVES_IN_A_TAIL = 50  # of a single comparison, which makes 1,999 halves
FEWEST_UNITS = 6
METHOD = "random halves of the rows"


class Scores(NamedTuple):
    """One metric of the runs that differ only in their seed."""

    values: np.ndarray  # each run's
    halves: np.ndarray  # their mean on each half
    units: int
    excess: float  # by how much chance may raise them


def score_groups(groups: Sequence[Sequence[Measure]], units: np.ndarray) -> list[Scores]:
    """Score each run on the same halves. More groups make more comparisons, whose tails take more halves."""
    units = independent_units(groups[0][0], units)
    count = int(units.max()) + 1
    samples = round(2 * HALVES_IN_A_TAIL / (1 - LEVEL) * max(1, comparisons(len(groups)) / 5)) - 1

    def on_halves(measure: Measure) -> np.ndarray:
        random = np.random.default_rng(0)
        return scores_of_samples(
            measure, units, lambda size: random.integers(0, 2, (size, count), bool), samples
        )

    return [
        Scores(
            np.array([one.value for one in runs]),
            np.mean(list(map(on_halves, runs)), axis=0),
            count,
            max(getattr(one, "excess", 0) for one in runs),
        )
        for runs in groups
    ]


def comparisons(groups: int) -> int:
    """Every pair counts, because the best group is picked after a look at them all."""
    return max(1, math.comb(groups, 2))


def interval_of_gain(old: Scores, new: Scores, groups: int = 2) -> Interval:
    """For `new` less `old`. All intervals among so many groups hold together at 95%, by Bonferroni's rule."""
    if old.units < FEWEST_UNITS:
        return too_few(METHOD, old.units, FEWEST_UNITS)
    tail, gain = (1 - LEVEL) / 2 / comparisons(groups), new.values.mean() - old.values.mean()
    with np.errstate(invalid="ignore"):
        gains = (new.halves - old.halves).round(12)  # equal scores may be summed in another order
    # A half with no score counts against the gain, on whichever side.
    place, undefined = int(tail * (len(gains) + 1) + 1e-9) - 1, np.isnan(gains)
    low, high = np.sort(np.where(undefined, -np.inf, gains))[place], np.sort(gains)[~place]
    if not np.isfinite([low, high, gain]).all():
        return Interval(None, None, METHOD, old.units, "the score is not defined on some halves of the rows")
    low, high = min(low, gain) - new.excess, max(high, gain) + old.excess
    if margin := _margin_of_seeds(old.values, new.values, tail):
        low, high = gain - math.hypot(gain - low, margin), gain + math.hypot(high - gain, margin)
    return Interval(float(low), float(high), METHOD, old.units)


def _margin_of_seeds(old: np.ndarray, new: np.ndarray, tail: float) -> float:
    """Student's, on as many seeds as the smaller group has. A group of one borrows the other's spread."""
    if not (measured := [values for values in (old, new) if len(values) > 1]):
        return 0
    variance = sum((one if len(one) > 1 else measured[0]).var(ddof=1) / len(one) for one in (old, new))
    freedom = min(map(len, measured)) - 1  # Hsu's, which holds however the two spreads differ
    return float(special.stdtrit(freedom, 1 - tail) * math.sqrt(variance))
