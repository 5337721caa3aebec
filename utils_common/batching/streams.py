"""A stream that can go on from a saved place, without preprocessing what came before it."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from .batches import chunks

SHUFFLE_ROWS = 1000

# The preprocessing of a little of the data, which is skipped by not calling it.
Work = Callable[[], list[dict]]


def reseed(*numbers: int) -> None:
    """Seed Python, NumPy and torch from a place in the run, so that no RNG state needs saving."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    # Seeding a device that is not there takes torch milliseconds, and this comes before each batch.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)


def _all_but_first(results: Iterable[dict], skip: int) -> Iterator[dict]:
    return islice(results, skip, None)


class Mark(NamedTuple):
    """Where a group of SHUFFLE_ROWS rows begins."""

    group: int = 0
    work: int = 0  # the number of the work in whose results it does
    before: int = 0  # the size of all results before that work's


@dataclass
class ResumableStream(torch.utils.data.IterableDataset):
    """The works' results are its rows, unless `assemble` makes rows of `row_size` from them."""

    works: Callable[[], Iterator[Work]]
    seed: int | None  # None keeps the rows in order
    assemble: Callable[[Iterable[dict], int], Iterator[dict]] = _all_but_first
    size_of: Callable[[dict], int] = lambda result: 1
    row_size: int = 1
    epoch: int = 0
    marks: dict[int, Mark] = field(default_factory=dict)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def mark_before(self, row: int) -> Mark:
        return self.marks[row // SHUFFLE_ROWS]

    def __iter__(self) -> Iterator[dict]:
        return self.from_row(0, Mark())

    def from_row(self, row: int, mark: Mark) -> Iterator[dict]:
        rows = self.assemble(self._results(mark), mark.group * SHUFFLE_ROWS * self.row_size - mark.before)
        if self.seed is not None:
            order = np.random.default_rng([self.seed, self.epoch])
            for _ in range(mark.group):
                order.permutation(SHUFFLE_ROWS)
            rows = (group[n] for group in chunks(rows, SHUFFLE_ROWS) for n in order.permutation(len(group)))
        return islice(rows, row - mark.group * SHUFFLE_ROWS, None)

    def _results(self, mark: Mark) -> Iterator[dict]:
        group, before = mark.group, mark.before
        for number, work in islice(enumerate(self.works()), mark.work, None):
            reseed(self.seed or 0, self.epoch, number)  # for preprocessing that draws random numbers
            results = work()
            after = before + sum(map(self.size_of, results))
            while group * SHUFFLE_ROWS * self.row_size < after:
                self.marks[group] = Mark(group, number, before)
                group += 1
            yield from results
            before = after
