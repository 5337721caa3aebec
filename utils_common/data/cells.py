"""One row of a user's data. Its cells stay as they were read until a task asks for text or a number."""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .text_files import MAX_ROW_CHARACTERS, BadRow

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
# A list as NumPy prints it. Python would read its texts as one.
WITHOUT_COMMAS = re.compile(r"""\s*\[\s*('[^']*'|"[^"]*"|\d+)(\s+('[^']*'|"[^"]*"|\d+))+\s*\]\s*""")
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=1024, typed=True)
def column_key(name: object) -> str:
    """`Answer Start`, ` answer_start` and `ANSWER-START` name one column."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_number(value: object) -> float | None:
    """A finite number, which may have a decimal comma, or None."""
    text = str(unformatted(value)).strip().replace("\N{MINUS SIGN}", "-")
    number = float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def as_name(value: object) -> str:
    """A label or an id as text. Spreadsheets and pandas write the whole number 1 as 1.0."""
    text = str(value).strip()
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", text)
    return whole[1] if whole else text


def parsed(value: object) -> object:
    """A table's cell may hold a whole list or object, written as JSON or by pandas."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value) and not WITHOUT_COMMAS.fullmatch(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


class Formatted(str):
    """A spreadsheet's number or date, as its format shows it. As a number, it has all its digits."""

    bare: str
    fault: str | None = None  # why it is refused as a text, where we cannot tell what its format shows


def unformatted(value: object) -> object:
    return value.bare if isinstance(value, Formatted) else value


@dataclass
class Row:
    place: str  # such as "train.csv, line 5"
    cells: dict[str, Any]
    number: int = 0  # its place among the rows, from 0, with the bad and the empty ones
    line: int | None = None  # where it starts, in a file that has lines
    file: str = ""
    kept: str | None = None  # what its prediction repeats of it, as JSON

    @property
    def line_or_place(self) -> int:
        return self.line or self.number + 1

    def id_in(self, column: str | None = "id") -> str:
        """The row's id or, if it has none, its number."""
        return str(self.number) if is_blank(self.cells.get(column or "")) else as_name(self.text(str(column)))

    def bad(self, cause: str) -> BadRow:
        return BadRow(f"{self.place}: {cause}.")

    def text(self, column: str, may_be_blank: bool = False) -> str:
        if column not in self.cells:
            raise self.bad(f"there is no {column!r} among its columns ({', '.join(self.cells)})")
        value = self.cells[column]
        if isinstance(value, Formatted) and value.fault:
            raise self.bad(value.fault)
        if is_blank(value):
            if may_be_blank:
                return value if isinstance(value, str) else ""
            raise self.bad(f"{column!r} is empty")
        if not isinstance(value, str | int | float):
            raise self.bad(f"{column!r} should be text, not a {type(value).__name__}")
        text = str(value)
        if len(text) > MAX_ROW_CHARACTERS:
            raise self.bad(f"{column!r} is longer than the limit, {MAX_ROW_CHARACTERS:,} characters")
        if not text.isascii() and LONE_SURROGATE.search(text):
            raise self.bad(f"{column!r} holds half of a \\u escape pair")
        return text

    def texts(self, column: str) -> list[str]:
        """A cell that holds a list of texts, also where a table has it written out."""
        if not isinstance(items := parsed(self.cells.get(column)), list):
            raise self.bad(f"{column!r} should be a list, as JSON writes one")
        return [Row(self.place, {column: item}).text(column, may_be_blank=True) for item in items]
