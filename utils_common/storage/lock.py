"""One writer for an output folder. The system frees the lock when its process ends, however it ends."""

import os
import shutil
import socket
import sys
import time
from pathlib import Path

from filelock import FileLock, Timeout

from ..distributed import ranks
from ..errors import UserError
from . import files

LOCK, HOLDER = ".everyrank.lock", ".everyrank.holder"

_held: dict[tuple[Path, str], FileLock] = {}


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


def release(folder: Path) -> None:
    if (lock := _held.pop(_key(folder), None)) is not None:
        (folder / HOLDER).unlink(missing_ok=True)
        lock.release()


def refuse_if_taken(folder: Path) -> None:
    """A look before the data is read and the model loaded. It changes nothing."""
    if (folder / HOLDER).exists() and _key(folder) not in _held:
        with files.writing(folder / LOCK):
            if (lock := _acquire(folder)) is not None:
                lock.release()


def _acquire(folder: Path) -> FileLock | None:
    """None if another node of this job has it."""
    lock = FileLock(folder / LOCK, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        try:
            holder = files.read_json(folder / HOLDER, ("job", "who"))
        except (OSError, UserError):
            holder = {"job": None, "who": "it has only just started"}
        if holder["job"] == ranks.job_id():
            return None
        raise UserError(
            f"Another job is writing to {folder} ({holder['who']}). "
            "Wait for it, or choose another --output_dir."
        ) from None
    return lock
