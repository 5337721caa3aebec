"""Perplexity and its relatives, from the sums of each block."""

import math
import sys

import numpy as np

from utils_common import UserError
from utils_common.collate import IGNORE


def score(sums: dict[str, np.ndarray]) -> dict[str, float]:
    nats, tokens = math.fsum(sums["loss"].tolist()), int(sums["tokens"].sum())
    if not tokens:
        raise UserError("The validation text has fewer than two tokens.")
    loss = nats / tokens
    return {
        # These sums are finer than the batches' means, which stand only for a loss of the user's own.
        **({"loss": loss} if sums["is_the_loss"].all() else {}),
        "perplexity": math.inf if loss > math.log(sys.float_info.max) else math.exp(loss),
        "bits_per_byte": nats / math.log(2) / max(int(sums["bytes"].sum()), 1),
        "accuracy": int(sums["correct"].sum()) / tokens,
        "tokens": tokens,
        "samples": int(sums["rows"].sum()),
    }


def scored_tokens(sums: dict[str, np.ndarray], targets: np.ndarray) -> tuple[list[int], list[int]]:
    """The predicted and the true id of each scored token. It needs the Trainer's `keep_tokens`."""
    scored = targets != IGNORE
    return sums["predicted"][scored].tolist(), targets[scored].tolist()
