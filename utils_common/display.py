"""Numbers and users' texts, as they are safe to print."""

import re
from collections.abc import Sequence

CAVEAT = "Caveat: "  # starts a note on something that weakens the scores
# What a terminal acts on, and what reorders or breaks a line.
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """For a user's label or id. Its line breaks are escaped too, or it could forge a line of the log."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def first_few(names: Sequence[str], count: int = 12) -> str:
    return printable(", ".join([*names[:count], "..."] if len(names) > count else names))
