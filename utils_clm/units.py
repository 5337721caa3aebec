"""The units that intervals rest on: documents, conversations or runs of text, never single tokens."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from utils_common import Inputs, devices
from utils_common.reporting.evidence import Evidence

from .packing import DOCUMENT, RUN_BYTES, TOKEN_BYTES, UNIT
from .scores import measures

MOST_RUNS = 20  # fewer and longer ones are more nearly independent
SUMS = ("loss", "correct", "tokens", "bytes")


def sums_by_unit(inputs: Inputs, losses: Tensor, is_right: Tensor, is_scored: Tensor) -> dict[str, Tensor]:
    """For each row, the numbers of its units and the SUMS of each; and the same for its documents.

    `inputs` are on the host, where the number of units is known without a wait.
    """

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(losses.device, non_blocking=devices.is_gpu(losses.device))

    values = torch.stack([losses, is_right, is_scored], dim=-1)
    if TOKEN_BYTES not in inputs:  # a conversation
        sums = torch.cat([values.sum(1), moved(inputs["bytes"][:, None])], dim=1)
        return {"unit": inputs[UNIT][:, None], "by_unit": sums[:, None]}
    sizes, found = moved(pad(inputs[TOKEN_BYTES][:, 1:], (0, 1))) * is_scored, {}
    values = torch.cat([values, sizes[..., None]], dim=-1)
    for name, column in ("unit", UNIT), ("document", DOCUMENT):
        owners = inputs[column].roll(-1, 1)  # a position scores the next token
        places = pad((owners[:, 1:] != owners[:, :-1]).cumsum(1), (1, 0))
        found[name] = owners.new_zeros((len(owners), int(places.max()) + 1)).scatter_(1, places, owners)
        sums = values.new_zeros((*found[name].shape, len(SUMS)))
        found[f"by_{name}"] = sums.scatter_add_(1, moved(places)[..., None].expand_as(values), values)
    return found


def totals(sums: dict, name: str, joined: int = 1) -> tuple[list[int], dict[str, np.ndarray]]:
    """The numbers of the units or the documents that have a scored token, and their SUMS."""
    is_used = sums[f"by_{name}"][..., SUMS.index("tokens")] > 0
    numbers, places = np.unique(sums[name][is_used] // joined, return_inverse=True)
    values = sums[f"by_{name}"][is_used].astype(float)
    return numbers.tolist(), {one: np.bincount(places, values[:, n]) for n, one in enumerate(SUMS)}


def evidence_of(
    sums: dict, by: str, content: str, tokenizer: str, keys: Mapping[int, str | None]
) -> Evidence:
    """Sum up each unit. `content` and `tokenizer` are digests of the rows and of the vocabulary."""
    joined = math.ceil((sums["unit"].max() + 1) / MOST_RUNS) if by == "run" else 1
    numbers, sums = totals(sums, "unit", joined)
    rows = {
        "key": [f"{content} {n:09}" for n in numbers],
        "id": [f"from byte {n * joined * RUN_BYTES:,}" if by == "run" else f"{by} {n + 1}" for n in numbers],
        "score": (sums["loss"] / np.maximum(sums["bytes"], 1) / math.log(2)).round(6).tolist(),
        "output": list(map("{:.0f} of {:.0f} tokens right".format, sums["correct"], sums["tokens"])),
    }
    rows |= {} if by == "run" else {"copy_of": [keys.get(n) or str(n) for n in numbers]}
    by = "long run of text" if by == "run" else by
    return Evidence("clm", rows, "bits per byte", measures(sums, by, tokenizer))
