"""The marks that other tools put into data, and that change what a row or a turn means."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from .cells import as_number, is_blank

ROW, CONVERSATION, TURN = "row", "conversation", "turn"  # what a mark stands on
# Then the row or turn is not trained on; or that takes --drop_rejected_rows; or the row is a bad one.
LEAVE_OUT, ASK, REFUSE = "leave out", "ask", "refuse"


class Mark(NamedTuple):
    names: str  # of the columns, or of the message's keys
    on: str
    holds: Callable[[object], bool]
    effect: str
    meaning: str


def _among(*words: str) -> Callable[[object], bool]:
    return lambda value: isinstance(value, str | bool) and str(value).strip().lower() in words


def _is_given(value: object) -> bool:
    return bool(value) and not is_blank(value)


def _is_off(value: object) -> bool:
    return _among("false")(value) or as_number(value) == 0


def _is_on(value: object) -> bool:
    return _among("true")(value) or as_number(value) == 1


SWITCHES = "weight loss_weight train training trainable loss"
MEDIA = "image images audio video"
MARKS = [
    Mark("answer", ROW, _among("reject", "ignore"), ASK, "its label is not accepted, as Prodigy marks it"),
    Mark("label", CONVERSATION, _among("false"), LEAVE_OUT, "its answer is rated as bad"),
    Mark("kto_tag", CONVERSATION, _is_off, LEAVE_OUT, "its answer is rated as bad"),
    Mark("label", CONVERSATION, _is_off, ASK, "its answer may be rated as bad"),
    Mark(MEDIA, CONVERSATION, _is_given, REFUSE, "only text is supported"),
    Mark(MEDIA, TURN, _is_given, REFUSE, "only text is supported"),
    Mark(SWITCHES, TURN, _is_off, LEAVE_OUT, "it is no target"),
    Mark(SWITCHES, TURN, lambda value: not _is_on(value), REFUSE, "it should be 0 or 1"),
    Mark("masked", TURN, _is_on, LEAVE_OUT, "it is no target"),
    Mark("train_detail training_detail", TURN, _is_given, REFUSE, "a turn is trained on whole or not at all"),
]


def known(*places: str, but: Collection[str] = ()) -> dict[str, list[Mark]]:
    """The marks that may stand on these places, by name."""
    found: dict[str, list[Mark]] = {}
    for mark in MARKS:
        for name in mark.names.split() if mark.on in places else ():
            found.setdefault(name, []).append(mark)
    return {name: marks for name, marks in found.items() if name not in but}


def find(cells: Mapping[str, object], marks: Mapping[str, list[Mark]]) -> tuple[str, Mark] | None:
    """The first of `marks` that holds for these cells, with its name."""
    given = (name for name in marks if cells.get(name) is not None)
    return next(((name, mark) for name in given for mark in marks[name] if mark.holds(cells[name])), None)
