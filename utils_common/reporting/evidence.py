"""What each row gave in a final evaluation. Intervals and comparisons are computed from this alone."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..data import splits
from ..errors import UserError
from ..storage import files

FORMAT = 1


@dataclass
class Evidence:
    """Every task's `columns` have `key`, which stands for a row's content, `id`, `score` and `output`."""

    task: str
    split: str
    columns: dict[str, list]
    facts: dict = field(default_factory=dict)  # what else the task needs to compute its metrics
    metrics: list[str] = field(default_factory=list)  # those whose reported value these rows give

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.columns[name])

    def numbered(self, name: str) -> np.ndarray:
        return np.unique(self[name], return_inverse=True)[1]

    def key_of(self, metric: str) -> str:
        prefix, suffix = splits.affixes(self.split)
        return f"{prefix}_{metric}{suffix}"

    def by_key(self) -> "Evidence":
        """So that two files with the same rows in another order can be paired."""
        order = np.argsort(self["key"], kind="stable").tolist()
        return replace(
            self, columns={name: [values[n] for n in order] for name, values in self.columns.items()}
        )


def to_json(sets: list[Evidence]) -> str:
    return json.dumps({"format": FORMAT, "sets": [vars(one) for one in sets]}, ensure_ascii=False) + "\n"


def read(folder: Path) -> list[Evidence]:
    paths = [path for phase in ("eval", "predict") if (path := folder / f"{phase}_evidence.json").is_file()]
    if not paths:
        raise UserError(
            f"{folder} has no *_evidence.json. Score its model there, with --do_eval or labelled test data."
        )
    return [Evidence(**one) for path in paths for one in files.read_json(path, ["sets"])["sets"]]
