"""Running a script's `tokenize` over each split, and finding the row that each feature was made from."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from utils_common import Batch, Cache, UserError, private
from utils_common.cache import token_type
from utils_common.console import log
from utils_common.data.rows import NOTE, column

from .examples import OUR_NOTES
from .labels import Labels

ROW = "row of the table"  # `tokenize` gets this column, and hands it back with the rows that it keeps
CHARACTERS_A_TOKEN = 6  # or fewer, in most texts


def make_features(
    tokenize: Callable[..., Mapping],
    tables: dict[str, Dataset],
    cache: Cache,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    labels: Labels,
    **settings: object,
) -> dict[str, Dataset]:
    """`tokenize` gets each batch and then, by name, the arguments that follow `cache`."""
    settings |= {"tokenizer": tokenizer, "max_length": max_length, "labels": labels}
    features = {}
    for split, table in tables.items():
        made = cache.map(_marking_truncation, table, tokenize=tokenize, settings=settings)
        truncated = sum(made["truncated"][:])
        log.info(f"{split}: using {len(made):,} rows, {truncated:,} truncated to {max_length} tokens")
        features[split] = made.remove_columns("truncated").rename_column(ROW, _row_column(table))
    return features


def _row_column(table: Dataset) -> str:
    """Named after the table as it is now, because its row numbers hold for no other."""
    return f"{NOTE}row of the table {private.fingerprint(table)}"


def check_features(features: dict[str, Dataset], tables: dict[str, Dataset]) -> None:
    """Refuse now what could not be reported after the training."""
    for split in features:
        if split != "train":
            rows_behind(features, tables, split)


def rows_behind(features: dict[str, Dataset], tables: dict[str, Dataset], split: str) -> Dataset:
    """The table's row for each feature, also after a script has shuffled or filtered those."""
    if not len(features[split]):
        raise UserError(f"No {split} features are left.")
    table = tables.get(split)
    numbers = [] if table is None else column(features[split], _row_column(table))
    if table is None or not numbers or None in numbers or not set(OUR_NOTES) <= set(table.column_names):
        raise UserError(
            f"The {split} features cannot be traced to the rows of the {split} data. Let tokenize return "
            "the column utils_glue.ROW, keep the columns that you did not add, add no features, and "
            "change no table after make_features."
        )
    return table.with_format(None).select(numbers, keep_in_memory=True)


def _marking_truncation(batch: Batch, tokenize: Callable[..., Mapping], settings: dict) -> pa.Table:
    numbers = range(batch.start, batch.start + len(batch["text"]))
    given = Batch({name: batch[name] for name in batch if name not in OUR_NOTES} | {ROW: list(numbers)})
    features = tokenize(given, **settings)
    if encodings := getattr(features, "encodings", None):
        truncated = [bool(encoding.overflowing) for encoding in encodings]
    else:  # only a fast tokenizer's own result tells a cut row from one that just fits
        truncated = [len(ids) >= settings["max_length"] for ids in features["input_ids"]]
    narrow = {
        "input_ids": token_type(settings["tokenizer"]),
        "attention_mask": "int8",
        "token_type_ids": "int8",
    }
    types = {name: pa.list_(pa.type_for_alias(kind)) for name, kind in narrow.items()} | {ROW: pa.int64()}
    # Without the column, as many rows as went in are taken to be in their order.
    assumed = list(numbers) if len(truncated) == len(numbers) else [None] * len(truncated)
    columns = {**features, ROW: features.get(ROW, assumed), "truncated": truncated}
    arrays = {name: pa.array(_as_lists(values)) for name, values in columns.items()}
    return pa.table({name: array.cast(types.get(name, array.type)) for name, array in arrays.items()})


def _as_lists(values: Any) -> list:
    """A script's `tokenize` may return arrays or tensors."""
    return values.tolist() if hasattr(values, "tolist") else values


def shortened(texts: list[list[str]], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[list[str]]:
    """One column of texts or two, without the far ends of long ones, which truncation would drop anyway."""

    def count(text: str) -> int:
        return len(tokenizer.encode(text, verbose=False))

    def beginning(text: str, tokens: int = 2 * max_length) -> str:
        """With twice the tokens that are kept, the cut is too far away to change them."""
        size = CHARACTERS_A_TOKEN * tokens
        while 2 * size < len(text):
            if count(text[:size]) > tokens:
                return text[:size]
            size *= 2
        return text

    def row(*whole: str) -> list[str]:
        cut = [beginning(text) for text in whole]
        if len(cut) == 1 or tuple(cut) == whole or min(map(count, cut)) <= max_length:
            return cut
        # The longer of two long texts keeps an odd token, so it must stay the longer.
        first, second = map(count, whole)
        if first == second:
            return list(whole)
        longer = int(second > first)
        cut[longer] = beginning(whole[longer], max(2 * max_length, count(cut[1 - longer])))
        return cut

    are_short = max(map(len, chain(*texts))) <= 4 * CHARACTERS_A_TOKEN * max_length
    if are_short or tokenizer.truncation_side != "right":
        return texts
    return [list(column) for column in zip(*map(row, *texts), strict=True)]
