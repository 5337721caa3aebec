"""Several labels a row, and how a file gives them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from itertools import product

from utils_common.data.cells import WITHOUT_COMMAS, Row, as_name, as_number, is_blank, parsed

USUAL_THRESHOLD = 0.5
SEPARATORS = ",;|"
WORD_SEPARATORS = "/+& "  # common inside one name, so each part must also be a label on its own
MARKS = {"true": 1, "yes": 1, "false": 0, "no": 0}
# PostgreSQL's {a,b}, Python's sets and tuples, and [a, b] as people type it. An object is none of them.
BRACKETED = re.compile(r"""\s*(\{(?!\s*["'][^"']*["']\s*:)[^{}]*\}|\[[^][]*\]|\(\s*'[^()]*\))\s*""")
BITS = {"0", "1", "true", "false"}
LIKE_ONE_HOT = "looks like a 0 or 1 for each label. List the row's own labels, or give each a column"


def is_list(cell: object) -> bool:
    """A class may be called `[NEUTRAL]`, so square brackets around one bare word make no list."""
    if isinstance(parsed(cell), list) or not isinstance(cell, str):
        return isinstance(parsed(cell), list)
    is_bare_word = re.fullmatch(r"\s*\[[^,]*\]\s*", cell)
    return bool(WITHOUT_COMMAS.fullmatch(cell) or (BRACKETED.fullmatch(cell) and not is_bare_word))


def read_tags(row: Row, column: str, separator: str | None) -> list[str]:
    cell = parsed(row.cells.get(column))
    if isinstance(written := row.cells.get(column), str) and WITHOUT_COMMAS.fullmatch(written):
        raise row.bad(f"{column!r} is a list with no commas, as NumPy prints one. Save it as JSON")
    if not isinstance(cell, list):
        cell = _split(row.text(column, may_be_blank=True), separator)
    tags = [as_name(Row(row.place, {column: tag}).text(column)) for tag in cell if not is_blank(tag)]
    if len(set(tags)) < len(tags) and set(map(str.lower, tags)) <= BITS:
        raise row.bad(f"{column!r} {LIKE_ONE_HOT}")
    return list(dict.fromkeys(tags))


def are_one_hot(rows: Iterable[list[str] | None]) -> bool:
    """Whether each of several rows has both a 0 and a 1, and nothing else."""
    filled = 0
    for tags in filter(None, rows):
        if len(tags) != 2 or not set(map(str.lower, tags)) <= BITS:
            return False
        filled += 1
    return filled > 1


def _split(text: str, separator: str | None) -> list[str]:
    if not BRACKETED.fullmatch(text):
        return text.split(separator) if separator else [text]
    inside = text.strip()[1:-1].replace("\n", " ")
    delimiter = separator if separator and len(separator) == 1 and separator in inside else ","
    quote = "'" if inside.lstrip().startswith("'") else '"'
    return next(csv.reader([inside], delimiter=delimiter, quotechar=quote, skipinitialspace=True), [])


def read_marks(row: Row, columns: tuple[str, ...]) -> list[str]:
    """The numbers of the columns that hold a 1."""
    marks = [MARKS.get(row.text(name).strip().lower(), as_number(row.cells[name])) for name in columns]
    if odd := next((name for name, mark in zip(columns, marks, strict=True) if mark not in (0, 1)), None):
        raise row.bad(f"{odd!r} should be 0 or 1")
    return [str(number) for number, mark in enumerate(marks) if mark]


def joined(labels: list[str]) -> tuple[str, str] | None:
    """A label, and its separator, whose parts are all parts of other labels too."""
    for separator in SEPARATORS:
        parts = {one: {part.strip().casefold() for part in one.split(separator)} - {""} for one in labels}
        times = Counter(part for found in parts.values() for part in found)
        for label, found in parts.items():
            if len(found) > 1 and all(times[part] > 1 for part in found):
                return label, separator
    whole = {label.casefold() for label in labels}
    for separator, label in product(WORD_SEPARATORS, labels):
        words = [word.strip() for word in label.casefold().split(separator)]
        if len(words) > 1 and whole.issuperset(words):
            return label, separator
    return None
