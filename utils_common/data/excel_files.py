"""A sheet of an .xlsx workbook, read as the table that it would be exported as."""

import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from .. import private
from ..errors import UserError
from .cells import Formatted, Row, column_key
from .csv_files import HEADER_SEARCH_LINES, Layout, checked_names, find_header, table_rows
from .excel_formats import as_shown
from .text_files import BadRows

MAX_UNPACKED_BYTES = 1_000_000_000  # its texts are held in memory
MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def read_excel(path: Path, layout: Layout, known: Collection[str], bad_rows: BadRows) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(
                    f"{path}: a workbook may hold {MAX_UNPACKED_BYTES:,} bytes unpacked. Use CSV."
                )
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise UserError(f"Cannot read {path} as a workbook: {error}") from None
    with closing(book):
        sheet = book[_sheet_name(path, book, layout.sheet)]
        lines = _unmerged(_lines(sheet), sheet)
        top = list(islice(lines, HEADER_SEARCH_LINES))
        padded = _padded(top, max(map(len, top), default=0))
        written = ["\t".join(" ".join(cell.split()) for cell in cells) for cells in padded]
        start = 0 if layout.column_names or not top else find_header(written, ["\t"], known, "")[0] + 1
        names = checked_names(path, [column_key(name) for name in layout.column_names or top[start - 1]])
        records = enumerate(_padded(chain(top[start:], lines), len(names)), start=start + 1)
        yield from table_rows(path, names, records, "", bad_rows)


def _lines(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the table short
    return ([_text(cell) for cell in cells] for cells in sheet.iter_rows())


def _text(cell: Any) -> str:
    if cell.value is None or isinstance(cell.value, str):
        return unescape(cell.value or "").replace("\r\n", "\n")
    shown, bare = as_shown(cell.value, cell.number_format), as_shown(cell.value, "General") or str(cell.value)
    text = Formatted(shown or bare)
    text.bare = bare
    if shown is None:
        text.fault = (
            f"the cell {cell.coordinate} holds {bare}, and what its format {cell.number_format!r} shows of "
            "that is not certain. Give it the format Text or yyyy-mm-dd, or save the sheet as CSV"
        )
    return text


def _unmerged(lines: Iterator[list[str]], sheet: Any) -> Iterator[list[str]]:
    """A merged cell has its value in its first row only. Give it to each of its other rows."""
    ranges = (range_boundaries(found.decode()) for found in MERGED.findall(private.sheet_source(sheet)))
    last_rows = {(top, left - 1): bottom for left, top, _, bottom in ranges}
    above: dict[int, tuple[str, int]] = {}  # for a column, the merged value and its last row
    for number, cells in enumerate(lines, start=1):
        above = {column: merged for column, merged in above.items() if merged[1] >= number}
        for column, (value, _) in above.items() if any(cells) else ():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value
        above |= {n: (cell, last_rows[number, n]) for n, cell in enumerate(cells) if (number, n) in last_rows}
        yield cells


def _padded(lines: Iterable[list[str]], width: int) -> Iterator[list[str]]:
    return (cells + [""] * (width - len(cells)) for cells in lines)


def _sheet_name(path: Path, book: openpyxl.Workbook, asked: str | None) -> str:
    filled = [sheet.title for sheet in book.worksheets if any(any(cells) for cells in _lines(sheet))]
    if not filled:
        raise UserError(f"{path} has no rows.")
    if asked in filled or (asked is None and len(filled) == 1):
        return asked or filled[0]
    raise UserError(f"{path} has the sheets {', '.join(filled)}. Say which to read, with --sheet_name.")
