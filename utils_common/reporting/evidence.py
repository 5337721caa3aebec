"""What each row gave in a final evaluation. Intervals and comparisons are computed from this alone."""

import json
import math
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..storage import files
from .intervals import Measure, Ratio, Resampled, Share, numbered

FORMAT = 2
UNKNOWN = "unknown"  # the value of a flag that a folder does not tell
KINDS = {kind.__name__: kind for kind in (Share, Ratio, Resampled)}


@dataclass
class Evidence:
    task: str
    columns: dict[str, list]  # each row's `key`, which stands for its content, `id`, `score` and `output`
    score_name: str  # what a row's `score` is
    measures: dict[str, Measure]
    split: str = ""
    flags: dict[str, object] = field(default_factory=dict)  # those that decide what its scores measure
    reading: dict[str, object] = field(default_factory=dict)  # those by which the model has read its rows

    def units(self) -> np.ndarray:
        """A number for each row, which its copies share. A column `copy_of` tells them where keys cannot."""
        return numbered(self.columns.get("copy_of") or self.columns["key"])

    def by_key(self) -> "Evidence":
        """Sort the rows, so that two files with the same rows in another order can be paired."""
        order = np.argsort(self.columns["key"], kind="stable").tolist()

        def sort(values: Any) -> Any:
            return None if values is None else [values[number] for number in order]

        measures = {
            name: replace(one, **{part: sort(getattr(one, part)) for part in one.PER_ROW})
            for name, one in self.measures.items()
        }
        columns = {name: sort(values) for name, values in self.columns.items()}
        return replace(self, columns=columns, measures=measures)


def to_json(sets: list[Evidence]) -> str:
    def plain(value: Any) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        kind = {"kind": type(value).__name__} if isinstance(value, Measure) else {}
        return kind | {part.name: getattr(value, part.name) for part in fields(value)}

    return (
        files.valid_json(json.dumps({"format": FORMAT, "sets": sets}, ensure_ascii=False, default=plain))
        + "\n"
    )


def read(folder: Path) -> list[Evidence]:
    paths = [path for phase in ("eval", "predict") if (path := folder / f"{phase}_evidence.json").is_file()]
    if not paths:
        raise UserError(f"{folder} has no *_evidence.json. Score its model there, on rows with labels.")
    stored = [files.read_json(path, ["format", "sets"]) for path in paths]
    if any(file["format"] > FORMAT for file in stored):
        raise UserError(f"{folder} was scored by a later release of everyrank. Upgrade to read it.")
    load: dict[int, Any] = {1: partial(_from_format_1, folder), 2: _from_format_2}
    return [load[file["format"]](**one) for file in stored for one in file["sets"]]


def _from_format_2(measures: dict, **rest: Any) -> Evidence:
    return Evidence(measures={name: KINDS[one.pop("kind")](**one) for name, one in measures.items()}, **rest)


def _from_format_1(
    folder: Path, task: str, split: str, columns: dict, facts: dict, metrics: list[str]
) -> Evidence:
    """Format 1 has no measures, and its further columns tell what they were."""

    def measure(name: str) -> Measure:
        if "nats" in columns:
            if name == "bits_per_byte":
                return Ratio(np.divide(columns["nats"], math.log(2)), columns["bytes"], by=facts["by"])
            sums, most = (columns["correct"], 1) if name == "accuracy" else (columns["nats"], None)
            unit = facts["tokenizer"]
            return Ratio(sums, columns["tokens"], None, facts["by"], most, name == "perplexity", unit)
        if "cluster" in columns:
            counts = np.array([not name.startswith("No" if has else "Has") for has in columns["has_answer"]])
            sums = 100 * counts * columns["score" if name.endswith("f1") else "exact"]
            return Ratio(sums, counts, columns["cluster"], facts["by"], most=100)
        true, said = columns["true"], columns["said"]
        if name == "accuracy":
            return Share(np.array([ours == theirs for ours, theirs in zip(true, said, strict=True)]))
        names = facts["combined"] if name == "combined_score" else [name]
        return Resampled(names, true, said, facts["classes"], facts["are_tags"], facts.get("positive"))

    paths = [path for kind in ("eval", "run") if (path := folder / f"{kind}_settings.json").is_file()]
    settings = files.read_json(paths[0]) if paths and "nats" in columns else {}
    flags = {name: settings[name] for name in settings.keys() & {"eval_stride", "train_on_inputs"}}
    if "nats" in columns and facts["by"] != "conversation":
        flags |= {"packing": True, "block_size": settings.get("block_size") or UNKNOWN}
    return Evidence(task, columns, facts["score"], {name: measure(name) for name in metrics}, split, flags)
