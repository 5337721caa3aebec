"""run_record.json and eval_record.json, and the settings files that go with them."""

import platform
from importlib.metadata import distributions
from pathlib import Path

from ..arguments import TrainingArguments
from ..distributed import ranks
from . import files, owned

FORMAT = 1
LIBRARIES = {"everyrank", "torch", "transformers", "tokenizers", "accelerate", "datasets", "evaluate", "peft"}
REQUIRED = {"run": ("finished", "resumed_from", "identity"), "eval": ("format",)}


def paths(folder: Path, kind: str) -> list[Path]:
    """The settings and the record of `run` or `eval`, where they exist."""
    return [path for name in ("settings", "record") if (path := folder / f"{kind}_{name}.json").exists()]


def read(folder: Path, kind: str) -> dict | None:
    path = folder / f"{kind}_record.json"
    return files.read_json(path, REQUIRED[kind]) if path.exists() else None


def write(args: TrainingArguments, kind: str, **facts: object) -> None:
    """Write the record and, for a script, the settings file that repeats the run."""
    installed = (next(iter(distributions(name=name)), None) for name in sorted(LIBRARIES))  # as imports pick
    versions = {one.name: one.version for one in installed if one}
    record = {
        "format": FORMAT,
        **facts,
        "processes": ranks.world_size(),
        "data": args.provenance.data,
        "validation_rows_in_training_data": args.provenance.overlap,
        "versions": {"python": platform.python_version(), **versions},
    }
    owned.write_text(args.output_path, f"{kind}_record.json", files.to_json(record))
    if args.provenance.held_out:
        owned.write_text(args.output_path, "train_held_out_ids.json", files.to_json(args.provenance.held_out))
    if args.provenance.settings:
        owned.write_text(args.output_path, f"{kind}_settings.json", files.to_json(args.provenance.settings))


def update(folder: Path, kind: str, **facts: object) -> None:
    owned.write_text(folder, f"{kind}_record.json", files.to_json((read(folder, kind) or {}) | facts))
