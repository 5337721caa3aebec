"""Checkpoint folders: written whole, checked before use, and sent to nodes that cannot see them."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from ..data import rows
from ..distributed import ranks
from ..errors import UserError
from . import files

FORMAT = 1
INDEX = "checkpoint.json"
STATE = "trainer_state.json"
OPTIMIZER, SCHEDULER, SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"
SEND_BYTES = 64 << 20


def path_of(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def find(output_dir: Path) -> dict[int, Path]:
    """Everything named like a checkpoint, complete or not, oldest first."""
    named = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return dict(sorted((int(path.name.split("-")[1]), path) for path in named))


def read_index(path: Path) -> dict | None:
    """The checkpoint's index, if all the files that it lists are there in full."""
    try:
        index = files.read_json(path / INDEX)
        whole = all((path / name).stat().st_size == size for name, size in index["sizes"].items())
    except (OSError, ValueError):
        return None
    return index if whole else None


def is_resumable(path: Path) -> bool:
    return read_index(path) is not None and (path / OPTIMIZER).exists()


@contextmanager
def new_checkpoint(path: Path, index: dict) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` only if the block completes."""
    with files.writing(path), files.staging(path.parent) as stage:
        yield stage
        sizes = {str(file.relative_to(stage)): file.stat().st_size for file in files.files_in(stage)}
        index = {"format": FORMAT, **index, "sizes": sizes}
        (stage / INDEX).write_text(files.to_json(index), encoding="utf-8")
        files.sync(*files.files_in(stage), stage)
        stage.rename(path)
        files.sync(path.parent)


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
    damaged = (path / INDEX).exists() and read_index(path) is None
    views = ranks.gather(rows.file_digest(state) if state.is_file() and not damaged else None)
    source = next((rank for rank, view in enumerate(views) if view), None)
    if source is None:
        raise UserError(f"{path} is not a complete checkpoint on any node.")
    if len(set(views)) == 1:
        yield path
        return
    with ExitStack() as stack:
        receives = views[ranks.rank()] != views[source] and ranks.local_rank() == 0
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) if receives else None
        _send(path, source, copy)
        copy = ranks.gather(copy)[ranks.rank() - ranks.local_rank()]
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
