"""SQuAD's exact match and F1 (Rajpurkar et al., 2016 and 2018)."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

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


def _percent(values: Sequence[float]) -> float:
    return 100 * math.fsum(values) / len(values)


def score(predictions: Sequence[Prediction], references: Sequence[dict], negatives: bool) -> dict[str, float]:
    golds = [reference["answers"]["text"] for reference in references]
    marks = [
        match(prediction.text, gold, negatives) for prediction, gold in zip(predictions, golds, strict=True)
    ]
    exact, f1 = zip(*marks, strict=True)
    if not negatives:
        return {"exact_match": _percent(exact), "f1": _percent(f1)}

    scores = {
        "exact": _percent(exact),
        "exact_match": _percent(exact),
        "f1": _percent(f1),
        "total": len(golds),
    }
    for name, has_answer in (("HasAns", True), ("NoAns", False)):
        if group := [mark for mark, gold in zip(marks, golds, strict=True) if bool(gold) == has_answer]:
            exact, f1 = zip(*group, strict=True)
            scores |= {
                f"{name}_exact": _percent(exact),
                f"{name}_f1": _percent(f1),
                f"{name}_total": len(group),
            }
    if_silent = [match("", gold, negatives) for gold in golds]
    if_answered = [match(p.best_span, gold, negatives) for p, gold in zip(predictions, golds, strict=True)]
    for kind, name in enumerate(("exact", "f1")):
        gains = [
            answered[kind] - silent[kind] for answered, silent in zip(if_answered, if_silent, strict=True)
        ]
        gain, threshold = _best_threshold([prediction.null_odds for prediction in predictions], gains)
        scores[f"best_{name}"] = 100 * (gain + sum(silent[kind] for silent in if_silent)) / len(golds)
        scores[f"best_{name}_thresh"] = threshold
    return scores


def _best_threshold(odds: list[float], gains: list[float]) -> tuple[float, float]:
    """Raise the threshold past each question's odds in turn, and keep the most gained by answering.

    The threshold lies midway to the next odds, so that rounding cannot move a question across it.
    """
    levels = [
        (level, sum(gain for _, gain in tied))
        for level, tied in groupby(sorted(zip(odds, gains, strict=True)), lambda pair: pair[0])
    ]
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
