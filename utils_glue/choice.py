"""Which rows a run uses: those held out for validation, and the first few if that is asked for."""

from collections.abc import Callable

import numpy as np
from datasets import Dataset

from utils_common import TrainingArguments
from utils_common.console import log
from utils_common.data import splits
from utils_common.data.sources import first_rows

from .examples import KEY
from .flags import GlueDataArguments

SCORE_BANDS = 10  # the strata of a regression


def choose_rows(
    tables: dict[str, Dataset], value: Callable, data_args: GlueDataArguments, args: TrainingArguments
) -> dict[str, Dataset]:
    """`value` gives a label's class id, score or tags."""
    holds_out = args.do_eval and not splits.in_phase(tables, "eval")
    if holds_out:
        whole, percentage = tables["train"], data_args.validation_split_percentage
        strata = _strata([value(label) for label in whole["label"][:]])
        kept, held = splits.hold_out(whole[KEY][:], strata, percentage, args.seed_for_data)
        parts = {"train": kept, "validation": held}
        tables = tables | {split: whole.select(rows, keep_in_memory=True) for split, rows in parts.items()}
        splits.note_held_out(tables["validation"]["id"][:], percentage, args)
    used = {split: first_rows(table, split, data_args) for split, table in tables.items()}
    if args.do_train and args.do_eval:
        splits.count_overlap({split: table[KEY][:] for split, table in used.items()}, args)
    if "train" in used and len(used["train"]) < len(tables["train"]):
        left, before = (_classes_in(rows["train"], value) for rows in (used, tables))
        if left < before:
            log.warning(
                f"The first {len(used['train']):,} training rows hold only {left} of the {before} classes. "
                "If the file is sorted by label, shuffle it before you use --max_train_samples."
            )
    return used


def _classes_in(table: Dataset, value: Callable) -> int:
    labels = {label for cell in table["label"][:] for label in (cell if isinstance(cell, list) else [cell])}
    return len({number for number in map(value, labels) if isinstance(number, int)})


def _strata(values: list) -> list[int]:
    """A row's class, its band of scores, or its rarest tag."""
    if isinstance(values[0], int):
        return values
    table = np.array(values)
    if table.ndim == 1:
        return np.searchsorted(np.quantile(table, np.linspace(0, 1, SCORE_BANDS + 1)[1:-1]), table).tolist()
    rarity = table / np.maximum(table.sum(axis=0), 1)
    return np.where(table.any(axis=1), rarity.argmax(axis=1), -1).tolist()
