"""The sides of a job take turns, batch by batch, so that a machine's changing speed meets them all alike."""

import math
import time
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.managers import SyncManager
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

NOT_STARTED, FINISHED = -1.0, math.inf
# A lock would stay taken if a side ran out of memory. A GPU's batch takes only milliseconds.
POLL_SECONDS = 0.002 if torch.cuda.device_count() else 0.2


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Seat:
    """One side's place. Only the side that has done the least of its work runs."""

    number: int
    progress: MutableSequence[float]  # each side's, from 0 to 1

    def wait_at(self, done: float) -> None:
        self.progress[self.number] = done
        while (progress := self.progress[:]).index(min(progress)) != self.number:
            time.sleep(POLL_SECONDS)

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.wait_at(NOT_STARTED)
        try:
            yield
        finally:
            self.progress[self.number] = FINISHED


def seats(manager: SyncManager, count: int) -> list[Seat]:
    progress = manager.list([NOT_STARTED] * count)
    return [Seat(number, progress) for number in range(count)]


class Clock(TrainerCallback):
    """Counts the seconds of one side's turns. In training, it leaves out what a long run pays once."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.seconds = seat, 0.0
        self.batches = self.all_batches = 0

    def start(self, done: float = 0.0) -> None:
        self.seat.wait_at(done)
        self.since = now()

    def stop(self) -> None:
        self.seconds += now() - self.since

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.start()

    def on_step_end(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        self.stop()
        self.start(state.global_step / state.max_steps)

    def on_prediction_step(self, *_: object, **parts: Any) -> None:
        self.stop()
        self.batches += 1
        self.all_batches = self.all_batches or len(parts["eval_dataloader"])
        self.start(self.batches / self.all_batches)
