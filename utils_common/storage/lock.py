"""One writer for an output folder: one job, and on each disk one of its ranks."""

import errno
import functools
import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ..arguments import TrainingArguments
from ..console import log
from ..distributed import ranks
from ..distributed.watchdog import end_process
from ..errors import UserError
from . import files

LOCK, HOLDER = ".everyrank.lock", ".everyrank.holder"
LEASE_SECONDS = 60  # a network disk may show a change this late
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_held: dict[tuple[Path, str], BaseFileLock] = {}


def lock_at(path: Path) -> BaseFileLock:
    """A lock, not yet taken, that does not outlive its process, however that ends.

    The system frees a `flock`. On a disk that has none, the holder renews a lease, which runs out otherwise.
    """
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        with suppress(Timeout), lock.acquire(timeout=0):
            pass
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return SoftFileLease(
            f"{path}.lease",
            lease_duration=LEASE_SECONDS,
            on_compromise=lambda _: end_process(
                f"Another job may have taken {path.parent}, so this ends.", 1
            ),
            thread_local=False,
        )
    return lock


def _key(folder: Path) -> tuple[Path, str]:
    return folder.resolve(), ranks.job_id()


def hold(folder: Path) -> None:
    """Take the folder for this job, or refuse. On a shared disk, the first of its nodes holds it for all."""
    if _key(folder) in _held and (folder / HOLDER).exists():
        return
    with files.writing(folder / LOCK):
        if (lock := _acquire(folder)) is None:
            return
        _held[_key(folder)] = lock
        who = f"{Path(sys.argv[0]).name}, process {os.getpid()} on {socket.gethostname()}"
        holder = {"job": ranks.job_id(), "who": f"{who}, since {time.strftime('%Y-%m-%d %H:%M:%S')}"}
        (folder / HOLDER).write_text(files.to_json(holder), encoding="utf-8")
        for abandoned in folder.glob(f"{files.PARTIAL}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        files.require_renaming(folder)


def release(folder: Path) -> None:
    if (lock := _held.pop(_key(folder), None)) is not None:
        (folder / HOLDER).unlink(missing_ok=True)
        lock.release()


def refuse_if_taken(folder: Path) -> None:
    """Refuse another job's folder early, before the data is read and the model loaded."""
    if (folder / HOLDER).exists() and _key(folder) not in _held:
        with files.writing(folder / LOCK):
            if (lock := _acquire(folder)) is not None:
                lock.release()


def _acquire(folder: Path) -> BaseFileLock | None:
    """Take the folder's lock. Returns None if another node of this job has it."""
    lock, started = lock_at(folder / LOCK), time.monotonic()
    # A lease must be seen to run out. Otherwise the wait is for a node that is taking the lock just now.
    patience = 1 + LEASE_SECONDS * 1.25 * isinstance(lock, SoftFileLease)
    has_told = False
    while True:
        with suppress(Timeout):
            lock.acquire(timeout=0.1)
            return lock
        try:
            holder = files.read_json(folder / HOLDER, ("job", "who"))
        except (OSError, UserError):
            holder = {"job": None, "who": "it has only just started"}
        if holder["job"] == ranks.job_id():
            return None
        if time.monotonic() - started > patience:
            raise UserError(
                f"Another job is writing to {folder} ({holder['who']}). "
                "Wait for it, or choose another --output_dir."
            )
        if isinstance(lock, SoftFileLease) and not has_told:
            log.info(f"Waiting up to {patience:.0f} s, to see whether the last job in {folder} is alive.")
            has_told = True


def is_writer(args: TrainingArguments, folder: Path) -> bool:
    """Whether this rank is the one that saves into `folder` on its disk.

    Under --save_on_each_node, all ranks must ask together the first time, and outside any turn.
    """
    return _is_first_on_disk(*_key(folder)) if args.save_on_each_node else args.should_save


@functools.cache
def _is_first_on_disk(folder: Path, job: str) -> bool:
    """Of the nodes that share a disk, only one can make a folder of a given name there."""
    claim, is_first = folder / f"{files.PARTIAL}writer-{job}", False
    with ranks.disk_by_disk(), files.writing(folder), suppress(FileExistsError):
        if ranks.local_rank() == 0:
            claim.mkdir(parents=True)
            is_first = True
    if is_first:
        shutil.rmtree(claim, ignore_errors=True)
    return is_first
