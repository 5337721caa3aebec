"""The rows that a classifier's run uses. Each class gives its share to the hold-out."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from datasets import Dataset

from utils_common import TrainingArguments
from utils_common.console import log
from utils_common.flags import DataArguments
from utils_common.task import Tables, splits

from .examples import KEY

SCORE_BANDS = 10  # the strata of a regression


def choose_rows(tables: Tables, value: Callable, data_args: DataArguments, args: TrainingArguments) -> Tables:
    """Hold out and limit the rows. `value` gives a label's or a tag's id, or a score."""

    def strata(table: Dataset) -> list[int]:
        cells = table["label"][:]
        return _strata([set(map(value, cell)) if isinstance(cell, list) else value(cell) for cell in cells])

    used = splits.choose_rows(tables, splits.each(KEY, str), strata, data_args, args)
    if "train" in used and data_args.max_train_samples:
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
    if isinstance(values[0], set):
        times = Counter(tag for tags in values for tag in tags)
        return [min(sorted(tags), key=times.__getitem__, default=-1) for tags in values]
    return np.searchsorted(np.quantile(values, np.linspace(0, 1, SCORE_BANDS + 1)[1:-1]), values).tolist()
