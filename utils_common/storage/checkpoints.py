"""Checkpoint folders: written whole, checked before use, and sent to nodes that cannot see them."""

import json
import pickle
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from ..data import rows
from ..distributed import ranks
from ..errors import UserError
from . import files

FORMAT = 2  # in format 1, optimizer.pt is always whole
INDEX = "checkpoint.json"
STATE = "trainer_state.json"
OPTIMIZER, SCHEDULER, SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"
SEND_BYTES = 64 << 20
DAMAGE = (OSError, json.JSONDecodeError, UnicodeError, pickle.UnpicklingError, EOFError, SafetensorError)


def path_of(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def find(output_dir: Path) -> dict[int, Path]:
    """Everything named like a checkpoint, complete or not, oldest first."""
    named = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return dict(sorted((int(path.name.split("-")[1]), path) for path in named))


def read_index(path: Path) -> dict | None:
    """The checkpoint's index, if all the files that it lists are there in full. It reads none of them."""
    try:
        index = files.read_json(path / INDEX, ["sizes"])
        whole = all((path / name).stat().st_size == size for name, size in index["sizes"].items())
    except (OSError, UserError):
        return None
    return index if whole else None


def is_damaged(path: Path) -> bool:
    """Another program's checkpoint has no index, and so cannot be told to be damaged."""
    return (path / INDEX).exists() and (read_index(path) is None or not files.is_intact(path / INDEX))


def ends_its_run(path: Path) -> bool:
    """With no step left to take, a restart needs no optimiser to do what follows the training."""
    return (read_index(path) or {}).get("stopped_early_in") is not None


def last_resumable(output_dir: Path) -> tuple[int | None, list[Path]]:
    """The step of the newest checkpoint that can be resumed, and the damaged ones after it."""
    damaged = []
    for step, path in reversed(find(output_dir).items()):
        if is_damaged(path) or not (path / INDEX).exists():
            damaged.append(path)
        elif (path / OPTIMIZER).exists() or ends_its_run(path):
            return step, damaged
    return None, damaged


@contextmanager
def new_checkpoint(path: Path, index: dict) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` only if the block completes."""
    with files.writing(path), files.staging(path.parent) as stage, files.staging(path.parent) as trash:
        yield stage
        sizes = {str(file.relative_to(stage)): file.stat().st_size for file in files.files_in(stage)}
        files.write_index(stage / INDEX, {"format": FORMAT, **index, "sizes": sizes})
        files.sync(*files.files_in(stage), stage)
        if path.exists():  # the same step, saved before its evaluation or without the optimiser
            path.rename(trash / path.name)
        stage.rename(path)
        files.sync(path.parent)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A checkpoint with no checksums shows its damage only here."""
    try:
        yield
    except DAMAGE as error:
        raise UserError(f"{path} is damaged ({error}). Move it away to go on from an earlier one.") from None


def save_object(value: object, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch buries a failed write under its own complaint
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def rotate(output_dir: Path, limit: int | None, best_step: int | None, finished: bool = False) -> None:
    """Keep the best and the newest checkpoints. Until the run has finished, the last always stays."""
    if not limit or limit < 0:
        return
    complete = {step: path for step, path in find(output_dir).items() if read_index(path)}
    by_worth = sorted(complete, key=lambda step: (step == best_step, step), reverse=True)
    for step in by_worth[limit:]:
        if finished or step != max(complete):
            files.remove_folder(complete[step])


def set_aside(path: Path) -> None:
    """Take a checkpoint out of the run without deleting it."""
    path.rename(path.with_name(f"{path.name}.superseded-{time.time_ns()}"))


@contextmanager
def on_every_node(path: Path) -> Iterator[Path]:
    """Yield a folder from which this rank can read the checkpoint. Any one node may hold it."""
    state = path / STATE
    usable = ranks.local_rank() == 0 and state.is_file() and not is_damaged(path)
    views = ranks.gather(ranks.from_first_on_node(rows.file_digest(state) if usable else None))
    source = next((rank for rank, view in enumerate(views) if view), None)
    if source is None:
        raise UserError(f"{path} is not a complete checkpoint on any node: it is missing or damaged.")
    if len(set(views)) == 1:
        yield path
        return
    with ExitStack() as stack:
        receives = views[ranks.rank()] != views[source] and ranks.local_rank() == 0
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) if receives else None
        _send(path, source, copy)
        copy = ranks.from_first_on_node(copy)
        yield copy or path
        ranks.gather(None)  # the copy must outlive its last reader


def _send(path: Path, source: int, copy: Path | None) -> None:
    def pieces() -> Iterator[tuple[Path, bytes]]:
        for file in files.files_in(path):
            with file.open("rb") as stream:
                while data := stream.read(SEND_BYTES):
                    yield file.relative_to(path), data

    outgoing = pieces() if ranks.rank() == source else iter(())
    while piece := ranks.broadcast(next(outgoing, None), source):
        if copy is not None:
            name, data = piece
            with files.writing(copy / name):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with (copy / name).open("ab") as stream:
                    stream.write(data)
