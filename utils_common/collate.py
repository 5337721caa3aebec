"""From rows to padded tensors on the device."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from . import devices
from .errors import UserError

IGNORE = -100  # the label that losses skip

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
# In a row, the lengths of the sequences that its tokens are cut into. In a batch, how many each row has.
WINDOWS = "windows_of_the_row"

Inputs = dict[str, torch.Tensor]  # one batch


def _filler(column: str, pad_token_id: int) -> int:
    return {"input_ids": pad_token_id, "labels": IGNORE}.get(column, 0)


def _is_nested(cell: Any) -> bool:
    return (isinstance(cell, list | tuple) or np.ndim(cell) > 0) and len(cell) > 0 and np.ndim(cell[0]) > 0


def _is_per_token(column: str, dtype: torch.dtype, declared: Collection[str]) -> bool:
    """Labels that are fractions are one for each class, even if the tokens happen to be as many."""
    return column in declared and not (column == "labels" and dtype.is_floating_point)


@dataclass
class PadCollator:
    """Pads the columns in `per_token` on `side`, to the batch's longest row or to `length`.

    Any other list is padded to the longest of its column. The Trainer adds the columns that it knows of.
    """

    pad_token_id: int
    length: int | None = None
    side: str = "right"
    per_token: Collection[str] = PER_TOKEN

    def __call__(self, rows: Sequence[Mapping]) -> dict:
        if _is_nested(rows[0]["input_ids"]):
            return self._with_choices(rows)
        if WINDOWS in rows[0]:
            return self._with_windows(rows)
        lengths = [len(row["input_ids"]) for row in rows]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        columns.setdefault("attention_mask", [np.ones(length, dtype=int) for length in lengths])
        return {name: self._stack(name, values, lengths) for name, values in columns.items()}

    def _with_choices(self, rows: Sequence[Mapping]) -> dict:
        """Collate rows that hold several sequences each, into tensors of rows by choices by tokens."""
        count, names = len(rows[0]["input_ids"]), [name for name in rows[0] if _is_nested(rows[0][name])]
        if any(len(row["input_ids"]) != count for row in rows):
            raise UserError("Each row needs as many sequences in its input_ids, such as one for each choice.")
        flat = self([{name: row[name][n] for name in names} for row in rows for n in range(count)])
        rest = {
            name: self._stack(name, [row[name] for row in rows], []) for name in rows[0] if name not in names
        }
        return rest | {name: value.unflatten(0, (-1, count)) for name, value in flat.items()}

    def _with_windows(self, rows: Sequence[Mapping]) -> dict:
        """Collate rows into a line for each window. Labels and the like keep a line for each row."""
        names = [name for name in rows[0] if name in self.per_token and name != "labels"]
        cuts = ((row, cut) for row in rows for cut in pairwise(np.cumsum([0, *row[WINDOWS]])))
        lines = self([{name: row[name][slice(*cut)] for name in names} for row, cut in cuts])
        rest = {
            name: self._stack(name, [row[name] for row in rows], []) for name in rows[0] if name not in names
        }
        return rest | lines | {WINDOWS: torch.tensor([len(row[WINDOWS]) for row in rows])}

    def _stack(self, column: str, values: list, lengths: list[int]) -> torch.Tensor | list:
        if any(value is None or isinstance(value, str) for value in values):
            return values
        tensors = [torch.as_tensor(value) for value in values]
        # An empty list has no type of its own, and whole numbers widen to what losses and embeddings take.
        kinds = [tensor.dtype for tensor in tensors if tensor.numel()] or [torch.int64]
        dtype = functools.reduce(torch.promote_types, kinds)
        if dtype != torch.bool:
            dtype = torch.promote_types(dtype, torch.int64)
        if tensors[0].ndim == 0:
            return torch.stack([tensor.to(dtype) for tensor in tensors])

        sizes = [len(tensor) for tensor in tensors]
        per_token = sizes == lengths and _is_per_token(column, dtype, self.per_token)
        width = (self.length if per_token else None) or max(sizes)
        shape = (len(tensors), width, *tensors[0].shape[1:])
        stacked = torch.full(shape, _filler(column, self.pad_token_id), dtype=dtype)
        for line, tensor in zip(stacked, tensors, strict=True):
            start = width - len(tensor) if per_token and self.side == "left" else 0
            line[start : start + len(tensor)] = tensor
        return stacked


def _changed(batch: Inputs, per_token: Collection[str], change: Callable) -> Inputs:
    shape = batch["input_ids"].shape
    fitting = {name: value for name, value in batch.items() if getattr(value, "shape", None) == shape}
    names = [name for name, value in fitting.items() if _is_per_token(name, value.dtype, per_token)]
    return batch | {name: change(name, batch[name]) for name in names}


def widen(batch: Inputs, per_token: Collection[str], width: int, pad_token_id: int) -> Inputs:
    """Pad a collated batch further, on the right."""
    more = 0, width - batch["input_ids"].shape[1]
    return _changed(batch, per_token, lambda name, value: pad(value, more, value=_filler(name, pad_token_id)))


def trim(batch: Inputs, per_token: Collection[str]) -> Inputs:
    """Take away the padding that all rows have, as --pad_to_max_length leaves it."""
    if "attention_mask" not in batch or not len(used := batch["attention_mask"].any(dim=0).nonzero()):
        return batch
    kept = slice(int(used[0]), int(used[-1]) + 1)
    return _changed(batch, per_token, lambda _, value: value[:, kept].contiguous())


def count_tokens(inputs: Inputs, padding: bool = False) -> int:
    if "attention_mask" in inputs and not padding:
        return int(inputs["attention_mask"].sum())
    return inputs["input_ids"].numel() if "input_ids" in inputs else 0


def to_device(inputs: Inputs, device: torch.device) -> Inputs:
    return {name: devices.move(one, device) if torch.is_tensor(one) else one for name, one in inputs.items()}
