"""Whether training starts, resumes or is refused, given what the output folder already holds."""

import platform
import shutil
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from transformers import TrainerState

from ..arguments import TrainingArguments
from ..distributed import ranks
from ..errors import UserError
from . import checkpoints, files
from .identity import RUN_LENGTH, Identity, differences

FORMAT = 1
RECORD = "run_record.json"
LIBRARIES = {"everyrank", "torch", "transformers", "tokenizers", "accelerate", "datasets", "evaluate", "peft"}


class Start(NamedTuple):
    checkpoint: Path | None = None
    clear: bool = False  # whether an earlier run's files must go
    asked_for: str | None = None


class _View(NamedTuple):
    """What one rank sees in its output folder."""

    record: dict | None
    resumable: list[int]
    has_checkpoints: bool
    has_model: bool


def _look(folder: Path) -> _View:
    found = checkpoints.find(folder)
    return _View(
        record=files.read_json(folder / RECORD) if (folder / RECORD).exists() else None,
        resumable=[step for step, path in found.items() if checkpoints.is_resumable(path)],
        has_checkpoints=bool(found),
        has_model=any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")),
    )


def decide(args: TrainingArguments, identity: Identity, resume: str | bool | None) -> Start:
    """Look at the folder on every node, and change nothing. All ranks reach the same answer."""
    folder = args.output_path
    views = ranks.gather(_look(folder))
    records = [view.record for view in views if view.record]
    finished = any(record["finished"] for record in records)
    changes = next(filter(None, (differences(record["identity"], identity) for record in records)), "")
    last = max((step for view in views for step in view.resumable), default=None)
    latest = None if last is None else checkpoints.path_of(folder, last)
    restart = bool(records) and not finished and not changes

    if str(resume).lower() == "true":
        if latest is None:
            raise UserError(f"{folder} holds no complete checkpoint to resume from.")
        return Start(latest)
    asked = Path(str(resume)) if resume and str(resume).lower() != "false" else None
    asked_for = ranks.gather(str(asked) if asked else None)[0]
    # A restart repeats --resume_from_checkpoint, and must not lose what came after that checkpoint.
    if restart and latest and asked_for in (None, records[0]["resumed_from"]):
        return Start(latest, asked_for=records[0]["resumed_from"])
    if asked and any(ranks.gather(asked.resolve().parent == folder.resolve())):
        return Start(asked, asked_for=asked_for)

    has_checkpoints = any(view.has_checkpoints for view in views)
    if finished:
        obstacle = "a finished run"
    elif restart:
        obstacle = (
            "checkpoints that cannot be resumed (--save_only_model, or damaged)" if has_checkpoints else ""
        )
    elif has_checkpoints or any(view.has_model for view in views):
        obstacle = f"a run with other settings ({changes})" if records else "a model from another program"
    else:
        obstacle = ""  # at most a run that failed before it saved anything
    if obstacle and not args.overwrite_output_dir:
        raise UserError(
            f"{folder} holds {obstacle}. Choose another --output_dir, or add --overwrite_output_dir "
            "to replace it."
        )
    return Start(asked, clear=bool(obstacle), asked_for=asked_for)


def check_resumable(folder: Path, name: Path, identity: Identity) -> dict:
    """The index of the checkpoint in `folder`, which is empty if another program wrote it."""
    if not (folder / checkpoints.OPTIMIZER).exists():
        raise UserError(f"{name} has no optimiser state. To start from it, give it as --model_name_or_path.")
    index = checkpoints.read_index(folder) or {}
    if changes := differences(index.get("identity", {}), identity, ignore=RUN_LENGTH):
        raise UserError(
            f"{name} is from a run with other settings ({changes}). Only the run's length may change. "
            "To start anew from its weights, give it as --model_name_or_path."
        )
    return index


def find_best(args: TrainingArguments, state: TrainerState, resumed_from: Path) -> str | None:
    """Where the best checkpoint so far is now. Its folder may have moved, or be on another node."""
    if state.best_global_step is None:
        return None
    places = [
        checkpoints.path_of(folder, state.best_global_step)
        for folder in (resumed_from.parent, args.output_path)
    ]
    places += [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
    found = next((place for place in places if place.is_dir()), None)
    if any(ranks.gather(found is not None)):
        return str(found or places[0])
    if args.load_best_model_at_end:
        raise UserError(f"The best checkpoint so far, {places[0]}, is gone. Put it back, or start anew.")
    return None


def begin(args: TrainingArguments, identity: Identity, start: Start, step: int) -> None:
    """Make the folder this run's, at `step`."""
    folder = args.output_path
    with ranks.disk_by_disk(), files.writing(folder / RECORD):
        if ranks.local_rank() == 0 and folder.exists():
            _tidy(folder, step, start.clear)
    with ranks.disk_by_disk():
        if args.should_save:
            write_record(args, "run", finished=False, resumed_from=start.asked_for, identity=identity)


def _tidy(folder: Path, step: int, clear: bool) -> None:
    for partial in folder.glob(f"{files.PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)
    for number, path in checkpoints.find(folder).items():
        if clear and (path / checkpoints.INDEX).exists():
            files.remove_folder(path)
        elif clear or number > step:
            checkpoints.set_aside(path)
    if clear:
        for path in [*files.claimed(folder), folder / files.MANIFEST]:
            path.unlink(missing_ok=True)


def write_record(args: TrainingArguments, kind: str, **facts: object) -> None:
    """Write `<kind>_record.json` and, for a script, the settings file that repeats the run."""
    folder = args.output_path
    versions = {
        item.name: item.version for name in sorted(LIBRARIES) for item in metadata.distributions(name=name)
    }
    record = {
        "format": FORMAT,
        **facts,
        "processes": ranks.world_size(),
        "data": args.provenance.data,
        "versions": {"python": platform.python_version(), **versions},
    }
    files.write_text(folder, f"{kind}_record.json", files.to_json(record))
    if args.provenance.settings:
        files.write_text(folder, f"{kind}_settings.json", files.to_json(args.provenance.settings))


def mark_finished(args: TrainingArguments, best_step: int | None) -> None:
    folder = args.output_path
    with ranks.disk_by_disk():
        if args.should_save:
            files.write_text(
                folder, RECORD, files.to_json(files.read_json(folder / RECORD) | {"finished": True})
            )
            checkpoints.rotate(folder, args.save_total_limit, best_step, finished=True)
