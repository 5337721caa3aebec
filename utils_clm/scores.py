"""Perplexity and its relatives, from the sums of each block."""

import math

import numpy as np

from utils_common import UserError
from utils_common.collate import IGNORE
from utils_common.reporting.intervals import Measure, Ratio, values_of


def measures(sums: dict[str, np.ndarray], by: str = "block", tokenizer: str = "") -> dict[str, Measure]:
    """Define the metrics. Models with different tokenizers can be compared only by the byte."""
    nats, tokens = sums["loss"].astype(float), sums["tokens"]
    return {
        "loss": Ratio(nats, tokens, by=by, unit=tokenizer),
        "perplexity": Ratio(nats, tokens, by=by, exponential=True, unit=tokenizer),
        "bits_per_byte": Ratio(nats / math.log(2), sums["bytes"], by=by),
        "accuracy": Ratio(sums["correct"], tokens, by=by, most=1, unit=tokenizer),
    }


def score(sums: dict[str, np.ndarray]) -> dict[str, float]:
    if not (tokens := int(sums["tokens"].sum())):
        raise UserError("The validation text has fewer than two tokens.")
    scores = values_of(measures(sums)) | {"tokens": tokens, "samples": int(sums["rows"].sum())}
    if not sums["is_the_loss"].all():  # a loss of the user's own stands as the mean of the batches'
        del scores["loss"]
    return scores


def scored_tokens(sums: dict[str, np.ndarray], targets: np.ndarray) -> tuple[list[int], list[int]]:
    """The predicted and the true id of each scored token. It needs the Trainer's `keep_tokens`."""
    scored = targets != IGNORE
    return sums["predicted"][scored].tolist(), targets[scored].tolist()
