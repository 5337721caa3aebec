"""Each split as a table of questions, checked against their contexts."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import datasets

from utils_common import TrainingArguments, UserError
from utils_common.cache import Cache
from utils_common.data import user_columns
from utils_common.data.account import Account
from utils_common.data.cells import Row, column_key, is_blank
from utils_common.data.json_files import as_row
from utils_common.data.sources import Source
from utils_common.data.splits import row_key
from utils_common.data.text_files import BadRows
from utils_common.display import printable
from utils_common.flags import ModelArguments
from utils_common.task import splits
from utils_common.task.rows import COMMON_COLUMNS, COUNT, KEPT, LINE, TEXT

from .answers import ANSWER_COLUMNS, DETECTED, exact_places, locate, read_answers
from .flags import QaDataArguments

COLUMNS = ("id", "title", "question", "context", "answer_start", *ANSWER_COLUMNS)
NOT_INHERITED = {
    "paragraphs",
    "qas",
    "id",
    "qid",
    "question",
    "answer_start",
    "is_impossible",
    DETECTED,
    *ANSWER_COLUMNS,
}
ARTICLE = "article in the file"
FEATURES = datasets.Features(
    question=TEXT,
    context=TEXT,
    answers=datasets.List(TEXT),  # None if the row is unlabelled
    answer_starts=datasets.List(COUNT),  # -1 for an answer that is not in the context
    **{ARTICLE: TEXT, **COMMON_COLUMNS},
)
OURS = {name: name for name in FEATURES}  # each is made from the file's column of that name


def read_questions(
    data_args: QaDataArguments, model_args: ModelArguments, args: TrainingArguments, cache: Cache
) -> splits.Tables:
    """Read each split. Questions on one context are held out together."""
    negatives = data_args.version_2_with_negative
    tables = splits.read_tables(read_rows, FEATURES, data_args, model_args, args, cache, negatives=negatives)
    if "test" in tables:
        tables["test"] = splits.labelled_or_not(tables["test"], "answers", "answer_starts")
    strata, contexts = splits.each("answers", bool), splits.each("context", row_key)
    return splits.choose_rows(tables, row_keys, strata, data_args, args, groups=contexts)


def row_keys(table: datasets.Dataset) -> list[str]:
    return [row_key(*pair) for pair in zip(table["question"], table["context"], strict=True)]


def read_rows(
    notes: list[str], source: Source, split: str, negatives: bool, skip: bool, limit: int | None = None
) -> Iterator[dict[str, object]]:
    account = Account(source, bad_rows := BadRows(skip), is_test=split == "test")
    counts = account.events
    places: dict[str, str] = {}
    counts_utf16 = functools.cache(lambda: _counts_utf16(source))
    used = ("title", "question", "context", "answer_start", "is_impossible", DETECTED, *ANSWER_COLUMNS)
    for row in account.rows(_flat_rows(source, bad_rows), used):
        with bad_rows:
            if not places and not {"question", "context"} <= row.cells.keys() and not skip:
                raise UserError(
                    f"{row.place}: QA data needs a `question` and a `context`, and this has "
                    f"{_keys(row.cells)}. Nested, they are `paragraphs`, each with a `context` and `qas`, "
                    "each with a `question` and `answers`. If a table has no header, give --column_names."
                )
            is_mrqa = "qid" in row.cells and (DETECTED in row.cells or "context_tokens" in row.cells)
            account.used.add(id_column := column_key(source.layout.id_column or ("qid" if is_mrqa else "id")))
            name = row.id_in(id_column)
            row = replace(row, place=f"{row.place} (id {printable(name)})")
            if name in places:
                raise row.bad(f"this id is already taken, by {places[name]}")
            question: dict = {"question": row.text("question").strip(), "context": row.text("context")}
            question |= _checked_answers(row, question["context"], split, negatives, counts, counts_utf16)
            places[name] = row.place.removeprefix(f"{source.name}, ").rpartition(" (id")[0]
            question |= {
                "id": name,
                LINE: row.line_or_place,
                ARTICLE: _article(row),
                KEPT: row.kept,
            }
            yield question | {user_columns.PACKED: user_columns.pack(row, OURS)}
        if len(places) == limit:
            break
    counts["empty rows get no prediction"] = bad_rows.empty if split == "test" else 0
    notes += account.summary()


def _keys(cells: dict) -> str:
    """Such as `title, data [text, id]`, with the keys of each list's first object."""
    inner = {name: one[0] for name, one in cells.items() if isinstance(one, list) and one}
    nested = {name: f" [{_keys(one)}]" for name, one in inner.items() if isinstance(one, dict)}
    return ", ".join(printable(name[:40]) + nested.get(name, "") for name in list(cells)[:30])


def _article(row: Row) -> str | None:
    """Its title or, in SQuAD's layout, the record that holds its paragraph."""
    if not is_blank(title := row.cells.get("title")):
        return str(title)
    return row.place.rpartition(", paragraph ")[0] or None


def _checked_answers(
    row: Row, context: str, split: str, negatives: bool, counts: Counter[str], counts_utf16: Callable
) -> dict[str, object]:
    answers = read_answers(row)
    if split == "test" and (answers is None or not (answers or negatives)):
        return {"answers": None, "answer_starts": None}
    if answers is None:
        raise row.bad("there is no `answers` or `answer` (questions with no labels go in --test_file)")
    if not answers and not negatives:
        raise row.bad("this question has no answer, which needs --version_2_with_negative")
    if split == "train" and row.cells.get(
        DETECTED
    ):  # the others are aliases, which need not be in the context
        answers = [answer for answer in answers if answer.start is not None]
    starts = [locate(answer, context, counts_utf16) for answer in answers]
    for answer, start in zip(answers, starts, strict=True):
        if start is None and split == "train":
            raise row.bad(f"the answer {answer.text[:80]!r} is not in the context")
        counts["answers are not in their context, and no span can match them exactly"] += start is None
        if start is not None and answer.start not in (None, start):
            if start in exact_places(answer, context):
                counts["answer offsets count UTF-16 units, and were converted"] += 1
            else:
                counts["answer offsets were wrong, and moved to the nearest match"] += 1
    texts = [answer.text for answer in answers]
    return {"answers": texts, "answer_starts": [-1 if start is None else start for start in starts]}


def _counts_utf16(source: Source) -> bool:
    """Whether more of the offsets fit only as UTF-16 units than only as characters."""
    lead, bad_rows = 0, BadRows(skip=True)
    for row in _flat_rows(source, bad_rows):
        with bad_rows:
            for answer in read_answers(row) or ():
                plain, utf16 = exact_places(answer, row.text("context"))
                lead += (plain is None) - (utf16 is None)
    return lead > 0


def _flat_rows(source: Source, bad_rows: BadRows) -> Iterator[Row]:
    """One row a question, also from SQuAD's articles and paragraphs."""

    def children(parent: Row, column: str, noun: str) -> Iterator[Row]:
        with bad_rows:
            if not isinstance(parent.cells[column], list):
                raise parent.bad(f"{column!r} should be a list")
            for number, child in enumerate(parent.cells[column], start=1):
                with bad_rows:
                    yield replace(as_row(f"{parent.place}, {noun} {number}", child), file=parent.file)

    numbers = itertools.count()
    for row in source.rows(COLUMNS, bad_rows):
        if row.cells.keys() == {"header"}:  # MRQA's
            bad_rows.unread.add("the header line")
            continue
        for paragraph in children(row, "paragraphs", "paragraph") if "paragraphs" in row.cells else [row]:
            if "qas" not in paragraph.cells:
                yield paragraph if paragraph is row else replace(paragraph, number=next(numbers))
                continue
            # A question inherits its paragraph's context, and fields such as its article's title.
            above = (row.cells | paragraph.cells).items()
            shared = {name: value for name, value in above if name not in NOT_INHERITED}
            for question in children(paragraph, "qas", "question"):
                yield replace(question, cells=shared | question.cells, number=next(numbers))
