"""The names of splits, holding out a part of the training data, and rows that two splits share.

A split is `train`, `validation` or `test`. MNLI adds `_mm`, and one of several files `:<its name>`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from ..arguments import TrainingArguments
from ..console import log
from ..errors import UserError
from .rows import Rows

PHASES = {"train": "train", "validation": "eval", "test": "predict"}


def phase_of(split: str) -> str:
    return PHASES[re.split("[_:]", split)[0]]


def in_phase(splits: Iterable[str], phase: str) -> list[str]:
    return [split for split in splits if phase_of(split) == phase]


def affixes(split: str) -> tuple[str, str]:
    """What stands before and after the names of a split's metrics and files."""
    kind, _, name = split.partition(":")
    return f"{phase_of(split)}_{name}" if name else phase_of(split), "_mm" if kind.endswith("_mm") else ""


def name_each(paths: Sequence[str]) -> dict[str, str]:
    stems = [re.sub(r"[^\w-]", "_", Path(Path(path).name.removesuffix(".gz")).stem) for path in paths]
    if len(set(stems)) < len(stems):
        raise UserError(
            "--validation_file: each file is scored under its own name, and two have the same. Rename one."
        )
    return {f"validation:{stem}": path for stem, path in zip(stems, paths, strict=True)}


def validation_data(data: Mapping[str, Rows]) -> Rows:
    """What a Trainer takes as its `eval_dataset`: one data set, several by name, or None."""
    named = {split.partition(":")[2]: rows for split, rows in data.items() if ":" in split}
    return named or data.get("validation")


def row_key(*texts: object) -> str:
    """Equal for rows that differ only in case and spacing."""
    plain = "\0".join([" ".join(str(text).casefold().split()) for text in texts])
    return xxhash.xxh3_64_hexdigest(plain.encode(errors="replace"))


def hold_out(
    groups: Sequence[Hashable], strata: Sequence[Hashable], percentage: float, seed: int
) -> tuple[list[int], list[int]]:
    """The rows to train on and those held out. A group stays whole, and each stratum gives its share."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        members[group].append(number)
    shuffled = list(members.values())
    np.random.default_rng(seed).shuffle(shuffled)
    shuffled.sort(key=lambda rows: str(strata[rows[0]]))
    left, held, seen = Counter(strata), list[int](), 0
    for rows in shuffled:
        seen += len(rows)
        taken = Counter(strata[number] for number in rows)
        is_due = len(held) + len(rows) / 2 <= seen * percentage / 100
        leaves_each_a_row = all(left[stratum] > count for stratum, count in taken.items())
        if is_due and leaves_each_a_row:
            held += rows
            left -= taken
    if not held:
        raise UserError(
            f"There are too few different rows to hold out {percentage:g}%. Give --validation_file, or raise "
            "--validation_split_percentage."
        )
    return sorted(set(range(len(groups))).difference(held)), sorted(held)


def note_held_out(ids: list[str], percentage: float, args: TrainingArguments) -> None:
    args.provenance.held_out = ids
    log.info(
        f"validation: {len(ids):,} rows are held out ({percentage:g}%); train_held_out_ids.json lists them"
    )


def note_overlap(split: str, shared: int, rows: int, args: TrainingArguments) -> None:
    args.provenance.overlap[split] = shared
    if shared:
        log.warning(
            f"{shared:,} of the {rows:,} {split} rows are also training rows, which flatters the scores."
        )


def count_overlap(keys: Mapping[str, Sequence[str]], args: TrainingArguments) -> None:
    """`keys` has each split's row keys."""
    trained = set(keys.get("train", ()))
    for split in in_phase(keys, "eval") if trained else ():
        note_overlap(split, sum(key in trained for key in keys[split]), len(keys[split]), args)
