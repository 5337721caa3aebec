"""From a planned batch to its tensors: fetch the rows, collate them, and pad them to a bucket."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..collate import Inputs, trim, widen
from ..data import rows
from ..data.rows import Rows
from .streams import reseed


class Order(NamedTuple):
    """One batch, as planned."""

    numbers: list[int]
    rows: list | None  # a stream's rows travel with the order
    is_filler: bool  # a repeat that only keeps this rank in step
    seed: tuple[int, ...]
    digest: str = ""  # of all ranks' rows in this step of a stream


class Batch(NamedTuple):
    inputs: Inputs
    numbers: list[int]
    is_filler: bool
    digest: str
    is_usual: bool  # it has one of the buckets' shapes, if there are any


@dataclass
class Buckets:
    """The shapes of batch that a compiled model should see."""

    widths: Sequence[int]  # rising; a batch is padded up to the next one
    rows: int
    pad_token_id: int


@dataclass
class Maker(torch.utils.data.Dataset):
    """Makes the batches that are ordered, in a worker if there are any."""

    collator: Callable[[list], Mapping]
    complete_row: Callable
    per_token: Collection[str]
    buckets: Buckets | None
    trims: bool = False
    dataset: Rows = None  # None for a stream

    def __getitem__(self, orders: list[Order]) -> list[Batch]:
        return [self._batch(order) for order in orders]

    def collate(self, batch: list) -> Inputs:
        inputs = dict(self.collator([self.complete_row(row) for row in batch]))
        return trim(inputs, self.per_token) if self.trims else inputs

    def _batch(self, order: Order) -> Batch:
        reseed(*order.seed)  # for random augmentation or masking
        inputs = self.collate(order.rows or rows.fetch(self.dataset, order.numbers))
        is_usual = not self.buckets or len(order.numbers) == self.buckets.rows
        if self.buckets and "attention_mask" in inputs and getattr(inputs.get("input_ids"), "ndim", 0) == 2:
            wider = [width for width in self.buckets.widths if width >= inputs["input_ids"].shape[1]]
            inputs = widen(inputs, self.per_token, wider[0], self.buckets.pad_token_id) if wider else inputs
            is_usual &= bool(wider)
        return Batch(inputs, order.numbers, order.is_filler, order.digest, is_usual)
