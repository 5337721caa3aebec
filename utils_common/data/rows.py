"""Questions to ask of any data set: map-style or stream, from `datasets` or plain Python."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

DIGEST_ROWS = 2000
NOTE = "note: "  # starts the name of a column that only tells of a row, and does not change it

Rows: TypeAlias = Any  # a data set: whatever can be indexed or iterated


def is_stream(dataset: Rows) -> bool:
    streams = torch.utils.data.IterableDataset | datasets.IterableDataset
    return isinstance(dataset, streams) or not hasattr(dataset, "__getitem__")


def size(dataset: Rows) -> int | None:
    try:
        return len(dataset)
    except TypeError:
        return None


def first_of(data: Rows) -> Rows:
    """The first of several named data sets, or else the one that is given."""
    return next(iter(data.values())) if isinstance(data, dict) else data


def fetch(dataset: Rows, numbers: Iterable[int]) -> list:
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(list(numbers))
    return [dataset[number] for number in numbers]


def head(dataset: Rows, count: int) -> Rows:
    """The first rows: a `datasets.Dataset` of one of those, and otherwise a list."""
    if isinstance(dataset, datasets.Dataset):
        return dataset.select(range(min(count, len(dataset))))
    if is_stream(dataset):
        return list(islice(dataset, count))
    return fetch(dataset, range(min(count, len(dataset))))


def column(dataset: Rows, name: str) -> list:
    """Plain values, whatever format a script has set. Empty if this is no table with such a column."""
    is_there = isinstance(dataset, datasets.Dataset) and name in dataset.column_names
    return dataset.with_format(None)[name][:] if is_there else []


def showing(dataset: Rows, names: Collection[str]) -> Rows:
    """With these columns in each row, also where a script's `set_format` has listed only the model's."""
    if not isinstance(dataset, datasets.Dataset):
        return dataset
    form = dataset.format
    hidden = [name for name in dataset.column_names if name in names and name not in form["columns"]]
    if not hidden:
        return dataset
    shown = form["columns"] + hidden
    return dataset.with_format(form["type"], shown, form["output_all_columns"], **form["format_kwargs"])


def without_notes(dataset: Rows, but: Collection[str] = ()) -> Rows:
    if not isinstance(dataset, datasets.Dataset):
        return dataset
    notes = [name for name in dataset.column_names if name.startswith(NOTE) and name not in but]
    return dataset.remove_columns(notes)


def length(row: object) -> int:
    return len(row.get("input_ids", ())) if isinstance(row, Mapping) else 0


def lengths(dataset: Rows) -> np.ndarray:
    """Each row's token count. They are all 0 where finding out would mean loading every row."""
    if isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names and len(dataset):
        tables = dataset.select_columns("input_ids").with_format("arrow").iter(batch_size=10_000)
        return np.concatenate([pc.list_value_length(table["input_ids"]).to_numpy() for table in tables])
    if isinstance(dataset, list | tuple):
        return np.array([length(row) for row in dataset], dtype=int)
    return np.zeros(len(dataset), dtype=int)


def has_plain_tokens(row: Any) -> bool:
    """Whether a row has one sequence of tokens, and not one for each of several choices."""
    return length(row) > 0 and np.ndim(row["input_ids"][0]) == 0


def token_ids(dataset: Rows, numbers: Sequence[int]) -> list[np.ndarray]:
    """Some rows' tokens, from a list or a `datasets.Dataset`."""
    if isinstance(dataset, datasets.Dataset):
        cells = dataset.with_format("arrow", ["input_ids"])[list(numbers)]["input_ids"]
        return [np.asarray(ids, np.int32) for ids in cells.to_numpy()]
    return [np.asarray(dataset[number]["input_ids"], np.int32) for number in numbers]


def per_token_columns(dataset: Rows) -> set[str]:
    """Find the columns that are as long as the tokens in both the shortest row and a longer one."""
    sizes = lengths(dataset)
    if not len(sizes) or sizes.min() == sizes.max():
        return set()
    ends = fetch(dataset, [int(sizes.argmin()), int(sizes.argmax())])
    fitting = ({name for name, cell in row.items() if size(cell) == length(row)} for row in ends)
    return set.intersection(*fitting)


def some_row_ends_in(dataset: Rows, token: int) -> bool:
    """A data set that computes its rows, or streams them, is not read."""
    if isinstance(dataset, dict):
        return any(some_row_ends_in(part, token) for part in dataset.values())
    if isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
        return any(ids[-1] == token for ids in dataset["input_ids"] if len(ids))
    listed = dataset if isinstance(dataset, list | tuple) else ()
    return any(row["input_ids"][-1] == token for row in listed if length(row))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, torch.Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    return type(value).__name__


def content_digest(dataset: Rows) -> str:
    """Of every row of a list or a `datasets.Dataset`. A data set that computes its rows is sampled."""
    hasher = xxhash.xxh3_64()
    if isinstance(dataset, datasets.Dataset):
        for table in dataset.with_format("arrow").iter(batch_size=1000):
            for column in table.columns:
                _hash_column(hasher, column.combine_chunks())
    elif isinstance(dataset, list | tuple):
        for row in dataset:
            hasher.update(digest(row).encode())
    return hasher.hexdigest() + fingerprint(dataset, DIGEST_ROWS)


def _hash_column(hasher: xxhash.xxh3_64, column: pa.Array) -> None:
    """By its values, because equal tables may be laid out differently."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        _hash_column(hasher, pc.list_value_length(column))
        _hash_column(hasher, column.flatten())
    elif pa.types.is_primitive(column.type) and not (pa.types.is_temporal(column.type) or column.null_count):
        hasher.update(column.to_numpy(zero_copy_only=False).tobytes())
    else:
        hasher.update(repr(column.to_pylist()).encode())


def fingerprint(dataset: Rows, computed_rows: int = 16) -> str:
    """A quick digest of a data set: its size, and rows from all over it. Streams are not read."""
    if dataset is None or is_stream(dataset):
        return digest(size(dataset))
    if isinstance(dataset, dict):
        return digest({name: fingerprint(part) for name, part in dataset.items()})
    dataset = without_notes(dataset)
    is_stored = isinstance(dataset, datasets.Dataset | list)  # another kind may load a file for each row
    count = DIGEST_ROWS if is_stored else computed_rows
    numbers = np.linspace(0, len(dataset) - 1, min(count, len(dataset)), dtype=int).tolist()
    parts = [digest(fetch(dataset, numbers[i : i + 64])) for i in range(0, len(numbers), 64)]
    return digest([len(dataset), *parts])
