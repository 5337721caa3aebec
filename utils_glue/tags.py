"""Several labels a row, and how a file gives them."""

from collections import Counter
from itertools import product

from utils_common.data.cells import WITHOUT_COMMAS, Row, as_name, as_number, is_blank, parsed

USUAL_THRESHOLD = 0.5
SEPARATORS = ",;|"
WORD_SEPARATORS = "/+& "  # common inside one name, so each part must also be a label on its own
MARKS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def is_list(cell: object) -> bool:
    return isinstance(parsed(cell), list) or bool(isinstance(cell, str) and WITHOUT_COMMAS.fullmatch(cell))


def read_tags(row: Row, column: str, separator: str | None) -> list[str]:
    cell = parsed(row.cells.get(column))
    if isinstance(written := row.cells.get(column), str) and WITHOUT_COMMAS.fullmatch(written):
        raise row.bad(f"{column!r} is a list with no commas, as NumPy prints one. Save it as JSON")
    if not isinstance(cell, list):
        text = row.text(column, may_be_blank=True)
        cell = text.split(separator) if separator else [text]
    tags = [as_name(Row(row.place, {column: tag}).text(column)) for tag in cell if not is_blank(tag)]
    if len(set(tags)) < len(tags) and set(tags) <= {"0", "1"}:
        raise row.bad(
            f"{column!r} looks like a 0 or 1 for each label. List the row's own labels, or give each a column"
        )
    return list(dict.fromkeys(tags))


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
