"""Loaders that follow the batch plan. The main process plans and reads streams; workers collate."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch

from .. import devices
from ..arguments import TrainingArguments
from ..collate import Inputs
from ..data import rows
from ..data.rows import Rows
from ..distributed import ranks, signals
from ..errors import UserError
from . import batches
from .batches import Lengths
from .maker import Batch, Maker, Order
from .streams import Mark, ResumableStream, reseed

STREAM_SORT_BATCHES = 64  # how many batches of an evaluation stream are sorted at a time
PREFIX_SORT_ROWS = 4096  # and how many stored rows, where their tokens are needed for that


class Position(NamedTuple):
    """Where a step's rows begin in a ResumableStream."""

    step: int
    repeat: int  # how often the stream has started again
    row: int
    mark: Sequence[int]


class RunLength(NamedTuple):
    steps: int
    steps_an_epoch: int
    epochs: int  # the last may be cut short
    rows: int  # in all the steps


def _as_is(batches: list[Batch]) -> list[Batch]:
    return batches


class Loader:
    costs: batches.PassCosts | None

    def __init__(
        self, dataset: Rows, maker: Maker, args: TrainingArguments, can_share: Callable | None
    ) -> None:
        """`can_share` says whether rows may be in one batch, for a model that does not take just any."""
        self.dataset, self.args, self.can_share = dataset, args, can_share
        self.size = rows.size(dataset)
        self.lengths = None if rows.is_stream(dataset) else rows.lengths(dataset)
        self.maker = replace(maker, dataset=None if self.lengths is None else dataset, trims=bool(can_share))
        self.seed = args.seed_for_data

    def _load(self, plan: Iterator[list[Order]]) -> Iterator[list[Batch]]:
        loader = torch.utils.data.DataLoader(
            self.maker,
            sampler=plan,
            batch_size=None,
            collate_fn=_as_is,
            generator=torch.Generator(),  # or making an iterator draws from the global RNG
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
            pin_memory=self.args.dataloader_pin_memory and devices.is_gpu(self.args.device),
            worker_init_fn=partial(signals.obey_only, os.getpid()),
        )
        with signals.held_back():  # until the workers have got that far
            made = iter(loader)
        yield from made

    def _ids(self, places: Sequence, lengths: Lengths) -> batches.Ids | None:
        """The tokens by which rows are grouped, if they are at hand. `places` has row numbers, or rows."""
        if not (self.costs and self.costs.groups_by_prefix and all(lengths)):
            return None
        data, numbers = (places, range(len(places))) if self.lengths is None else (self.dataset, places)
        return rows.token_ids(data, numbers) if rows.has_plain_tokens(data[int(numbers[0])]) else None

    def _kept_apart(self, passes: Iterable[list[int]], places: Sequence, hand: int) -> Iterator[list[int]]:
        """Break up each pass whose rows cannot share a batch. `places` has row numbers, or rows."""
        for positions in passes:
            if self.can_share is not None and len(positions) > hand:
                taken = [places[position] for position in positions]
                if self.lengths is not None:
                    taken = rows.fetch(self.dataset, map(int, taken))
                if not self.can_share(taken):
                    yield from batches.chunks(positions, hand)
                    continue
            yield positions

    def _read_stream(self, chunk_size: int, epoch: int = 0, start: Position | None = None) -> Iterator[list]:
        reseed(self.seed, epoch)
        stream = iter(self.dataset) if start is None else self.dataset.from_row(start.row, Mark(*start.mark))
        for number in count():
            reseed(self.seed, epoch, number)  # a stream that uses a global RNG reads alike on all ranks
            if not (chunk := list(islice(stream, chunk_size))):
                return
            yield chunk


class TrainLoader(Loader):
    """Yields, for each optimiser step, this rank's batches."""

    costs: batches.PassCosts | None = None  # set where a step may be split by length
    positions: dict[int, Position]  # of the steps that have been read and not yet taken

    @property
    def steps_per_epoch(self) -> int | None:
        if self.size is None:
            return None
        steps = self.size / self.args.global_batch_size
        return math.floor(steps) if self.args.dataloader_drop_last else math.ceil(steps)

    def run_length(self) -> RunLength:
        args, size, per_epoch = self.args, self.size, self.steps_per_epoch
        batch = args.global_batch_size
        if size is None or per_epoch is None:  # an endless stream is one long epoch
            size, per_epoch = args.max_steps * batch, args.max_steps
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        if not per_epoch or steps <= 0:
            raise UserError(f"There is no training step to take: {size} rows, in batches of {batch}.")
        rows_trained = steps // per_epoch * min(size, per_epoch * batch) + steps % per_epoch * batch
        return RunLength(steps, per_epoch, math.ceil(steps / per_epoch), rows_trained)

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError("this stream has no length")
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Inputs]:
        return (batch.inputs for step in self.steps(0) for batch in step if not batch.is_filler)

    def steps(self, epoch: int, skip: int = 0, start: Position | None = None) -> Iterator[list[Batch]]:
        """`start` is the position of a step that is skipped, or of the first that is not."""
        self.positions, first = {}, start.step if start else 0
        plan = islice(enumerate(self._step_rows(epoch, start), first), skip - first, self.steps_per_epoch)
        return self._load(self._orders(step, (self.seed, epoch, number)) for number, step in plan)

    def _step_rows(self, epoch: int, start: Position | None) -> Iterator[list]:
        """Each step's row numbers or, for a stream, its rows."""
        if self.lengths is not None:
            order = np.arange(len(self.lengths))
            if self.args.train_sampling_strategy == "random":
                np.random.default_rng([self.seed, epoch]).shuffle(order)
            yield from batches.chunks(order, self.args.global_batch_size)
            return
        numbers = count(start.step if start else 0)
        # With no length to go by, a stream starts again until --max_steps ends the run.
        for repeat in count(start.repeat if start else 0) if self.size is None else [epoch]:
            for row, step in self._stream_epoch(repeat, start):
                if isinstance(self.dataset, ResumableStream):
                    number = next(numbers)
                    self.positions[number] = Position(number, repeat, row, self.dataset.mark_before(row))
                yield step
            start = None

    def _stream_epoch(self, epoch: int, start: Position | None) -> Iterator[tuple[int, list]]:
        """Each step's rows, with the number of its first."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        batch, seen = self.args.global_batch_size, start.row if start else 0
        for step, following in pairwise(chain(self._read_stream(batch, epoch, start), [[]])):
            seen += len(step)
            ends = len(following) < batch  # then this is all that is left
            total = seen + len(following)
            if self.size is not None and (total != self.size if ends else total > self.size):
                raise UserError(f"The training stream does not hold {self.size} rows, as its length says.")
            if len(step) == batch or not self.args.dataloader_drop_last:
                yield seen - len(step), step
        if seen < (batch if self.args.dataloader_drop_last else 1):
            raise UserError("The training stream gave no batch. It must start again each time it is read.")

    def _orders(self, step: list, seed: tuple[int, ...]) -> list[Order]:
        rank, world_size = ranks.rank(), ranks.world_size()
        lengths = [rows.length(row) for row in step] if self.lengths is None else self.lengths[step]
        digest = rows.digest(step) if self.lengths is None and world_size > 1 else ""
        orders, size = [], self.args.per_device_train_batch_size
        passes = batches.split_step(lengths, world_size, size, self.costs, self._ids(step, lengths))
        if self.can_share is not None:
            if self.costs is None:
                raise UserError(
                    "This model does not take just any rows in one batch, as padding would change its "
                    "output or make it fail. If no row's loss depends on another row, set "
                    "loss_is_plain_mean = True on your Trainer. To keep whole batches anyway, set it to "
                    "False."
                )
            reseed(*seed)  # a data set may draw its rows, and all ranks must make the same plan
            passes = list(self._kept_apart(passes, step, hand=world_size))
        for positions in passes:
            mine = positions[rank::world_size] or positions[-1:]
            is_filler, taken = rank >= len(positions), [step[position] for position in mine]
            if self.lengths is None:
                orders.append(Order(mine, taken, is_filler, (*seed, mine[0]), digest))
            else:
                orders.append(Order([int(number) for number in taken], None, is_filler, (*seed, mine[0])))
        return orders


class EvalLoader(Loader):
    """Yields this rank's share of batches that do not depend on the number of ranks."""

    costs: batches.PassCosts = batches.WHOLE_BATCHES
    in_lockstep = False  # set under FSDP, where a rank that reads on alone would hang
    all_columns: Rows = None  # the data set as the user gave it
    rows_read = 0
    digest = ""

    def __len__(self) -> int:
        return math.ceil(self._all_batches / ranks.world_size())

    @cached_property
    def _all_batches(self) -> int:
        """Counting them takes a whole plan, and a callback may ask after each batch."""
        if self.lengths is None:
            raise TypeError("a stream's batches are not known in advance")
        return sum(1 for _ in self._stored_plan(self.lengths))

    def __iter__(self) -> Iterator[Inputs]:
        return (batch.inputs for batch in self.batches() if not batch.is_filler)

    def batches(self) -> Iterator[Batch]:
        dealt = batches.deal(self._orders(), ranks.rank(), ranks.world_size())
        plan = ([order._replace(is_filler=is_filler)] for order, is_filler in dealt)
        return (batch for (batch,) in self._load(plan))

    def _plan(self, lengths: Lengths, places: Sequence) -> Iterator[list[int]]:
        size, grow = self.args.per_device_eval_batch_size, self.args.eval_batches_grow
        plan = batches.evaluation_batches(lengths, size, self.costs, grow, self._ids(places, lengths))
        return self._kept_apart(plan, places, hand=1)

    def _stored_plan(self, lengths: np.ndarray) -> Iterator[list[int]]:
        at_a_time = PREFIX_SORT_ROWS if self.costs.groups_by_prefix else len(lengths) or 1
        for first in range(0, len(lengths), at_a_time):
            some = lengths[first : first + at_a_time]
            for places in self._plan(some, range(first, first + len(some))):
                yield [first + place for place in places]

    def _orders(self) -> Iterator[Order]:
        if self.lengths is not None:
            self._note_read(len(self.lengths), rows.digest(self.lengths))
            for numbers in self._stored_plan(self.lengths):
                yield Order(numbers, None, False, (self.seed, numbers[0]))
            return
        self.rows_read, self.digest = 0, ""
        for chunk in self._read_stream(self.args.per_device_eval_batch_size * STREAM_SORT_BATCHES):
            first = self.rows_read
            self._note_read(first + len(chunk), rows.digest([self.digest, chunk]))
            for places in self._plan([rows.length(row) for row in chunk], chunk):
                numbers = [first + place for place in places]
                yield Order(numbers, [chunk[place] for place in places], False, (self.seed, numbers[0]))
        self._note_read(self.rows_read, self.digest)

    def _note_read(self, rows_read: int, digest: str) -> None:
        self.rows_read, self.digest = rows_read, digest
        if self.in_lockstep:
            ranks.require_same(ranks.gather(digest), "evaluation data")
