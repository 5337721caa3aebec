"""How often a comparison names a winner: between equally good models, and where there is a real gain.

Each model sees a row's true class or score through noise. Some of the noise is the row's own, and the same
for all models. Where few rows differ, the models share nearly all of the rest too.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from utils_common.directions import lower_is_better
from utils_common.reporting import gains
from utils_common.reporting.intervals import Measure, Ratio, Resampled, Share
from utils_glue import Labels, scores
from utils_glue.tasks import TASKS

Random = np.random.Generator
Models = list[dict[str, Measure]]
CHANGED_ROWS = 8  # on average, where few differ
GAIN, SEED_SPREADS = 0.5, (0.3, 0.03)  # in the signal's strength, beside noise of 1


class Case(NamedTuple):
    rows: int
    few_differ: bool
    strengths: list[float]  # of each model's signal


def _noises(random: Random, case: Case, shape: tuple[int, ...]) -> list[np.ndarray]:
    shared, usual = random.normal(size=(2, *shape))
    differs = random.random(case.rows) < (CHANGED_ROWS / case.rows if case.few_differ else 1)
    own = (np.where(differs, random.normal(size=shape).T, usual.T).T for _ in case.strengths)
    return [0.6 * shared + 0.8 * one for one in own]


def _classifiers(random: Random, case: Case, shares: list[float]) -> Models:
    true = random.choice(len(shares), case.rows, p=shares)
    labels = Labels(tuple(map(str, range(len(shares)))))
    signal, models = np.eye(len(shares))[true], []
    for strength, noise in zip(case.strengths, _noises(random, case, signal.shape), strict=True):
        logits = strength * signal + noise + np.log(shares) / 2
        task = TASKS["mrpc"] if len(shares) == 2 else None
        found = scores.measures(logits.argmax(1), true, labels, task) | scores.probability_measures(
            logits, true, labels
        )
        models.append({name: found[name] for name in found if name not in ("micro_f1", "combined_score")})
    return models


def two_classes(random: Random, case: Case) -> Models:
    return _classifiers(random, case, [0.9, 0.1])


def rare_classes(random: Random, case: Case) -> Models:
    return _classifiers(random, case, [0.6, 0.3, 0.06, 0.03, 0.01])


def tags(random: Random, case: Case) -> Models:
    true = random.random((case.rows, 4)) < [0.4, 0.1, 0.03, 0.01]
    labels = Labels(tuple("abcd"), are_tags=True)
    pairs = zip(case.strengths, _noises(random, case, true.shape), strict=True)
    found = (scores.measures(strength * true + noise > 1.5, true, labels, None) for strength, noise in pairs)
    return [{name: one[name] for name in ("micro_f1", "macro_f1")} for one in found]


def regression(random: Random, case: Case) -> Models:
    true = random.exponential(size=case.rows)
    pairs = zip(case.strengths, _noises(random, case, true.shape), strict=True)
    return [scores.measures(true + noise / strength, true, Labels(None), None) for strength, noise in pairs]


def answers(random: Random, case: Case) -> Models:
    """Questions in articles of uneven size. A model finds a whole article easier or harder."""
    articles = np.sort((random.random(case.rows) ** 2 * max(10, case.rows // 40)).astype(int))
    models: Models = []
    for strength, noise in zip(case.strengths, _noises(random, case, articles.shape), strict=True):
        ease = strength + noise + (0 if case.few_differ else random.normal(0, 0.3, case.rows)[articles])
        marks = {"exact_match": ease > 1.5, "f1": (ease / 1.5).clip(0, 1)}
        models.append(
            {name: Ratio(one, np.ones(case.rows), articles.tolist()) for name, one in marks.items()}
        )
    return models


def documents(random: Random, case: Case) -> Models:
    tokens = random.lognormal(5, 1, case.rows).round()
    pairs = zip(case.strengths, _noises(random, case, tokens.shape), strict=True)
    nats = [tokens * (4 - (strength + noise) / 10) for strength, noise in pairs]
    return [{"loss": Ratio(one, tokens), "perplexity": Ratio(one, tokens, exponential=True)} for one in nats]


def confidences(random: Random, case: Case) -> Models:
    """Models that are equally well calibrated. One's confidences fill a single bin, and the other's many."""
    models: Models = []
    for strength, spread, noise in zip(
        case.strengths, (0.01, 0.25), _noises(random, case, (case.rows,)), strict=True
    ):
        sure = 0.75 + random.uniform(-spread, spread, case.rows)
        is_right = special.ndtr(noise) < sure - (max(case.strengths) - strength) / 4
        models.append(
            {"calibration_error": Resampled(["calibration_error"], is_right.tolist(), sure.tolist())}
        )
    return models


KINDS = (two_classes, rare_classes, confidences, tags, regression, answers, documents)


def winners(models: Models, rows: int, seeds: int = 1) -> dict[str, int | None]:
    """For each metric, the best group if it is named better than another."""
    found = {}
    for name in models[0]:
        runs = [
            [one[name] for one in models[first : first + seeds]] for first in range(0, len(models), seeds)
        ]
        groups = gains.score_groups(runs, np.arange(rows))
        best = int(
            np.argsort([one.values.mean() * (1 if lower_is_better(name) else -1) for one in groups])[0]
        )
        ends = [gains.interval_of_gain(groups[best], one, len(groups))[:2] for one in groups]
        found[name] = best if any(low is not None and low * high > 0 for low, high in ends) else None  # type: ignore[operator]
    return found


def rates(kind: Callable, case: Case, trials: int) -> dict[str, float]:
    """The share of trials with any winner or, if the last model is stronger, with that one."""
    random, named = np.random.default_rng(0), defaultdict[str, float](float)
    for _ in range(trials):
        for name, best in winners(kind(random, case), case.rows).items():
            named[name] += (best is not None if len(set(case.strengths)) == 1 else best == 1) / trials
    return named


def sweep_rate(groups: int, seeds: int, gain: float, trials: int, rows: int = 1000) -> float:
    """The same for accuracy, where each run's strength varies by its seed, in some groups far more."""
    random, named = np.random.default_rng(0), 0
    for _ in range(trials):
        spreads = np.repeat(np.resize(SEED_SPREADS, groups), seeds)
        strengths = random.normal(2, spreads) + gain * (np.arange(groups * seeds) >= (groups - 1) * seeds)
        case = Case(rows, False, strengths.tolist())
        runs: Models = [
            {"accuracy": Share(one + noise > 2)}
            for one, noise in zip(strengths, _noises(random, case, (rows,)), strict=True)
        ]
        best = winners(runs, rows, seeds)
        named += best["accuracy"] == groups - 1 if gain else best["accuracy"] is not None
    return named / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="for each case without a gain")
    trials = parser.parse_args().trials
    sizes = {50: trials, 200: trials, 2000: trials // 2}  # rows, and their trials
    print(
        "| data | metric | false, all rows differ | false, few differ | a real gain is found |\n"
        + "|---" * 5
        + "|"
    )
    for kind in KINDS:
        cells = [
            [rates(kind, Case(rows, few, [2, 2]), sizes[rows]) for rows in sizes] for few in (False, True)
        ]
        cells.append([rates(kind, Case(rows, False, [2, 2 + GAIN]), sizes[rows] // 4) for rows in sizes])
        for name in cells[0][-1]:
            shown = (" / ".join(f"{100 * one[name]:.1f}" for one in cell) for cell in cells)
            print(f"| {kind.__name__.replace('_', ' ')} | `{name}` | {' | '.join(shown)} |", flush=True)
    print("\n| groups | seeds | false | a real gain is found |\n|---|---|---|---|")
    for groups, seeds in (2, 3), (3, 2), (6, 3):
        found = (f"{100 * sweep_rate(groups, seeds, gain, trials):.1f}" for gain in (0, 2 * GAIN))
        print(f"| {groups} | {seeds} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
