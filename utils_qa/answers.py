"""A row's gold answers, in any of the usual shapes, and where they are in the context."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from utils_common.data.cells import Row, as_number, is_blank, parsed
from utils_common.data.json_files import as_row

ANSWER_COLUMNS = ("answers", "answer", "answer_text")
DETECTED = "detected_answers"  # in MRQA's layout, those that are in the context


class Answer(NamedTuple):
    text: str
    start: int | None


def read_answers(row: Row) -> list[Answer] | None:
    """None if the row is unlabelled, and an empty list if its question has no answer."""
    if str(row.cells.get("is_impossible")).strip().lower() in ("true", "1"):
        return []
    column = next((name for name in ANSWER_COLUMNS if name in row.cells), None)
    detected = _detected(row)
    if column is None:
        return detected or None
    value = _unpack(row.cells[column], column)
    pairs: list[tuple[object, object]] = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            pairs.append((item, None if isinstance(value, list) else row.cells.get("answer_start")))
            continue
        cells = as_row(row.place, item).cells
        if "text" not in cells:
            raise row.bad(f"an answer needs a 'text' field, and this one has {', '.join(cells) or 'none'}")
        parts = cells["text"], cells.get("answer_start")
        texts, starts = (part if isinstance(part, list) else [part] for part in parts)
        pairs += zip(texts, starts + [None] * len(texts), strict=False)
    listed = [_answer(row, text, start) for text, start in pairs if not is_blank(text)]
    return detected + [answer for answer in listed if all(answer.text != one.text for one in detected)]


def _detected(row: Row) -> list[Answer]:
    """Read MRQA's answers. A span ends at its last character, and may differ in case or spacing."""
    items: Any = parsed(row.cells.get(DETECTED)) or ()
    match items:
        case {
            "text": list(texts),
            "char_spans": [{"start": list(), "end": list()}, *_] as spans,
        }:  # by columns
            pairs = ([*zip(one["start"], one["end"], strict=False)] for one in spans)
            items = [{"text": text, "char_spans": one} for text, one in zip(texts, pairs, strict=False)]
    found = []
    for item in items:
        match item:
            case {"text": str(text), "char_spans": [[int(start), int(last)], *_]}:
                spelt = row.text("context")[start : last + 1]
                is_it = "".join(spelt.casefold().split()) == "".join(text.casefold().split())
                found.append(_answer(row, spelt if is_it else text, start))
            case _:
                raise row.bad(f"each of {DETECTED!r} needs a `text` and `char_spans`, as in [[58, 61]]")
    return found


def _unpack(value: object, column: str) -> object:
    """A table's `answers` cell may hold a whole list or object, written as JSON or by pandas."""
    if column != "answers" or not isinstance(value, str) or not re.match(r"\s*(\{|\[\s*[]{\"'])", value):
        return value
    return parsed(value)


def _answer(row: Row, text: object, start: object) -> Answer:
    text, number = Row(row.place, {"answer": text}).text("answer"), as_number(start)
    if number is None and not is_blank(start):
        raise row.bad(f"answer_start should be a number, not {start!r}")
    spaces = len(text) - len(text.lstrip())
    return Answer(text.strip(), None if number is None else int(number) + spaces)


def exact_places(answer: Answer, context: str) -> tuple[int | None, int | None]:
    """Where the answer is if its offset counts characters, and if it counts UTF-16 units, as browsers do."""
    if answer.start is None or answer.start < 0:
        return None, None
    before = context[: answer.start].encode("utf-16-le")[: 2 * answer.start].decode("utf-16-le", "ignore")
    plain, utf16 = (at if context.startswith(answer.text, at) else None for at in (answer.start, len(before)))
    return plain, utf16


def locate(answer: Answer, context: str, counts_utf16: Callable[[], bool] = lambda: False) -> int | None:
    """The match at the answer's offset, or the nearest. With no offset, the first that is not inside a word.

    Where the offset fits in either unit, `counts_utf16` says which the rest of the data uses.
    """
    plain, utf16 = exact_places(answer, context)
    if utf16 is not None and utf16 != plain and (plain is None or counts_utf16()):
        return utf16
    if answer.start is None:
        whole = re.search(rf"(?<!\w){re.escape(answer.text)}(?!\w)", context)
        if whole:
            return whole.start()
    wanted = min(max(answer.start or 0, 0), len(context))
    matches = context.rfind(answer.text, 0, wanted + len(answer.text)), context.find(answer.text, wanted)
    return min((at for at in matches if at >= 0), key=lambda at: abs(at - wanted), default=None)
