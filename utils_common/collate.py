"""From rows to padded tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

IGNORE = -100  # the label that losses skip


def _filler(column: str, pad_token_id: int) -> int:
    return {"input_ids": pad_token_id, "labels": IGNORE}.get(column, 0)


@dataclass
class PadCollator:
    """Pads every per-token column to the batch's longest row, or to `length`."""

    pad_token_id: int
    length: int | None = None
    side: str = "right"

    def __call__(self, rows: list[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        width = self.length or max(len(row["input_ids"]) for row in rows)
        if "attention_mask" not in rows[0]:
            rows = [{**row, "attention_mask": np.ones(len(row["input_ids"]), dtype=int)} for row in rows]
        batch = {}
        for column in rows[0]:
            values = [row[column] for row in rows]
            if np.isscalar(values[0]):
                batch[column] = torch.tensor(values)
                continue
            padded = np.full((len(rows), width), _filler(column, self.pad_token_id), dtype=np.int64)
            for line, value in zip(padded, values, strict=True):
                start = 0 if self.side == "right" else width - len(value)
                line[start : start + len(value)] = value
            batch[column] = torch.from_numpy(padded)
        return batch


def widen(batch: dict[str, Any], width: int, pad_token_id: int) -> dict[str, Any]:
    """Pad a collated batch further, on the right."""
    shape = batch["input_ids"].shape
    return {
        column: torch.nn.functional.pad(value, (0, width - shape[1]), value=_filler(column, pad_token_id))
        if torch.is_tensor(value) and value.shape == shape and not value.is_floating_point()
        else value
        for column, value in batch.items()
    }
