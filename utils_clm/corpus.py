"""A split's text, as pieces that are small enough to tokenise and the same with or without streaming.

A row is a line of a text file, or a row of a table.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from utils_common.data import user_columns
from utils_common.data.account import Account
from utils_common.data.cells import Row, as_name, is_blank
from utils_common.data.sources import Source
from utils_common.data.splits import row_key
from utils_common.data.text_files import BadRows

from .packing import DOCUMENT

PIECE_CHARACTERS = 1 << 16


class Record(NamedTuple):
    """What the report needs of a document or a conversation."""

    number: int
    key: str | None  # the same for its copies
    names: dict  # its id and its line, or its file
    kept: str | None = None


class Piece(NamedTuple):
    text: str
    rows: int  # how many rows start in it
    first: bool  # of its document
    last: bool
    others: str = "{}"  # the row's other columns, packed
    document: int = 0  # its number in the split

    def as_row(self) -> dict[str, object]:
        return dict(zip((*self._fields[:-2], user_columns.PACKED, DOCUMENT), self, strict=True))


@dataclass(frozen=True)
class Corpus:
    source: Source
    column: str | None  # None for text files
    keep_linebreaks: bool
    skip_bad_rows: bool
    start: int = 0
    stop: int | None = None
    other_columns: Sequence[str] = ()  # of a local table, in any of its rows
    rows_are_documents: bool = False  # or else they are the lines of one text

    @property
    def size(self) -> int | None:
        """In rows. A stream from the hub may not say."""
        return None if self.stop is None else self.stop - self.start

    def __str__(self) -> str:
        kind = "separate documents" if self.rows_are_documents else "the lines of one text"
        return "lines" if self.column is None else f"rows (column: {self.column}; read as {kind})"

    def survey(self, account: Account) -> dict[str, object]:
        count, columns = 0, set[str]()
        for piece in self.pieces(account):
            count += piece.rows
            columns.update(user_columns.names_in([piece.others]))
        return {"stop": count, "other_columns": sorted(columns)}

    def row_keys(self) -> Iterator[str]:
        """Of each row that has any text."""
        account = Account(self.source, BadRows(self.skip_bad_rows))
        if self.column is None:
            texts = (part for lines in self._chosen_lines(account) for part, _ in lines)
        else:
            documents = islice(self._documents(account), self.start, self.stop)
            texts = (text for text, *_ in documents)
        return (row_key(text) for text in texts if text.strip())

    def records(self) -> Iterator[Record]:
        """One for each document: a row, a text file, or a whole table of lines."""
        if not self.rows_are_documents:
            names = map(str, self.source.paths) if self.column is None else [self.source.name]
            yield from (Record(n, None, {"id": str(n), "file": name}) for n, name in enumerate(names))
            return
        documents = self._documents(Account(self.source, BadRows(self.skip_bad_rows)))
        for number, (text, _, row) in enumerate(islice(documents, self.start, self.stop)):
            name = row.cells.get(self.source.layout.id_key)
            name = str(row.number) if is_blank(name) else as_name(name)
            yield Record(number, row_key(text), {"id": name, "line": row.line_or_place}, row.kept)

    def pieces(self, account: Account | None = None) -> Iterator[Piece]:
        account = account or Account(self.source, BadRows(self.skip_bad_rows))
        if self.column is None:
            return self._joined(self._chosen_lines(account))
        documents = islice(self._documents(account), self.start, self.stop)
        if not self.rows_are_documents:
            return self._joined([((_as_line(text), 1) for text, *_ in documents)])
        return (
            piece._replace(others=others, document=number)
            for number, (text, others, _) in enumerate(documents)
            for piece in _cut([(text, 1)])
        )

    def _documents(self, account: Account) -> Iterator[tuple[str, str, Row]]:
        ours = {"text": self.column, "rows": None, "first": None, "last": None}
        for row in account.rows(self.source.rows([str(self.column)], account.bad_rows), [self.column, "id"]):
            with account.bad_rows:
                text = row.text(str(self.column), may_be_blank=True)
                yield text, user_columns.pack(row, ours), row

    def _chosen_lines(self, account: Account) -> Iterator[Iterator[tuple[str, int]]]:
        """For each text file, the parts of its lines, each with how many rows start in it."""
        started = 0

        def chosen(file: str, parts: Iterable[str]) -> Iterator[tuple[str, int]]:
            nonlocal started
            new_line = True
            for part in parts:
                started += new_line
                if self.stop is not None and started > self.stop:
                    return
                account.files[file] += new_line
                if started > self.start:
                    yield part, int(new_line)
                new_line = part.endswith("\n")

        return map(chosen, map(str, self.source.paths), self.source.documents())

    def _joined(self, documents: Iterable[Iterable[tuple[str, int]]]) -> Iterator[Piece]:
        for number, document in enumerate(documents):
            for piece in (one._replace(document=number) for one in _cut(document)):
                yield piece if self.keep_linebreaks else piece._replace(text=piece.text.replace("\n", " "))


def _as_line(text: str) -> str:
    """An empty row adds nothing, here as among documents."""
    return text if not text or text.endswith("\n") else f"{text}\n"


def _cut(parts: Iterable[tuple[str, int]]) -> Iterator[Piece]:
    """Join one document's parts and cut them at line ends or, in a very long line, before a space."""
    text, rows, first = "", 0, True
    for part, new_rows in parts:
        text, rows, done = text + part, rows + new_rows, 0
        while len(text) - done > PIECE_CHARACTERS:
            window = text[done : done + PIECE_CHARACTERS]
            size = window.rfind("\n") + 1 or max(window.rfind(" "), 0) or len(window)
            yield Piece(window[:size], rows, first, last=False)
            rows, first, done = 0, False, done + size
        text = text[done:]
    if text or rows:
        yield Piece(text, rows, first, last=True)
