"""Whether training starts, resumes or is refused, given what the output folder already holds."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from transformers import TrainerState

from ..arguments import TrainingArguments
from ..console import log
from ..distributed import ranks
from ..errors import UserError
from . import checkpoints, files, lock, owned, results, run_record
from .identity import RUN_LENGTH, WAIVABLE, Identity, differences


class Start(NamedTuple):
    checkpoint: Path | None = None
    asked_for: str | None = None  # the path given as --resume_from_checkpoint
    clear: bool = False  # whether an earlier run's checkpoints and curves must go
    is_restart: bool = False  # of the unfinished run in the folder


class _View(NamedTuple):
    """What one node sees in its output folder."""

    record: dict | None = None
    last_step: int | None = None
    damaged: Collection[Path] = ()
    has_checkpoints: bool = False
    has_model: bool = False


def _look(args: TrainingArguments) -> _View:
    folder = args.output_path
    try:
        record = run_record.read(folder, "run")
    except UserError as error:
        if not args.overwrite_output_dir:
            raise UserError(f"{error} Once it is gone, --resume_from_checkpoint true goes on.") from None
        log.warning(f"{folder / 'run_record.json'} is damaged, so --overwrite_output_dir starts anew.")
        record = None
    has_model = any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return _View(record, *checkpoints.last_resumable(folder), bool(checkpoints.find(folder)), has_model)


def decide(args: TrainingArguments, identity: Identity, resume: str | bool | None) -> Start:
    """Look at the folder on every node, and change nothing. All ranks reach the same answer."""
    wish = str(resume).lower() if str(resume).lower() in ("none", "true", "false") else "a path"
    ranks.require_agreement({"--resume_from_checkpoint": wish}, "settings", "Give every node one command.")
    asked = Path(str(resume)) if resume and wish == "a path" else None
    asked_for = ranks.gather(str(asked) if asked else None)[0]

    folder = args.output_path
    with ranks.together():
        view = _look(args) if ranks.local_rank() == 0 else _View()
    views = ranks.gather(view)
    records = [view.record for view in views if view.record]
    unfinished = bool(records) and not any(record["finished"] for record in records)
    is_same_run = unfinished and not any(differences(record["identity"], identity) for record in records)
    last = max((view.last_step for view in views if view.last_step is not None), default=None)
    latest = None if last is None else checkpoints.path_of(folder, last)
    damaged = sorted({path for view in views for path in view.damaged} - {latest})

    if unfinished and wish == "false":  # a finished model is given up only by overwriting
        return Start(clear=True)
    # A restart repeats --resume_from_checkpoint, and must not lose what came after that checkpoint.
    is_restart = is_same_run and asked_for in (None, records[0]["resumed_from"])
    if latest and (is_restart or wish == "true"):
        for path in damaged:
            log.warning(f"{path} is damaged, so the run goes on from {latest}.")
        return Start(latest, records[0]["resumed_from"] if is_restart else None, is_restart=is_restart)
    if wish == "true":
        raise UserError(f"{folder} holds no complete and intact checkpoint to resume from.")
    if asked and any(ranks.gather(asked.resolve().parent == folder.resolve())):
        return Start(asked, asked_for)
    if is_same_run and not any(view.has_checkpoints for view in views):
        return Start(asked, asked_for, is_restart=True)

    obstacle = _obstacle(views, identity)
    if obstacle and not args.overwrite_output_dir:
        raise UserError(f"{folder} holds {obstacle}")
    if is_same_run and damaged:
        log.warning(f"{damaged[-1]} is damaged, so --overwrite_output_dir starts anew.")
    return Start(asked, asked_for, clear=bool(obstacle))


def _obstacle(views: list[_View], identity: Identity) -> str:
    """What the folder holds that a new run would replace, and what the user can do."""
    records = [view.record for view in views if view.record]
    anew = "Choose another --output_dir, or add --overwrite_output_dir to replace it."
    if any(record["finished"] for record in records):
        return f"a finished run. {anew}"
    if not any(view.has_checkpoints or view.has_model for view in views):
        return ""  # at most a run that failed before it saved anything
    if not records:
        return f"a model from another program. {anew}"
    old = max((record["identity"] for record in records), key=lambda old: differences(old, identity))
    if not (changes := differences(old, identity)):
        return f"checkpoints that cannot be resumed (--save_only_model, or damaged). {anew}"
    can_go_on = not differences(old, identity, ignore=RUN_LENGTH | WAIVABLE)
    go_on = "anyway, add --resume_from_checkpoint true" if can_go_on else "with it, undo that"
    return (
        f"an unfinished run with other settings ({changes}). To go on {go_on}. To start anew in its "
        "place, add --resume_from_checkpoint false, or else choose another --output_dir."
    )


def check_resumable(folder: Path, name: Path, identity: Identity) -> dict:
    """The index of the checkpoint in `folder`, which is empty if another program wrote it."""
    index = checkpoints.read_index(folder) or {}
    if index.get("format", 0) > checkpoints.FORMAT:
        raise UserError(f"{name} is from a later release of everyrank. Upgrade to go on from it.")
    same_length = all(index.get("identity", {}).get(key) == identity[key] for key in RUN_LENGTH)
    has_no_step_left = checkpoints.ends_its_run(folder) and same_length
    if not (folder / checkpoints.OPTIMIZER).exists() and not has_no_step_left:
        raise UserError(f"{name} has no optimiser state. To start from it, give it as --model_name_or_path.")
    if changes := differences(index.get("identity", {}), identity, ignore=RUN_LENGTH | WAIVABLE):
        raise UserError(
            f"{name} is from a run with other settings ({changes}). Only the run's length and your code "
            "may change. To start anew from its weights, give it as --model_name_or_path."
        )
    if changes := differences(index.get("identity", {}), identity, ignore=RUN_LENGTH):
        log.warning(f"Going on from {name} as asked, although {changes}.")
    return index


def find_best(args: TrainingArguments, state: TrainerState, resumed_from: Path) -> str | None:
    """Where the best checkpoint so far is now. Its folder may have moved, or be on another node."""
    if state.best_global_step is None:
        return None
    folders = resumed_from.parent, args.output_path
    places = [checkpoints.path_of(folder, state.best_global_step) for folder in folders]
    places += [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
    found = next((place for place in places if place.is_dir() and not checkpoints.is_damaged(place)), None)
    if any(ranks.gather(found is not None)):
        return str(found or places[0])
    if args.load_best_model_at_end:
        raise UserError(f"The best checkpoint, {places[0]}, is gone or damaged. Put it back, or start anew.")
    return None


def refuse_to_replace(args: TrainingArguments, start: Start, sources: Collection[str]) -> None:
    """`sources` are the folders that the model was loaded from. A restart would need them again."""
    home = args.output_path.resolve()
    places = [Path(source).resolve() for source in sources if Path(source).is_dir()]
    doomed = [home] if start.clear else [home / owned.MERGED, *owned.kept_for_now(home)]
    inside = [place for place in places if place == home or any(map(place.is_relative_to, doomed))]
    if found := next(filter(None, ranks.gather(inside)), None):
        raise UserError(f"This run would delete {found[0]}, which it starts from. Use another --output_dir.")


def begin(args: TrainingArguments, identity: Identity, start: Start, step: int, spared: set[str]) -> None:
    """Make the folder this run's, at `step`. `spared` names results that this job has written itself."""
    folder = args.output_path
    with ranks.disk_by_disk():
        if ranks.local_rank() == 0:
            _make_room(folder, start, step, spared)
    with ranks.together():
        if lock.is_writer(args, folder):
            run_record.write(args, "run", finished=False, resumed_from=start.asked_for, identity=identity)


def _make_room(folder: Path, start: Start, step: int, spared: Collection[str]) -> None:
    for number, path in checkpoints.find(folder).items():
        is_unknown = not (path / checkpoints.INDEX).exists() or (start.clear and checkpoints.is_damaged(path))
        if (start.clear and is_unknown) or (not start.clear and number > step):
            with files.writing(path):
                checkpoints.set_aside(path)
    evaluations = run_record.paths(folder, "eval")
    if start.is_restart and not evaluations:
        return  # all that is here is this run's own
    ours = owned.claimed(folder)
    replaced = [] if start.is_restart else [path for path in owned.model_files(folder) if path in ours]
    about = [path for path in ours if path.name in results.ABOUT_THE_MODEL and replaced]
    if start.clear:
        replaced += checkpoints.find(folder).values()
        replaced += [path for path in ours if ".tfevents." in path.name]
    why = "the earlier run is kept there until the new model is saved"
    why = why if replaced else "they describe another model"
    # The record goes last: until then, a restart knows that this work is not done.
    record = run_record.paths(folder, "run") if start.clear else []
    phases = [phase for phase in results.by_phase(folder) if phase not in spared]
    results.set_aside(folder, phases, why, [*replaced, *about, *evaluations, *record], replaced)
