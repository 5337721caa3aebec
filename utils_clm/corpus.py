"""A split's text, as pieces that are small enough to tokenise and the same with or without streaming.

A row is a line of a text file, or a row of a table.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import datasets

from utils_common import TrainingArguments, UserError
from utils_common.cache import Cache
from utils_common.console import log
from utils_common.data import sources, user_columns
from utils_common.data.cells import column_key
from utils_common.data.sources import Source
from utils_common.data.text_files import BadRows
from utils_common.flags import ModelArguments

from .flags import ClmDataArguments

PIECE_CHARACTERS = 1 << 16
MOST_HELD_FROM_A_STREAM = 1000
ROWS_THAT_DECIDE = 1000  # whether a table holds lines
TEXT_COLUMNS = ("text", "content", "document", "body")
OTHER_COLUMNS = ("id", "idx", "index")
SURVEY = datasets.Features(rows=datasets.Value("int64"), columns=datasets.List(datasets.Value("string")))


class Piece(NamedTuple):
    text: str
    rows: int  # how many rows start in it
    first: bool  # of its document
    last: bool
    others: str = "{}"  # the row's other columns, packed

    def as_row(self) -> dict[str, object]:
        return dict(zip((*self._fields[:-1], user_columns.PACKED), self, strict=True))


@dataclass(frozen=True)
class Corpus:
    source: Source
    column: str | None  # None for text files
    keep_linebreaks: bool
    skip_bad_rows: bool
    start: int = 0
    stop: int | None = None
    other_columns: tuple[str, ...] = ()  # of a local table, in any of its rows
    rows_are_documents: bool = False  # or else they are the lines of one text

    @property
    def size(self) -> int | None:
        """In rows. A stream from the hub may not say."""
        return None if self.stop is None else self.stop - self.start

    def pieces(self, bad_rows: BadRows | None = None) -> Iterator[Piece]:
        if self.column is None:
            return self._joined(self._chosen_lines())
        documents = islice(self._documents(bad_rows or BadRows(self.skip_bad_rows)), self.start, self.stop)
        if not self.rows_are_documents:
            return self._joined([((_as_line(text), 1) for text, _ in documents)])
        return (piece._replace(others=others) for text, others in documents for piece in _cut([(text, 1)]))

    def _documents(self, bad_rows: BadRows) -> Iterator[tuple[str, str]]:
        ours = {"text": self.column, "rows": None, "first": None, "last": None}
        for row in self.source.rows([str(self.column)], bad_rows):
            with bad_rows:
                text = row.text(str(self.column), may_be_blank=True)
                if len(text) > PIECE_CHARACTERS:  # or each of its pieces would carry the whole of it
                    row.cells[str(self.column)] = None
                yield text, user_columns.pack(row, ours)

    def _chosen_lines(self) -> Iterator[Iterator[tuple[str, int]]]:
        """For each text file, the parts of its lines, each with how many rows start in it."""
        started = 0

        def chosen(parts: Iterable[str]) -> Iterator[tuple[str, int]]:
            nonlocal started
            new_line = True
            for part in parts:
                started += new_line
                if self.stop is not None and started > self.stop:
                    return
                if started > self.start:
                    yield part, int(new_line)
                new_line = part.endswith("\n")

        return map(chosen, self.source.documents())

    def _joined(self, documents: Iterable[Iterable[tuple[str, int]]]) -> Iterator[Piece]:
        for document in documents:
            for piece in _cut(document):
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


def find_corpora(
    data_args: ClmDataArguments, model_args: ModelArguments, args: TrainingArguments, cache: Cache
) -> dict[str, Corpus]:
    """The training and validation text. Local files are read through once, to check and count them."""
    if args.do_predict:
        raise UserError("run_clm.py has no --do_predict. To score a test set, give it as --validation_file.")
    if args.do_train and data_args.streaming and args.max_steps <= 0 and not args.dry_run:
        raise UserError("Training with --streaming needs --max_steps, because a stream has no length.")
    dataset = (
        sources.open_dataset(data_args, model_args, data_args.streaming) if data_args.dataset_name else {}
    )
    found = {split: sources.find_source(split, data_args, dataset) for split in ("train", "validation")}
    holds_out = found["validation"] is None and data_args.validation_split_percentage > 0

    corpora = {}
    for split in sources.wanted_splits(args):
        source = found["train" if holds_out else split]
        if source is None:
            raise UserError(f"This run needs {split} data. Give --{split}_file or --dataset_name.")
        source.record(split, args)
        corpus = Corpus(
            source, _column(source, data_args), data_args.keep_linebreaks, data_args.skip_bad_rows
        )
        corpus = replace(corpus, rows_are_documents=_holds_documents(corpus, data_args.rows_are))
        corpus = _surveyed(corpus, cache)
        start, stop = 0, corpus.stop
        if holds_out:
            held = _held_out(corpus, data_args.validation_split_percentage)
            if not held and args.do_eval:
                raise UserError(
                    f"{source.name} has one row, too few to hold any out. Give --validation_file."
                )
            start, stop = (held, stop) if split == "train" else (0, held)
        if limit := data_args.max_train_samples if split == "train" else data_args.max_eval_samples:
            stop = min(start + limit, stop or start + limit)
        corpora[split] = replace(corpus, start=start, stop=stop)
        what = "lines" if corpus.column is None else f"rows (column: {corpus.column})"
        kind = "separate documents" if corpus.rows_are_documents else "the lines of one text"
        reading = "" if corpus.column is None else f", read as {kind} (--rows_are)"
        log.info(
            f"{split}: {what} {start + 1:,} to {f'{stop:,}' if stop else 'the end'} of {source.name}{reading}"
        )
    return corpora


def _column(source: Source, data_args: ClmDataArguments) -> str | None:
    if source.is_text:
        return None
    wanted = [column_key(data_args.text_column_name)] if data_args.text_column_name else list(TEXT_COLUMNS)
    row = next(source.rows([*wanted, *OTHER_COLUMNS], BadRows(data_args.skip_bad_rows)), None)
    if row is None:
        raise UserError(f"{source.name} has no rows.")
    options = [name for name in wanted if name in row.cells][:1]
    if not options and not data_args.text_column_name:
        options = [name for name in row.cells if name not in OTHER_COLUMNS]
    if len(options) != 1:
        raise UserError(
            f"{source.name} has the columns {', '.join(name[:40] for name in row.cells)}. Say which holds "
            "the text, with --text_column_name. If it has no header, give --column_names."
        )
    return options[0]


def _holds_documents(corpus: Corpus, rows_are: str) -> bool:
    """Rows that are single lines and keep their line break, as WikiText's do, were cut from one text."""
    if corpus.column is None or rows_are != "auto":
        return corpus.column is not None and rows_are == "documents"
    rows = islice(corpus.source.rows([corpus.column], BadRows(corpus.skip_bad_rows)), ROWS_THAT_DECIDE)
    texts = (text for row in rows if isinstance(text := row.cells.get(corpus.column), str) and text)
    return any(text.find("\n") != len(text) - 1 for text in texts)


def _held_out(corpus: Corpus, percentage: float) -> int:
    """A stream passes over its held-out rows at each start and on each rank, so they are few."""
    size, is_stream = corpus.stop, isinstance(corpus.source.dataset, datasets.IterableDataset)
    if size is None:  # only a stream that ends early is counted
        size = sum(1 for _ in islice(corpus.source.dataset, 2 * MOST_HELD_FROM_A_STREAM))
        if size == 2 * MOST_HELD_FROM_A_STREAM:
            return MOST_HELD_FROM_A_STREAM
    held = min(max(1, round(size * percentage / 100)), size - 1)
    return min(held, MOST_HELD_FROM_A_STREAM) if is_stream else held


def _surveyed(corpus: Corpus, cache: Cache) -> Corpus:
    """The corpus with its number of rows and its columns."""
    dataset = corpus.source.dataset
    if isinstance(dataset, datasets.IterableDataset):  # reading it through would mean downloading it all
        split = (dataset.info.splits or {}).get(str(dataset.split))
        return replace(corpus, stop=split.num_examples or None if split else None)
    survey = cache.rows(_survey, SURVEY, corpus=corpus)[0]
    if not survey["rows"]:
        raise UserError(f"{corpus.source.name} is empty.")
    return replace(corpus, stop=survey["rows"], other_columns=tuple(survey["columns"]))


def _survey(notes: list[str], corpus: Corpus) -> Iterator[dict[str, object]]:
    bad_rows, count, columns = BadRows(corpus.skip_bad_rows), 0, set[str]()
    for piece in corpus.pieces(bad_rows):
        count += piece.rows
        columns.update(user_columns.names_in([piece.others]))
    yield {"rows": count, "columns": sorted(columns)}
    notes += bad_rows.summary()
