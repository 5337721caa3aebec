"""CSV and TSV, as spreadsheets, pandas and people write them."""

import csv
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..console import log
from ..errors import UserError
from .cells import Row, column_key
from .text_files import MAX_ROW_CHARACTERS, BadRow, BadRows, kind_of, open_text, read_whole_lines

HEADER_SEARCH_LINES = 20
WELL_QUOTED = re.compile(r'"(?:[^"]++|"")*+"|[^"]*+')

Records = Iterator[tuple[int, list[str] | BadRow]]  # each with the line that it starts on


@dataclass(frozen=True)
class Layout:
    """What the user, or a task, knows about a file. The reader works out the rest."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    column_names: tuple[str, ...] | None = None
    quotechar: str | None = None  # "" where quotes are just text
    sheet: str | None = None
    id_column: str | None = None
    kept_columns: tuple[str, ...] = ()  # they go into the prediction files
    ignored_marks: tuple[str, ...] = ()
    drops_rejected: bool = False

    @property
    def id_key(self) -> str:
        return column_key(self.id_column or "id")


def read_csv(path: Path, layout: Layout, known: Collection[str], bad_rows: BadRows) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(read_whole_lines(path, layout.encoding), HEADER_SEARCH_LINES))
    usual = "\t" if kind_of(path) in (".tsv", ".tab") else ","
    delimiters = [layout.delimiter] if layout.delimiter else list(dict.fromkeys(usual + ",;\t|"))
    if not any(line.strip() for line in top):
        return
    usual_quote = '"' if layout.quotechar is None else layout.quotechar
    split = functools.partial(_split, quotechar=usual_quote)
    if layout.column_names:
        names, start, spaced = [column_key(name) for name in layout.column_names], 0, False
        delimiter = max(delimiters, key=lambda d: sum(len(split(line, d)) == len(names) for line in top))
    else:
        header, delimiter = find_header(top, delimiters, known, usual_quote)
        names = [column_key(name) for name in split(top[header], delimiter)]
        start, spaced = header + 1, f"{delimiter} " in top[header]  # as typed by hand: `text, label`
        if any(line.strip(f"{delimiter} \n") for line in top[:header]):
            log.info(f"{path}: the header is line {header + 1}; what is above it is taken for a title.")
    names = checked_names(path, names)
    if kind_of(path) == ".txt" and len(names) == 1 and not layout.column_names and names[0] not in known:
        raise UserError(f"{path} seems to have no header. For a text on each line, give --column_names text.")

    def records(quotechar: str) -> Records:
        return _records(path, layout.encoding, start, delimiter, quotechar, spaced)

    quotechar = layout.quotechar
    if quotechar is None:
        is_in_doubt = delimiter == "\t" and _has_quotes(path, layout)
        quotechar = "" if is_in_doubt and not _uses_quoting(path, records, len(names)) else '"'
    yield from table_rows(path, names, records(quotechar), delimiter, bad_rows)


def checked_names(path: Path, names: list[str]) -> list[str]:
    while len(names) > 1 and not names[-1]:
        names.pop()
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise UserError(
            f"{path}: two columns are called {repeated[0]!r}. Rename one or, if the file has no header, "
            "give --column_names."
        )
    return names


def table_rows(
    path: Path, names: list[str], records: Records, delimiter: str, bad_rows: BadRows
) -> Iterator[Row]:
    # An index column, as pandas writes it, has no name.
    kept = {name: place for place, name in enumerate(names) if name and not name.startswith("unnamed:")}
    nameless = [place for place in range(1, len(names)) if place not in kept.values()]
    empty, file = 0, str(path)
    for number, (line, cells) in enumerate(records):
        if isinstance(cells, list) and _is_empty(cells) and not (len(names) == 1 and cells == [""]):
            empty += 1
            continue
        bad_rows.empty, empty = bad_rows.empty + empty, 0  # those at the file's end are no rows
        if isinstance(cells, BadRow):
            bad_rows.report(cells)
        elif fault := _misfit(names, cells, delimiter):
            bad_rows.report(BadRow(f"{file}, line {line}: {fault}"))
        else:
            row = {name: cells[place] for name, place in kept.items()}
            bad_rows.unread.update(f"column {n + 1}, which has no name" for n in nameless if cells[n].strip())
            yield Row(f"{file}, line {line}", row, number, line)


def _is_empty(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _misfit(names: list[str], cells: list[str], delimiter: str) -> str | None:
    if len(cells) < len(names) or (len(cells) > len(names) and not _is_empty(cells[len(names) :])):
        hint = f" Text that holds {delimiter!r} needs double quotes around it, or another --quotechar."
        is_cut = delimiter and len(cells) > len(names)
        return f"{len(cells)} cells where there are {len(names)} columns.{hint if is_cut else ''}"
    starts_alike = len(names) > 1 and cells[0].lstrip()[:1].casefold() == names[0][:1]  # a quick first look
    if starts_alike and all(column_key(cell[:200]) == name for cell, name in zip(cells, names, strict=False)):
        return "this repeats the header."
    return None


def _quoting(quotechar: str) -> dict:
    return {"quotechar": quotechar} if quotechar else {"quoting": csv.QUOTE_NONE}


def _split(line: str, delimiter: str, quotechar: str) -> list[str]:
    options = {"delimiter": delimiter, "skipinitialspace": delimiter != " ", **_quoting(quotechar)}
    return next(csv.reader([line.rstrip("\n")], **options), [])


def find_header(lines: list[str], delimiters: list[str], known: Collection, quotechar: str) -> tuple:
    """The header's index among the lines, and its delimiter."""

    def width(cells: list[str]) -> int:
        return max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)

    ratings = {}
    for delimiter in delimiters:
        widest = 0
        for number, line in enumerate(lines):
            cells = _split(line, delimiter, quotechar)
            if width(cells) <= widest:  # a title is narrower than its table, whatever its cells say
                continue
            is_first, widest = not widest, width(cells)
            below = csv.reader(lines[number + 1 :], delimiter=delimiter, **_quoting(quotechar))
            matches = [widest <= len(row) <= len(cells) for row in below if width(row)]
            fits = widest > 1 and 2 * sum(matches) > len(matches)
            names = len(set(map(column_key, cells)).intersection(known))
            if is_first or fits or (names > 1 and not matches):
                ratings[number, delimiter] = names, fits, -number, widest
    return max(ratings, key=ratings.__getitem__, default=(0, delimiters[0]))


def _records(path: Path, encoding: str, start: int, delimiter: str, quotechar: str, spaced: bool) -> Records:
    lines = islice(read_whole_lines(path, encoding), start, None)
    options = {"delimiter": delimiter, "skipinitialspace": spaced, **_quoting(quotechar)}
    reader = csv.reader(lines, strict=True, **options)
    while True:
        line = start + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            kind = "double " if quotechar == '"' else ""
            fault = (
                f"{path}, line {line}: a {kind}quote is not closed, or not doubled as {quotechar * 2} "
                f"({error}). If quotes are just text here, give --quotechar none."
            )
            if start + reader.line_num > line:  # it has swallowed other rows, so skipping would hide them
                raise UserError(fault) from None
            yield line, BadRow(fault)


def _has_quotes(path: Path, layout: Layout) -> bool:
    with open_text(path, layout.encoding) as file:
        return any('"' in part for part in iter(lambda: file.read(1 << 20), ""))


def _uses_quoting(path: Path, records: Callable[[str], Records], width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. GLUE, and most scripts, write quotes as they come."""

    def count(quotechar: str) -> tuple[int, int]:
        """The rows that do not fit the table, and all rows."""
        rows = (cells for _, cells in records(quotechar) if isinstance(cells, BadRow) or not _is_empty(cells))
        fits = Counter(isinstance(cells, list) and len(cells) == width for cells in rows)
        return fits[False], fits.total()

    def has_stray_quote(cells: list[str] | BadRow) -> bool:
        return isinstance(cells, BadRow) or any(
            '"' in one and not WELL_QUOTED.fullmatch(one) for one in cells
        )

    stray = next((line for line, cells in records("") if has_stray_quote(cells)), None)
    if stray is None:
        return True
    try:  # what looks stray may open a cell with a line break in it
        (misfits, rows), (quoted_misfits, quoted_rows) = count(""), count('"')
    except UserError:
        return False
    if misfits == quoted_misfits and rows != quoted_rows:
        raise UserError(
            f"{path}, line {stray}: quotes may join these lines into one row, or be just text. Say which, "
            "with --quotechar '\"' or --quotechar none."
        )
    return quoted_misfits < misfits
