"""A thread that ends a process whose main thread cannot: it is blocked in a collective, or stalled."""

import json
import os
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NamedTuple, NoReturn

from torch.distributed import Store

from ..errors import RankFailure, UserError
from .heartbeat import Heartbeat

POLL_SECONDS = 0.5
ROLL_CALL_SECONDS = 3
GRACE_SECONDS = 5  # for a rank to end by itself, with its own traceback, after another has failed
DEAD = "rank {} has died, or its machine cannot be reached"
LOST_CONTACT = re.compile(
    r"gloo|nccl|connection (closed|reset|to the first)|timed out waiting", re.IGNORECASE
)


class Alarm(NamedTuple):
    rank: int
    is_mistake: bool  # a UserError, which needs no traceback
    cause: str


def main_thread_stack() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame, limit=10))


def end_process(reason: str, code: int) -> NoReturn:
    print(f"{reason}\nIt stood at:\n{main_thread_stack()}", file=sys.stderr, flush=True)
    os._exit(code)


class Watchdog:
    """Listens on the job's key-value store for an alarm from any rank, on any node."""

    def __init__(self, store: Store, rank: int, world_size: int, heartbeat: Heartbeat) -> None:
        self.store, self.rank, self.world_size, self.heartbeat = store, rank, world_size, heartbeat
        self.stopped = threading.Event()
        self.alarm: Alarm | None = None  # kept here, because the store may go down with its node
        threading.Thread(target=self._listen, daemon=True).start()

    def sound_alarm(self, error: BaseException) -> None:
        """The first alarm stands. Later failures are mostly its effects."""
        is_mistake = isinstance(error, UserError)
        cause = str(error) if is_mistake else f"rank {self.rank} failed with {type(error).__name__}: {error}"
        with suppress(RuntimeError):
            self.store.set(f"stood/{self.rank}", "")
            first = self.store.compare_set("alarm", "", json.dumps([self.rank, is_mistake, cause]))
            self.alarm = Alarm(*json.loads(first))

    def explain(self, error: BaseException) -> Exception | None:
        """Tell the other ranks of `error`. If it only shows that one has failed, return that cause."""
        self.sound_alarm(error)
        is_own = isinstance(error, RuntimeError) and type(error) is not RankFailure
        lost_contact = is_own and LOST_CONTACT.search(str(error))
        is_elsewhere = self.alarm and self.alarm.rank != self.rank
        if lost_contact and is_elsewhere and self.alarm and not LOST_CONTACT.search(self.alarm.cause):
            return UserError(self.alarm.cause) if self.alarm.is_mistake else RankFailure(self.alarm.cause)
        report = self._roll_call()  # which also keeps the store up until the others have heard
        if lost_contact and report:
            error.add_note(report)
        return None

    def _roll_call(self) -> str:
        """Where each rank that has not failed stood at the alarm. A stalled rank shows up here."""
        keys = [f"stood/{rank}" for rank in range(self.world_size)]
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        report = []
        with suppress(RuntimeError):
            while not self.store.check(keys) and time.monotonic() < deadline:
                time.sleep(0.05)
            for rank, key in enumerate(keys):
                if not self.store.check([key]):
                    report.append(f"rank {rank} does not answer: it is dead or frozen.")
                elif stack := self.store.get(key).decode():
                    report.append(f"rank {rank} stood at:\n{stack}")
        return "\n".join(report)

    def _listen(self) -> None:
        while self.alarm is None and not self.stopped.wait(POLL_SECONDS):
            try:
                if (dead := self.heartbeat.dead_rank()) is not None:
                    cause = DEAD.format(dead)
                    if dead == 0:  # the store may have gone with it, and would keep us waiting
                        self.alarm = Alarm(dead, False, cause)
                        break
                    self.store.compare_set("alarm", "", json.dumps([dead, False, cause]))
                if self.store.check(["alarm"]):
                    self.alarm = Alarm(*json.loads(self.store.get("alarm")))
                    if not self.store.check([f"stood/{self.rank}"]):
                        self.store.set(f"stood/{self.rank}", main_thread_stack())
            except RuntimeError:
                time.sleep(POLL_SECONDS)  # a process that dies closes its connections one by one
                has_died = self.heartbeat.dead_rank() == 0
                cause = DEAD.format(0) if has_died else "the connection to the first node is lost"
                self.alarm = self.alarm or Alarm(0, False, cause)
        if not self.stopped.wait(GRACE_SECONDS) and self.alarm is not None:
            end_process(f"rank {self.rank} is ending, because: {self.alarm.cause}", 1)
