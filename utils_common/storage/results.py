"""The results at the top of an output folder describe one model. All others move to earlier/."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from . import files, owned, run_record

COMBINED = "all_results.json"
PHASES = ("train", "eval", "predict")
OWN_MODEL = "the model in this folder"
ABOUT_THE_MODEL = ("README.md", "MODEL_CARD.md", "trainer_state.json")


def phase_of(name: str) -> str:
    return "predict" if name.startswith("submission/") else name.partition("_")[0]


def by_phase(folder: Path) -> dict[str, list[Path]]:
    """Our results files, and another program's that go by the same names."""
    patterns = (*(f"{phase}_results.json" for phase in PHASES), "predict_results*.txt")
    usual = [path for pattern in patterns for path in folder.glob(pattern)]
    others = {*owned.model_files(folder), *run_record.paths(folder, "run"), *run_record.paths(folder, "eval")}
    found: dict[str, list[Path]] = {}
    for path in dict.fromkeys([*owned.claimed(folder), *usual]):
        if not (path in others or path.name in (*ABOUT_THE_MODEL, COMBINED) or ".tfevents." in path.name):
            found.setdefault(phase_of(str(path.relative_to(folder))), []).append(path)
    return found


def set_aside(
    folder: Path, phases: Iterable[str], why: str, also: Sequence[Path] = (), replaced: Sequence[Path] = ()
) -> None:
    """Move these phases' results, and `also`, with the records that tell where they came from."""
    found = by_phase(folder)
    moved = [path for phase in phases for path in found.get(phase, ())]
    records = [*run_record.paths(folder, "run"), *run_record.paths(folder, "eval"), folder / COMBINED]
    if (folder / COMBINED).exists() and (moved or not found):
        moved.append(folder / COMBINED)
    owned.set_aside(folder, [*moved, *also], why, records, replaced)
    if moved and (scores := _scores_left(folder)):
        owned.write_text(folder, COMBINED, files.to_json(dict(sorted(scores.items()))))


def _scores_left(folder: Path) -> dict:
    left = [one for paths in by_phase(folder).values() for one in paths if one.name.endswith("_results.json")]
    return {name: value for path in left for name, value in files.read_json(path).items()}


def make_room(folder: Path, model: str, phases: Collection[str]) -> dict:
    """For a job that only evaluates. Returns the records of the phases whose results stay."""
    record = run_record.read(folder, "eval")
    described = OWN_MODEL if record is None else record.get("model")
    if described != model:
        set_aside(folder, by_phase(folder), "they describe another model", run_record.paths(folder, "eval"))
        return {}
    kept = {}
    if record is not None:
        settings = [files.read_json(path) for path in folder.glob("eval_settings.json")]
        own = {name: value for name, value in record.items() if name != "kept"}
        own["settings"] = next(iter(settings), {})
        kept = record.get("kept", {}) | dict.fromkeys(record.get("phases", ()), own)
    set_aside(folder, phases, "newer results take their place")
    return {phase: facts for phase, facts in kept.items() if phase not in phases}
