"""From a table's rows to the model's features, and from those back to the rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Value
from transformers import PreTrainedTokenizerBase as Tokenizer

from .. import private
from ..cache import Cache, token_type
from ..console import tell
from ..data.account import with_kept
from ..data.rows import NOTE, column
from ..data.user_columns import PACKED, Batch
from ..display import CAVEAT
from ..errors import UserError
from .splits import Tables

TEXT, COUNT = Value("string"), Value("int64")
LINE = "line in the file"
KEPT = f"{NOTE}columns for its prediction"
COMMON_COLUMNS = {"id": TEXT, LINE: COUNT, PACKED: TEXT, KEPT: TEXT}  # of every task's tables
MANY = 0.1  # of the rows
ROW = "row of the table"  # `tokenize` gets this column, and hands it back with the rows that it keeps


def make_features(
    tokenize: Callable[..., Mapping],
    tables: Tables,
    cache: Cache,
    tokenizer: Tokenizer,
    max_length: int,
    labels: object,
    *,
    cut_to: str = "",
    advice: str = "",
    **settings: object,
) -> Tables:
    """Run `tokenize` over each split. It gets each batch and, by name, `settings` and the three before them.

    `cut_to` names the limit, if that is not `max_length`. `advice` is given when many rows are cut.
    """
    settings |= {"tokenizer": tokenizer, "max_length": max_length, "labels": labels}
    features = {}
    for split, table in tables.items():
        try:
            made = cache.map(_tokenized, table, tokenize=tokenize, settings=settings, has_marks=True)
        except _Fractions:
            made = cache.map(_tokenized, table, tokenize=tokenize, settings=settings, has_marks=False)
        truncated = sum(made["truncated"][:])
        limit, hint = cut_to or f"{max_length} tokens", advice * (truncated >= MANY * len(made))
        line = f"{split}: using {len(made):,} rows, {truncated:,} truncated to {limit}"
        tell(CAVEAT * bool(truncated) + line + f". {hint}" * bool(hint))
        features[split] = made.remove_columns("truncated").rename_column(ROW, _row_column(table))
    return features


class _Fractions(Exception):
    """Some row's list of labels holds more than zeros and ones."""


def _tokenized(batch: Batch, tokenize: Callable[..., Mapping], settings: dict, has_marks: bool) -> pa.Table:
    """With `has_marks`, labels that are a 0.0 or 1.0 for each of many tags are stored in two bytes each."""
    numbers = list(range(batch.start, batch.start + len(batch["id"])))
    given = {name: batch[name] for name in batch if not name.startswith(NOTE)}
    features = tokenize(Batch(given | {ROW: list(numbers)}), **settings)
    # A script may return arrays or tensors.
    columns = {name: one.tolist() if hasattr(one, "tolist") else one for name, one in features.items()}
    ids, encodings = columns["input_ids"], getattr(features, "encodings", None) or ()
    if len(encodings) == len(ids):
        columns["truncated"] = [bool(encoding.overflowing) for encoding in encodings]
    elif (
        "truncated" not in columns
    ):  # only a fast tokenizer's own result tells a cut row from one that just fits
        columns["truncated"] = [_width(row) >= settings["max_length"] for row in ids]
    # Without the column, as many rows as went in are taken to be in their order.
    columns.setdefault(ROW, numbers if len(ids) == len(numbers) else [None] * len(ids))
    table = compact_table(columns, settings["tokenizer"], **{ROW: pa.int64()})
    if not has_marks or "labels" not in columns or table["labels"].type != pa.list_(pa.float64()):
        return table
    if not np.isin(pc.list_flatten(table["labels"]), (0, 1)).all():
        raise _Fractions
    marks = table["labels"].cast(pa.list_(pa.float16()))
    return table.set_column(table.column_names.index("labels"), "labels", marks)


def _width(ids: list) -> int:
    """A row may hold several sequences, such as one for each choice."""
    return max(map(len, ids)) if ids and isinstance(ids[0], list) else len(ids)


def compact_table(columns: Mapping[str, Any], tokenizer: Tokenizer, **types: pa.DataType) -> pa.Table:
    """Make a table that holds the tokenizer's columns in the narrowest type. `types` gives others theirs."""
    narrow = {"input_ids": token_type(tokenizer), "attention_mask": "int8", "token_type_ids": "int8"}
    arrays = {name: pa.array(values, types.get(name)) for name, values in columns.items()}
    for name in narrow.keys() & arrays.keys():
        if not pa.types.is_nested(arrays[name].type.value_type):
            arrays[name] = arrays[name].cast(pa.list_(pa.type_for_alias(narrow[name])))
    return pa.table(arrays)


def _row_column(table: Dataset) -> str:
    """Name the column of row numbers after the table as it is now, because they hold for no other."""
    return f"{NOTE}row of the table {private.fingerprint(table)}"


def rows_behind(features: Dataset, tables: Tables, split: str | None = None) -> Dataset:
    """The table's row for each feature, also after a script has shuffled or filtered those."""
    if not len(features):
        raise UserError(f"No {split} features are left.")
    for name, table in tables.items():
        numbers = column(features, _row_column(table)) if split in (name, None) else []
        if numbers and None not in numbers and {"id", LINE} <= set(table.column_names):
            return table.with_format(None).select(numbers, keep_in_memory=True)
    raise UserError(
        f"The {split or 'scored'} features cannot be traced to the rows of their data. Let tokenize return "
        "the column ROW, keep the columns that you did not add, add no features, and change no table after "
        "make_features."
    )


def with_kept_columns(records: Iterable[dict], table: Dataset) -> Iterator[dict]:
    """Add --keep_columns to the records of a table's rows."""
    return map(with_kept, records, column(table, KEPT) or repeat(None))


def check_features(features: Tables, tables: Tables) -> None:
    """Refuse now what could not be reported after the training."""
    for split in features:
        if split != "train":
            rows_behind(features[split], tables, split)
