"""The scores' intervals. Tokens count by document, conversation or run of text, never one by one."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from utils_common import Inputs, devices
from utils_common.reporting.evidence import Evidence
from utils_common.reporting.intervals import Measure, Ratio

from .packing import RUN_BYTES, TOKEN_BYTES, UNIT

MOST_RUNS = 20  # fewer and longer ones are more nearly independent
SUMS = ("nats", "correct", "tokens", "bytes")


def sums_by_unit(inputs: Inputs, losses: Tensor, is_right: Tensor, is_scored: Tensor) -> dict[str, Tensor]:
    """For each row, its first unit, and the SUMS of that one and of each that follows in the row.

    `inputs` are on the host, where the number of units is known without a wait.
    """

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(losses.device, non_blocking=devices.is_gpu(losses.device))

    values = torch.stack([losses, is_right, is_scored], dim=-1)
    if TOKEN_BYTES not in inputs:  # a conversation
        sums = torch.cat([values.sum(1), moved(inputs["bytes"][:, None])], dim=1)
        return {"unit": inputs[UNIT], "by_unit": sums[:, None]}
    first, sizes = inputs[UNIT][:, 0], moved(pad(inputs[TOKEN_BYTES][:, 1:], (0, 1))) * is_scored
    places = (pad(inputs[UNIT][:, 1:], (0, 1)) - first[:, None]).clamp(min=0)
    values = torch.cat([values, sizes[..., None]], dim=-1)
    sums = values.new_zeros((len(values), int(places.max()) + 1, len(SUMS)))
    return {
        "unit": first,
        "by_unit": sums.scatter_add_(1, moved(places)[..., None].expand_as(values), values),
    }


def evidence_of(split: str, sums: dict, by: str, content: str, tokenizer: str) -> Evidence:
    """`content` and `tokenizer` are digests of the rows and of the vocabulary."""
    units = sums["unit"][:, None] + np.arange(sums["by_unit"].shape[1])
    is_used = sums["by_unit"][..., SUMS.index("tokens")] > 0
    units, values = units[is_used], sums["by_unit"][is_used].astype(float)
    joined = math.ceil((units.max() + 1) / MOST_RUNS) if by == "run" else 1
    numbers, places = np.unique(units // joined, return_inverse=True)
    columns: dict[str, list] = {
        name: np.bincount(places, values[:, n]).tolist() for n, name in enumerate(SUMS)
    }
    names = [
        f"from byte {n * joined * RUN_BYTES:,}" if by == "run" else f"{by} {n + 1}" for n in numbers.tolist()
    ]
    bits = np.divide(columns["nats"], np.maximum(columns["bytes"], 1)) / math.log(2)
    columns |= {"key": [f"{content} {n:09}" for n in numbers], "id": names, "score": bits.round(6).tolist()}
    columns["output"] = [
        f"{right:.0f} of {tokens:.0f} tokens right"
        for right, tokens in zip(columns["correct"], columns["tokens"], strict=True)
    ]
    facts = {
        "score": "bits per byte",
        "by": "long run of text" if by == "run" else by,
        "tokenizer": tokenizer,
    }
    return Evidence("clm", split, columns, facts)


def measures(rows: Evidence) -> dict[str, Measure]:
    units, by = np.arange(len(rows["id"])), rows.facts["by"]
    return {
        "loss": Ratio(rows["nats"], rows["tokens"], units, by),
        "perplexity": Ratio(rows["nats"], rows["tokens"], units, by, exponential=True),
        "bits_per_byte": Ratio(rows["nats"] / math.log(2), rows["bytes"], units, by),
        "accuracy": Ratio(rows["correct"], rows["tokens"], units, by, most=1),
    }
