"""The names of splits, and of their metrics and files.

A split is `train`, `validation` or `test`. MNLI adds `_mm`, and one of several files `:<its name>`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from ..errors import UserError
from .text_files import unpacked_name

PHASES = {"train": "train", "validation": "eval", "test": "predict"}


def phase_of(split: str) -> str:
    return PHASES[re.split("[_:]", split)[0]]


def in_phase(splits: Iterable[str], phase: str) -> list[str]:
    return [split for split in splits if phase_of(split) == phase]


def affixes(split: str) -> tuple[str, str]:
    """What stands before and after the names of a split's metrics and files."""
    kind, _, name = split.partition(":")
    return f"{phase_of(split)}_{name}" if name else phase_of(split), "_mm" if kind.endswith("_mm") else ""


def named(split: str, name: str) -> str:
    prefix, suffix = affixes(split)
    return f"{prefix}_{name}{suffix}"


def name_each(paths: Sequence[str]) -> dict[str, str]:
    stems = [re.sub(r"[^\w-]", "_", unpacked_name(Path(path)).stem) for path in paths]
    if len(set(stems)) < len(stems):
        raise UserError("--validation_file: each file is scored under its own name, and two have the same.")
    return {f"validation:{stem}": path for stem, path in zip(stems, paths, strict=True)}


def validation_data(data: Mapping[str, Any]) -> Any:
    """What a Trainer takes as its `eval_dataset`: one data set, several by name, or None."""
    several = {split.partition(":")[2]: rows for split, rows in data.items() if ":" in split}
    return several or data.get("validation")


def row_key(*texts: object) -> str:
    """Equal for rows that differ only in case and spacing."""
    plain = "\0".join([" ".join(str(text).casefold().split()) for text in texts])
    return xxhash.xxh3_64_hexdigest(plain.encode(errors="replace"))
