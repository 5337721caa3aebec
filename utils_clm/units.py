"""The units that intervals rest on: documents, conversations or runs of text, never single tokens."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from utils_common import Inputs, devices
from utils_common.reporting.evidence import Evidence

from .packing import RUN_BYTES, TOKEN_BYTES, UNIT
from .scores import measures

MOST_RUNS = 20  # fewer and longer ones are more nearly independent
SUMS = ("loss", "correct", "tokens", "bytes")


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
    sums.scatter_add_(1, moved(places)[..., None].expand_as(values), values)
    return {"unit": first, "by_unit": sums}


def evidence_of(sums: dict, by: str, content: str, tokenizer: str) -> Evidence:
    """Sum up each unit. `content` and `tokenizer` are digests of the rows and of the vocabulary."""
    units = sums["unit"][:, None] + np.arange(sums["by_unit"].shape[1])
    is_used = sums["by_unit"][..., SUMS.index("tokens")] > 0
    units, values = units[is_used], sums["by_unit"][is_used].astype(float)
    joined = math.ceil((units.max() + 1) / MOST_RUNS) if by == "run" else 1
    numbers, places = np.unique(units // joined, return_inverse=True)
    sums = {name: np.bincount(places, values[:, n]) for n, name in enumerate(SUMS)}
    rows = {
        "key": [f"{content} {n:09}" for n in numbers],
        "id": [f"from byte {n * joined * RUN_BYTES:,}" if by == "run" else f"{by} {n + 1}" for n in numbers],
        "score": (sums["loss"] / np.maximum(sums["bytes"], 1) / math.log(2)).round(6).tolist(),
        "output": list(map("{:.0f} of {:.0f} tokens right".format, sums["correct"], sums["tokens"])),
    }
    by = "long run of text" if by == "run" else by
    return Evidence("clm", rows, "bits per byte", measures(sums, by, tokenizer))
