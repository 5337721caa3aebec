"""From a window's logits to its best spans, on the device; then from windows to a question's answer."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch.nn.functional import pad

from utils_common import Inputs

from .flags import QaDataArguments

Span = tuple[int | None, int | None]  # in characters, with the end left out
NO_SPAN: Span = (None, None)
SPANS_THAT_ADD_UP = (
    20  # a span's probability has its share from each window in which it is among so many best
)


def best_spans(
    start_logits: torch.Tensor, end_logits: torch.Tensor, inputs: Inputs, count: int, max_length: int
) -> dict[str, torch.Tensor]:
    """At least the `count` best of all spans in each window's context, as character offsets."""
    null_position = inputs["null_position"][:, None]
    null = torch.cat([start_logits.gather(1, null_position), end_logits.gather(1, null_position)], dim=1)
    outside = (inputs["char_ends"] <= 0) | (inputs["attention_mask"] == 0)
    start_logits, end_logits = (one.masked_fill(outside, -math.inf) for one in (start_logits, end_logits))

    # scores[row, i, n] is for the span from token i to token i + n.
    max_length = min(max_length, start_logits.shape[1])
    ends = pad(end_logits, (0, max_length - 1), value=-math.inf).unfold(1, max_length, 1)
    scores = (start_logits[:, :, None] + ends).flatten(1)
    total, count = scores.logsumexp(1), max(count, SPANS_THAT_ADD_UP)
    scores, best = pad(scores, (0, count), value=-math.inf).topk(count)
    first = (best // max_length).clamp(max=start_logits.shape[1] - 1)
    last = (first + best % max_length).clamp(max=start_logits.shape[1] - 1)
    return {
        "null": null,
        "total": total,
        "score": scores,
        "start_logit": start_logits.gather(1, first),
        "end_logit": end_logits.gather(1, last),
        "start": inputs["char_starts"].gather(1, first),
        "end": inputs["char_ends"].gather(1, last),
    }


@dataclass
class Prediction:
    id: str
    text: str  # empty for "no answer"
    best_span: str  # what the answer would be if there had to be one
    null_odds: float  # by how much "no answer" outscores it
    candidates: list[tuple[str, float, float]]  # text, start logit and end logit, best first
    offsets: list[Span] = field(default_factory=list)  # of each candidate in the context
    span: Span = NO_SPAN  # of `text`
    probabilities: list[float] = field(default_factory=list)  # of each candidate, among all spans

    @property
    def probability(self) -> float:
        """Of `text`."""
        return self.probabilities[self.offsets.index(self.span)]

    def as_record(self, line: int) -> dict:
        """Its line in a predictions file."""
        place = dict(zip(("start", "end"), self.span, strict=True))
        return {
            "id": self.id,
            "line": line,
            "prediction": self.text,
            **place,
            "probability": self.probability,
        }

    def n_best(self) -> list[dict]:
        keys = "text", "start_logit", "end_logit", "probability", "start", "end"
        found = zip(self.candidates, self.probabilities, self.offsets, strict=True)
        return [dict(zip(keys, (*candidate, share, *span), strict=True)) for candidate, share, span in found]


def choose_answers(ids: list, contexts: list, spans: dict, flags: QaDataArguments) -> list[Prediction]:
    """Answer each question from its windows' `best_spans`. Only a question's first window has its id."""
    threshold = flags.null_score_diff_threshold if flags.version_2_with_negative else None
    firsts, answers = [number for number, name in enumerate(ids) if name is not None], []
    for first, end in pairwise([*firsts, len(ids)]):
        windows = {key: part[first:end] for key, part in spans.items()}
        answers.append(choose_answer(ids[first], contexts[first], windows, threshold, flags.n_best_size))
    return answers


def choose_answer(
    name: str, context: str, windows: dict, null_threshold: float | None, count: int = 20
) -> Prediction:
    """`windows` holds `best_spans` of one question. With no threshold, there is always an answer."""
    order = np.argsort(-windows["score"], axis=None, kind="stable")
    keys = "score", "start", "end", "start_logit", "end_logit"
    fields = (windows[key].ravel()[order].tolist() for key in keys)
    found: dict[Span, tuple[str, float, float]] = {}
    for score, start, end, start_logit, end_logit in zip(*fields, strict=True):
        if math.isfinite(score) and len(found) < count:  # neighbouring windows find the same span
            found.setdefault((start, end), (context[start:end], start_logit, end_logit))
    # A long context has windows without the answer, so the window least sure of "no answer" speaks.
    null_start, null_end = min(windows["null"].tolist(), key=sum)
    null = ("", null_start, null_end)
    best = next(iter(found), NO_SPAN)
    if null_threshold is not None or not found:
        found[NO_SPAN] = null
    odds = sum(null[1:]) - sum(found[best][1:])
    span = NO_SPAN if null_threshold is not None and odds > null_threshold else best
    offsets = list(found) if null_threshold is None else sorted(found, key=lambda one: -sum(found[one][1:]))
    candidates = [found[one] for one in offsets]
    shares = _probabilities(windows, {one: sum(found[one][1:]) for one in offsets})
    return Prediction(name, found[span][0], found[best][0], odds, candidates, offsets, span, shares)


def _probabilities(windows: dict, scores: dict[Span, float]) -> list[float]:
    """A softmax over every span of every window, and over "no answer" if that is among the `scores`."""
    total = np.logaddexp.reduce([*windows["total"].tolist(), scores.get(NO_SPAN, -math.inf)])
    sums: dict[Span, float] = defaultdict(float)
    best = (windows[key][:, :SPANS_THAT_ADD_UP].ravel().tolist() for key in ("start", "end", "score"))
    for start, end, score in zip(*best, strict=True):
        sums[start, end] += math.exp(score - total)
    return [min(1.0, max(sums[span], math.exp(score - total))) for span, score in scores.items()]
