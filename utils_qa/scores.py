"""SQuAD's exact match and F1 (Rajpurkar et al., 2016 and 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from utils_common.reporting.intervals import Measure, Ratio, values_of

from .spans import Prediction

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def words(text: str) -> list[str]:
    return ARTICLES.sub(" ", text.lower().translate(NO_PUNCTUATION)).split()


def match(guess: str, golds: Sequence[str], negatives: bool) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, each against the gold answer that suits it best."""
    said, options = words(guess), [words(gold) for gold in golds]
    if negatives:  # in SQuAD 2.0, nothing but silence matches "no answer"
        options = [option for option in options if option] or [[]]
        if not said:
            return (1.0, 1.0) if options == [[]] else (0.0, 0.0)
    shared = [((Counter(said) & Counter(option)).total(), len(said) + len(option)) for option in options]
    return float(said in options), max(2 * common / total if common else 0.0 for common, total in shared)


def measures(
    said: Sequence[str], golds: Sequence[list], negatives: bool, clusters: list | None = None, by: str = "row"
) -> dict[str, Measure]:
    """Define the metrics. `clusters` has each question's text, as questions on one are not independent."""
    exact, f1 = 100 * np.array([match(*pair, negatives) for pair in zip(said, golds, strict=True)]).T
    has_answer = np.array(list(map(bool, golds)))
    found: dict[str, Measure] = {}
    groups = {"": np.full(len(golds), True)}
    groups |= {"HasAns_": has_answer, "NoAns_": ~has_answer} if negatives else {}
    for prefix, chosen in groups.items():
        for name, marks in {"exact": exact, "f1": f1}.items() if chosen.any() else ():
            found[prefix + name] = Ratio(marks * chosen, chosen, clusters, by, most=100)
    return {"exact_match": found["exact"] if negatives else found.pop("exact"), **found}


def score(predictions: Sequence[Prediction], references: Sequence[dict], negatives: bool) -> dict[str, float]:
    """Compute the official script's scores, from 0 to 100."""
    golds = [reference["answers"]["text"] for reference in references]
    scores = values_of(measures([prediction.text for prediction in predictions], golds, negatives))
    if not negatives:
        return scores
    scores |= Counter(["total"] * len(golds) + [f"{'Has' if gold else 'No'}Ans_total" for gold in golds])
    if_silent = [match("", gold, negatives) for gold in golds]
    if_answered = [match(p.best_span, gold, negatives) for p, gold in zip(predictions, golds, strict=True)]
    for kind, name in enumerate(("exact", "f1")):
        gains = [said[kind] - silent[kind] for said, silent in zip(if_answered, if_silent, strict=True)]
        gain, threshold = _best_threshold([prediction.null_odds for prediction in predictions], gains)
        scores[f"best_{name}"] = 100 * (gain + sum(silent[kind] for silent in if_silent)) / len(golds)
        scores[f"best_{name}_thresh"] = threshold
    return scores


def _best_threshold(odds: list[float], gains: list[float]) -> tuple[float, float]:
    """Raise the threshold past each question's odds in turn, and keep the most gained by answering.

    The threshold lies midway to the next odds, so that rounding cannot move a question across it.
    """
    by_odds = groupby(sorted(zip(odds, gains, strict=True)), lambda pair: pair[0])
    levels = [(level, sum(gain for _, gain in tied)) for level, tied in by_odds]
    above = [level for level, _ in levels[1:]] + [levels[-1][0] + 2]
    total, best = 0.0, (0.0, levels[0][0] - 1)
    for (level, gain), next_level in zip(levels, above, strict=True):
        total += gain
        if total > best[0]:
            best = total, (level + next_level) / 2
    return best


def for_evaluate(predictions: Sequence[Prediction], negatives: bool) -> list[dict]:
    """The predictions in the form that `evaluate`'s SQuAD modules take."""
    return [
        {"id": prediction.id, "prediction_text": prediction.text}
        | ({"no_answer_probability": float(not prediction.text)} if negatives else {})
        for prediction in predictions
    ]
