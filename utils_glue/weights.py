"""Weights for classes and rows. They shape the training, and no score."""

import numpy as np
import pyarrow as pa
from datasets import Dataset

from utils_common import UserError
from utils_common.console import log
from utils_common.data import user_columns
from utils_common.data.cells import as_number, column_key
from utils_common.display import first_few
from utils_common.flags import split_commas
from utils_common.task.rows import rows_behind
from utils_common.task.splits import Tables

from .examples import place_of
from .flags import GlueTrainingArguments
from .labels import Labels


def add_weights(features: Tables, tables: Tables, labels: Labels, flags: GlueTrainingArguments) -> None:
    """Give the training features a `row_weight` and, for tags, a `tag_weight`, if the flags ask for them."""
    if "train" not in features or not (flags.class_weights or flags.weight_column_name):
        return
    train = features["train"]
    weights = np.ones(len(train))
    if flags.weight_column_name:
        weights = _row_weights(rows_behind(train, tables, "train"), flags.weight_column_name)
    if flags.class_weights:
        true = train.with_format("numpy")["labels"][:]
        by_class = _class_weights(split_commas(flags.class_weights) or [], true, labels)
        named = [f"{name} {weight:.3g}" for name, weight in zip(labels.names or (), by_class, strict=True)]
        log.info(f"Class weights: {first_few(named)}")
        if labels.are_tags:
            train = train.add_column("tag_weight", pa.array([by_class.tolist()] * len(train)))
        else:
            weights = weights * by_class[true]
    if not weights.any():
        raise UserError("Every training row has the weight 0.")
    features["train"] = train.add_column("row_weight", pa.array(weights))  # as Arrow, it is quick to hash


def _row_weights(table: Dataset, column: str) -> np.ndarray:
    weights, name = [], column_key(column)
    needed = table.select_columns([one for one in (name, user_columns.PACKED) if one in table.column_names])
    for number, cell in enumerate(user_columns.unpack(needed[:], [name])[name]):
        weight = as_number(cell)
        if weight is None or weight < 0:
            raise UserError(
                f"{place_of(table, number)}: --weight_column_name needs a number of 0 or more in the column "
                f"{column!r}."
            )
        weights.append(weight)
    return np.array(weights)


def _class_weights(words: list[str], true: np.ndarray, labels: Labels) -> np.ndarray:
    if labels.names is None:
        raise UserError("--class_weights is for classes. For scores, use --weight_column_name.")
    if words == ["balanced"] and labels.are_tags:
        positives = true.sum(axis=0, dtype=float)
        negatives = len(true) - positives
        return np.where((positives > 0) & (negatives > 0), negatives / np.maximum(positives, 1), 1)
    if words == ["balanced"]:
        counts = np.bincount(true, minlength=len(labels.names))
        return len(true) / np.count_nonzero(counts) / np.maximum(counts, 1)
    weights = [as_number(word) for word in words]
    if len(weights) != len(labels.names) or any(weight is None or weight < 0 for weight in weights):
        names = first_few(labels.names)
        raise UserError(f"--class_weights takes `balanced`, or a number of 0 or more for each of {names}.")
    return np.array(weights, dtype=float)
