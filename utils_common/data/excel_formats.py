"""A spreadsheet's number or date, as its format shows it."""

import re
from datetime import date, time
from decimal import ROUND_HALF_UP, Context, Decimal

LITERAL = r'(?:"[^"]*"|\\.|[ $€£¥+-])*'
NUMBER = re.compile(rf"({LITERAL})(#,##)?(0+)(?:\.(0+))?(%?)({LITERAL})")
DATE_PART = re.compile(r"y+|m+|d+|h+|s+|\\?[-/.:, ]|(.)")
DATE_FIELDS = {"yyyy": "%Y", "yy": "%y", "mm": "%m", "dd": "%d", "hh": "%H", "ss": "%S"}
BY_REGION = ("mm-dd-yy", "m/d/yy h:mm")  # the usual date formats, which each computer shows in its own way


def as_shown(value: object, form: str) -> str | None:
    """None where the format is not a plain one, or depends on the reader's language or region."""
    if isinstance(value, bool | str):
        return str(value)
    if isinstance(value, int | float):
        return _number(value, form)
    is_date = isinstance(value, date | time) and form not in BY_REGION
    return _date(value, form.lower().removesuffix(";@")) if is_date else None  # type: ignore[arg-type]


def _number(value: float, form: str) -> str | None:
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # as many as a sheet keeps
    if form.lower() in ("general", "@"):
        return digits
    # An underscore leaves the room of the character after it.
    if not (found := NUMBER.fullmatch(re.sub("_.", "", form))):
        return None
    before, grouping, whole, decimals, percent, after = found.groups("")
    exact = Decimal(digits) * (100 if percent else 1)
    rounded = exact.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP, Context(prec=400))
    left, point, right = f"{abs(rounded):{',' if grouping else ''}f}".partition(".")
    before, after = (re.sub(r'"([^"]*)"|\\(.)', r"\1\2", text) for text in (before, after))
    return f"{'-' * (rounded < 0)}{before}{left.zfill(len(whole))}{point}{right}{percent}{after}"


def _date(value: date | time, form: str) -> str | None:
    shown = ""
    for found in DATE_PART.finditer(form):
        part = found[0]
        field = DATE_FIELDS.get(part * 2 if len(part) == 1 else part)
        if found[1] or (part.isalpha() and not field):
            return None
        is_by_a_clock = re.search(r"h\W*$", form[: found.start()]) or re.match(r"\W*s", form[found.end() :])
        text = value.strftime("%M" if field == "%m" and is_by_a_clock else field) if field else part[-1]
        shown += text.removeprefix("0") if len(part) == 1 and part != "y" else text
    return shown
