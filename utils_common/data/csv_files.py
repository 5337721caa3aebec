"""CSV and TSV, as spreadsheets, pandas and people write them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..console import log
from ..errors import UserError
from .cells import Row, column_key
from .text_files import MAX_ROW_CHARACTERS, BadRow, BadRows, kind_of, read_whole_lines

HEADER_SEARCH_LINES = 20
WELL_QUOTED = re.compile(r'"(?:[^"]++|"")*+"|[^"]*+')


@dataclass(frozen=True)
class Layout:
    """What the user, or a task, knows about a file. The reader works out the rest."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    column_names: tuple[str, ...] | None = None
    quoted: bool | None = None


def read_csv(path: Path, layout: Layout, known: Collection[str], bad_rows: BadRows) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(read_whole_lines(path, layout.encoding), HEADER_SEARCH_LINES))
    usual = "\t" if kind_of(path) in (".tsv", ".tab") else ","
    delimiters = [layout.delimiter] if layout.delimiter else list(dict.fromkeys(usual + ",;\t|"))
    if not any(line.strip() for line in top):
        return
    if layout.column_names:
        names, start, spaced = [column_key(name) for name in layout.column_names], 0, False
        delimiter = max(delimiters, key=lambda d: sum(len(_split(line, d)) == len(names) for line in top))
    else:
        header, delimiter = _find_header(top, delimiters, known)
        names = [column_key(name) for name in _split(top[header], delimiter)]
        start, spaced = header + 1, f"{delimiter} " in top[header]  # as typed by hand: `text, label`
        if any(line.strip(f"{delimiter} \n") for line in top[:header]):
            log.info(f"{path}: the header is line {header + 1}; what is above it is taken for a title.")
    while len(names) > 1 and not names[-1]:
        names.pop()
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise UserError(
            f"{path}: two columns are called {repeated[0]!r}. Rename one or, if the file has no header, "
            "give --column_names."
        )

    def records(quoted: bool, bad_rows: BadRows) -> Iterator[tuple[int, list[str]]]:
        return _records(path, layout.encoding, start, bad_rows, delimiter, quoted, spaced)

    quoted = layout.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _uses_quoting(
            records(False, BadRows()), records(True, BadRows()), len(names)
        )
    for number, cells in records(quoted, bad_rows):
        place = f"{path}, line {number}"
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            hint = (
                f" Text that holds {delimiter!r} needs double quotes around it."
                if len(cells) > len(names)
                else ""
            )
            bad_rows.report(
                BadRow(f"{place}: {len(cells)} cells where there are {len(names)} columns.{hint}")
            )
        elif len(names) > 1 and all(column_key(a[:200]) == b for a, b in zip(cells, names, strict=False)):
            bad_rows.report(BadRow(f"{place}: this repeats the header."))
        else:
            # An index column, as pandas writes it, has no name.
            yield Row(
                place,
                {n: c for n, c in zip(names, cells, strict=False) if n and not n.startswith("unnamed:")},
            )


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _find_header(lines: list[str], delimiters: list[str], known: Collection[str]) -> tuple[int, str]:
    """The header's index among the lines, and its delimiter."""

    def rating(line: str, delimiter: str) -> tuple[int, int]:
        cells = [column_key(cell) for cell in _split(line, delimiter) if cell.strip()]
        return len(set(cells) & set(known)), len(cells)

    best = [max(delimiters, key=lambda delimiter: rating(line, delimiter)) for line in lines]
    ratings = [rating(line, delimiter) for line, delimiter in zip(lines, best, strict=True)]
    # A title has one cell or, if it happens to hold a comma, no known name; and none is above a header.
    candidates = [number for number, (names, _) in enumerate(ratings) if names >= 2]
    candidates += [number for number, (names, cells) in enumerate(ratings) if names or cells >= 2]
    candidates += [number for number, (_, cells) in enumerate(ratings) if cells] + [0]
    header = next((number for number in range(candidates[0]) if ratings[number][0]), candidates[0])
    return header, best[header]


def _records(
    path: Path, encoding: str, start: int, bad_rows: BadRows, delimiter: str, quoted: bool, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not empty, with the line that it starts on."""
    reader = csv.reader(
        islice(read_whole_lines(path, encoding), start, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    while True:
        number = start + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f'{path}, line {number}: a double quote is not closed, or not doubled as "" ({error}).'
            if start + reader.line_num > number:  # it has swallowed other rows, so skipping would hide them
                raise UserError(fault) from None
            bad_rows.report(BadRow(fault))
            continue
        if any(cell.strip() for cell in cells):
            yield number, cells


def _uses_quoting(
    literal: Iterator[tuple[int, list[str]]], quoted: Iterator[tuple[int, list[str]]], width: int
) -> bool:
    """Spreadsheets quote the cells of a TSV file. GLUE, and most scripts, write quotes as they come."""
    even, well_quoted = True, True
    for _, cells in literal:
        even &= len(cells) == width
        well_quoted &= all(WELL_QUOTED.fullmatch(cell) for cell in cells if '"' in cell)
    if even or well_quoted:
        return well_quoted
    try:  # uneven lines may be cells with line breaks in them
        return all(len(cells) == width for _, cells in quoted)
    except UserError:
        return False
