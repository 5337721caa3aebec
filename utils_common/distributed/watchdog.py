"""Threads that end a process whose main thread cannot: it is blocked in a collective, or stalled."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from torch.distributed import Store

POLL_SECONDS = 0.5
ROLL_CALL_SECONDS = 3
GRACE_SECONDS = 5  # for a rank to end by itself, with its own traceback, after another has failed
SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


def main_thread_stack() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame, limit=10))


def _end_process(reason: str, code: int) -> NoReturn:
    print(f"{reason} It stood at:\n{main_thread_stack()}", file=sys.stderr, flush=True)
    os._exit(code)


class Watchdog:
    """Listens on the job's key-value store for an alarm from any rank, on any node."""

    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.stopped = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def sound_alarm(self, cause: str) -> None:
        with suppress(RuntimeError):  # the store may have gone down with its node
            self.store.set(f"stood/{self.rank}", "")
            self.store.compare_set("alarm", "", f"rank {self.rank} failed with {cause}")

    def roll_call(self) -> str:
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
        cause = None
        while cause is None and not self.stopped.wait(POLL_SECONDS):
            try:
                if self.store.check(["alarm"]):
                    cause = self.store.get("alarm").decode()
                    if not self.store.check([f"stood/{self.rank}"]):
                        self.store.set(f"stood/{self.rank}", main_thread_stack())
            except RuntimeError:
                cause = "the first node has gone"
        if not self.stopped.wait(GRACE_SECONDS):
            _end_process(f"rank {self.rank} is ending because {cause}.", 1)


@contextmanager
def postponed_sigterm(rank: int, seconds: float) -> Iterator[threading.Event]:
    """Turn SIGTERM into an event for the block to act on, and end the process if that takes too long."""
    received, finished = threading.Event(), threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received  # only the main thread may handle signals
        return

    def enforce_deadline() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGTERM and not finished.wait(seconds):
                    reason = f"rank {rank} could not save within {seconds:g} s of SIGTERM."
                    _end_process(reason, SIGTERM_EXIT_CODE)

    # A Python handler waits for the main thread to leave a collective. The wake-up socket does not.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    old_socket = signal.set_wakeup_fd(writer.fileno())
    old_handler = signal.signal(signal.SIGTERM, lambda *_: received.set())
    threading.Thread(target=enforce_deadline, daemon=True).start()
    try:
        yield received
    finally:
        finished.set()
        signal.signal(signal.SIGTERM, old_handler)
        signal.set_wakeup_fd(old_socket)
        writer.shutdown(socket.SHUT_WR)
        writer.close()
    if received.is_set():
        raise SystemExit(SIGTERM_EXIT_CODE)
