"""The columns of the user's file that a task did not pick, on their way to a script's `tokenize`.

They travel as one JSON cell a row, because a file's columns may hold anything and differ by row.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from ..errors import UserError
from .cells import Row

PACKED = "other columns"  # no column of a file has spaces in its name once it is read
IS_THE_TEXT = " is the text"
ENCODER = json.JSONEncoder(default=str)


class Batch(dict[str, list]):
    """What `tokenize` gets: a list of values for each column."""

    start = 0  # the number of its first row in the table, where `Cache.map` made it

    def __missing__(self, name: str) -> NoReturn:
        raise MissingColumn(f"tokenize asks for the column {name!r}, and this data has {', '.join(self)}.")


class MissingColumn(UserError, KeyError):
    __str__ = UserError.__str__  # KeyError's would put it in quotes


def pack(row: Row, ours: Mapping[str, str | None]) -> str:
    """`ours` maps each of the task's own columns to the file's column that it was made from, if any."""
    others: dict[str, object] = {}
    for name, value in row.cells.items():
        shown = f"file_{name}" if name in ours else name
        if name == ours.get("text") != "text":  # it is not stored twice
            others[shown + IS_THE_TEXT] = None
        elif ours.get(name) != name:
            others[shown] = value
    return ENCODER.encode(others)


def names_in(cells: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in json.loads(cell)))


def unpack(batch: Mapping[str, list], names: Sequence[str]) -> Batch:
    """A row that lacks one of the columns has None there. A column that a script has added wins."""
    columns = Batch({name: batch[name] for name in batch if name != PACKED})
    names = [name for name in names if name.removesuffix(IS_THE_TEXT) not in columns]
    stored = [name for name in names if not name.endswith(IS_THE_TEXT)]
    others = [json.loads(cell) for cell in batch[PACKED]] if stored else []
    columns |= {name: [row.get(name) for row in others] for name in stored}
    columns |= {name.removesuffix(IS_THE_TEXT): list(batch["text"]) for name in names if name not in stored}
    return columns
