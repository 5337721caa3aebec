"""A signal to stop becomes a request, which training answers at its next step by saving."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .watchdog import end_process

# From a terminal that closes, or from a scheduler. They are left alone if nohup or the user handles them.
BY_DEFAULT_ONLY = (signal.SIGHUP, signal.SIGUSR1)
STOPPING = (signal.SIGTERM, signal.SIGINT, *BY_DEFAULT_ONLY)


@dataclass
class StopRequest:
    signal: int = 0  # the first that came


class Interrupted(Exception):
    """All ranks leave an evaluation with this, at the same batch. Its argument is the signal."""


def exit_code(number: int) -> int:
    return 128 + number


@contextmanager
def postponed(rank: int, seconds: float) -> Iterator[StopRequest]:
    """Let the block act on a signal, and end the process if that takes longer than `seconds`."""
    request, finished = StopRequest(), threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield request  # only the main thread may handle signals
        return
    numbers = [signal.SIGTERM, *(n for n in BY_DEFAULT_ONLY if signal.getsignal(n) == signal.SIG_DFL)]
    numbers += [] if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else [signal.SIGINT]

    def note(number: int, frame: object) -> None:
        request.signal = request.signal or number

    # A Python handler waits for the main thread to leave a collective. The wake-up socket does not.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    old_socket = signal.set_wakeup_fd(writer.fileno())
    old_handlers = {number: signal.signal(number, note) for number in numbers}
    threading.Thread(target=_enforce, args=(reader, numbers, finished, rank, seconds), daemon=True).start()
    try:
        yield request
    finally:
        finished.set()
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(old_socket)
        writer.shutdown(socket.SHUT_WR)
        writer.close()
    if request.signal:
        raise SystemExit(exit_code(request.signal))


@contextmanager
def held_back() -> Iterator[None]:
    """Keep the stopping signals from this thread, and from the processes that it starts in the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only(rank_pid: int, worker_id: int) -> None:
    """Let a loader's worker be stopped by its rank alone, or by that rank's end.

    Slurm and terminals signal every process, and the death of a worker would abort its rank's last save.
    """

    parent = os.getppid()

    def listen() -> None:
        while os.getppid() == parent and getattr(signal.sigtimedwait(STOPPING, 1), "si_pid", 0) != rank_pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    threading.Thread(target=listen, daemon=True).start()


def _enforce(
    reader: socket.socket, numbers: list[signal.Signals], finished: threading.Event, rank: int, seconds: float
) -> None:
    def keep_deadline(number: int) -> None:
        if not finished.wait(seconds):
            name = signal.Signals(number).name
            end_process(f"rank {rank} could not save within {seconds:g} s of {name}.", exit_code(number))

    first = None
    with reader:
        while received := reader.recv(1):
            if received[0] not in numbers:
                continue
            if first is None:
                first = received[0]
                threading.Thread(target=keep_deadline, args=(first,), daemon=True).start()
            elif first == signal.SIGINT:  # torchrun passes a second Ctrl-C on as SIGTERM
                os._exit(exit_code(first))
