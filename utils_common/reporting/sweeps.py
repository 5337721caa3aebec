"""Which output folders differ only in their seed, and what to call each such group."""

import os
from collections.abc import Mapping
from pathlib import Path

import xxhash

from ..storage import files

SEEDS = ("seed", "data_seed")
SOURCES = ("model_name_or_path", "train_file", "dataset_name")  # a run's identity has only their content
# A seed changes a new head's starting weights. The others follow from the flags.
IMPLIED = {"starting weights", "model settings", "succeeds", "validation data", "output_dir", "run_name"}

Facts = dict[str, object]


def facts_of(folder: Path, follow: bool = True) -> Facts:
    """What decides the model that a folder has scored: flags, and digests of the data and the code."""

    def read(name: str) -> dict:
        return files.read_json(path) if (path := folder / f"{name}.json").is_file() else {}

    scoring, identity = read("eval_settings"), read("run_record").get("identity")
    if (
        identity
        and read("eval_record").get("model", "the model in this folder") == "the model in this folder"
    ):
        settings = read("run_settings")
        return identity | {name: settings[name] for name in SOURCES if name in settings}
    model = scoring.get("model_name_or_path")
    if follow and model and Path(model, "run_record.json").is_file():  # a run's model, scored elsewhere
        return facts_of(Path(model), follow=False)
    return scoring or {"folder": str(folder)}


def group(readings: Mapping[Path, Facts]) -> tuple[dict[str, list[Path]], list[Path]]:
    """The groups by name, and the folders that only repeat another, seed and all.

    `readings` has, for each folder, the flags by which its model has read the rows that it was scored on.
    """
    known = {folder: facts_of(folder) | reading for folder, reading in readings.items()}
    facts = {folder: {name: _text(name, one) for name, one in known[folder].items()} for folder in known}
    names = dict.fromkeys(name for one in facts.values() for name in one if name not in IMPLIED)
    # A flag that only some know is from another release. One such as --lora_r follows another that differs.
    varied = [name for name in names if len({one[name] for one in facts.values() if name in one}) > 1]
    varied += ["folder"] * ("folder" in names and "folder" not in varied)
    members: dict[tuple, dict[tuple, Path]] = {}
    repeats = []
    for folder, one in facts.items():
        runs = members.setdefault(tuple((n, one.get(n)) for n in varied if n not in SEEDS), {})
        if runs.setdefault(tuple(map(one.get, SEEDS)), folder) != folder:
            repeats.append(folder)
    titles = [_title(key, with_digests=False) for key in members]
    if len(set(titles)) < len(titles) or "" in titles:
        titles = [_title(key, with_digests=True) or "all runs" for key in members]
    return {title: list(runs.values()) for title, runs in zip(titles, members.values(), strict=True)}, repeats


def _text(name: str, value: object) -> str:
    words = map(str, value if isinstance(value, list) else [value])
    return " ".join(map(os.path.normpath, words) if name in SOURCES else words)


def _title(facts: tuple[tuple[str, str | None], ...], with_digests: bool) -> str:
    parts = []
    for name, value in facts:
        if " " in name or name in ("model", "code"):
            parts += [f"({name} {xxhash.xxh32_hexdigest(str(value).encode())[:4]})"] * with_digests
        elif value is not None:
            parts.append(value if name == "folder" else f"--{name} {value}")
    return " ".join(parts)
