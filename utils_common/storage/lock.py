"""One writer for an output folder: one job, and on each disk one of its ranks."""

import errno
import os
import shutil
import socket
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ..arguments import TrainingArguments
from ..console import log
from ..distributed import ranks
from ..distributed.watchdog import end_process
from ..errors import UserError
from . import files

LOCK, HOLDER, SAVING = ".everyrank.lock", ".everyrank.holder", ".everyrank.saving"
LEASE_SECONDS = 60  # a network disk may show a change this late
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_held: dict[tuple[Path, str], BaseFileLock] = {}
_is_writer: dict[tuple[Path, str], bool] = {}


def lock_at(path: Path) -> BaseFileLock:
    """A lock, not yet taken, that does not outlive its process, however that ends.

    The system frees a `flock`. On a disk that has none, the holder renews a lease, which runs out otherwise.
    """
    lock, lease = FileLock(path, thread_local=False, fallback_to_soft=False), Path(f"{path}.lease")
    try:
        with suppress(Timeout), lock.acquire(timeout=0):
            pass
        if not lease.exists():  # or its holder has no flock, and would not see ours
            return lock
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise

    def give_up(_: object) -> None:
        end_process(f"Another job may have taken {path.parent}, so this ends.", 1)

    return SoftFileLease(lease, lease_duration=LEASE_SECONDS, on_compromise=give_up, thread_local=False)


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
        holder["by"] = "lease" if isinstance(lock, SoftFileLease) else "flock"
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
        try:
            holder = files.read_json(folder / HOLDER, ("job", "who"))
        except (OSError, UserError):
            holder = {"job": None, "who": "it has only just started"}
        is_unseen = isinstance(lock, SoftFileLease) and holder.get("by") == "flock"
        if is_unseen and holder["job"] != ranks.job_id():
            raise UserError(
                f"Another job may be writing to {folder} ({holder['who']}). This machine has no flock there, "
                f"and cannot tell. If that job has ended, delete {folder / HOLDER}."
            )
        with suppress(Timeout):
            if not is_unseen:
                lock.acquire(timeout=0.1)
                return lock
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


def choose_writer(args: TrainingArguments) -> None:
    """Settle which node saves into the output folder on each disk. All ranks call this, outside any turn."""
    folder, is_first = args.output_path, False
    if not args.save_on_each_node or _key(folder) in _is_writer:
        return
    claim = folder / f"{files.PARTIAL}writer-{ranks.job_id()}"  # of those that share a disk, one can make it
    with ranks.disk_by_disk(), files.writing(folder), suppress(FileExistsError):
        if ranks.local_rank() == 0:
            claim.mkdir(parents=True)
            is_first = True
    if is_first:
        shutil.rmtree(claim, ignore_errors=True)
    _is_writer[_key(folder)] = is_first


def is_writer(args: TrainingArguments, folder: Path) -> bool:
    return _is_writer.get(_key(folder), args.should_save)


def one_node_at_a_time(args: TrainingArguments, folder: Path) -> AbstractContextManager:
    """Let the nodes take turns in a folder that has no chosen writer, as they may share it."""
    is_open_to_all = args.save_on_each_node and _key(folder) not in _is_writer
    return lock_at(folder / SAVING) if is_open_to_all else nullcontext()
