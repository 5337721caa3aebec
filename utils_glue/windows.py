"""--doc_stride: a document is one row of several windows, and its logits are the mean of theirs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from utils_common import Batch, Inputs, UserError
from utils_common.collate import WINDOWS
from utils_common.task.windows import Windowing


def in_windows(
    batch: Batch, tokenize: Callable, windowing: Windowing, most: int, max_length: int, **settings: Any
) -> dict[str, list]:
    """Run `tokenize` with room for whole documents. Each row then holds its windows, one after another."""
    encoded = tokenize(batch, max_length=2 * most * max_length, **settings)  # a pair's texts share the room
    encodings = getattr(encoded, "encodings", None) or ()
    sizes = [len(ids) for ids in encoded["input_ids"]]
    if sizes != [sum(one.attention_mask) for one in encodings]:
        raise UserError(
            "With --doc_stride, tokenize must return the tokenizer's own result, with no padding and with "
            "each row's tokens in their places. Make your change to the texts."
        )
    columns = {name: one.tolist() if hasattr(one, "tolist") else list(one) for name, one in encoded.items()}
    per_token = [name for name in columns if name != "labels" and _lengths(columns[name]) == sizes]
    columns |= {WINDOWS: [], "truncated": []}
    for row, encoding in enumerate(encodings):
        sides, windows = encoding.sequence_ids, [list(range(sizes[row]))]
        if sizes[row] > max_length:  # of a pair, the longer text is windowed, and the other is in each
            windows = windowing.positions(sides, long_side=int(sides.count(1) >= sides.count(0)))[:most]
        kept = [position for window in windows for position in window]
        for name in per_token:
            columns[name][row] = [columns[name][row][position] for position in kept]
        columns[WINDOWS].append(list(map(len, windows)))
        columns["truncated"].append(len(set(kept)) < sizes[row] or bool(encoding.overflowing))
    return columns


def _lengths(column: list) -> list[int | None]:
    return [len(cell) if isinstance(cell, list) else None for cell in column]


def mean_by_row(logits: Tensor, windows: Tensor) -> Tensor:
    """`windows` says how many of the logits' lines belong to each row."""
    owners = torch.arange(len(windows), device=windows.device).repeat_interleave(
        windows, output_size=len(logits)
    )
    sums = logits.new_zeros((len(windows), logits.shape[1]), dtype=torch.float32)
    return sums.index_add(0, owners, logits.float()) / windows[:, None]


@dataclass
class Pooled:
    """The model, as a loss sees it on a batch of windows: it gives logits for each row."""

    wrapped: Any
    windows: Tensor
    row_losses: Callable[[Tensor, Inputs], Tensor]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __call__(self, labels: Tensor | None = None, **inputs: Any) -> Any:
        outputs = self.wrapped(**{name: value for name, value in inputs.items() if name != WINDOWS})
        parts = {**outputs, "logits": mean_by_row(outputs.logits, self.windows)}
        if labels is not None:
            parts["loss"] = self.row_losses(parts["logits"], {"labels": labels}).mean()
        return type(outputs)(**parts)
