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
POLL_SECONDS = 0.2  # a lock would stay taken if a side ran out of memory


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Seat:
    """One side's place. Only the side that has done the least of its work runs."""

    number: int
    shares: MutableSequence[float]  # that each side has done

    def wait_at(self, share: float) -> None:
        self.shares[self.number] = share
        while (shares := self.shares[:]).index(min(shares)) != self.number:
            time.sleep(POLL_SECONDS)

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.wait_at(NOT_STARTED)
        try:
            yield
        finally:
            self.shares[self.number] = FINISHED


def seats(manager: SyncManager, count: int) -> list[Seat]:
    shares = manager.list([NOT_STARTED] * count)
    return [Seat(number, shares) for number in range(count)]


class Clock(TrainerCallback):
    """Counts the seconds of one side's turns. In training, it leaves out what a long run pays once."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.seconds, self.batches = seat, 0.0, 0

    def start(self, share: float = 0.0) -> None:
        self.seat.wait_at(share)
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
        self.start(self.batches / len(parts["eval_dataloader"]))
