"""JSON Lines, and JSON in the layouts that SQuAD, `datasets` and pandas write."""

import json
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

from ..errors import UserError
from .cells import Row, column_key
from .text_files import BadRow, BadRows, kind_of, open_text, read_lines, read_whole_lines

MAX_NESTING = 50
MAX_WHOLE_CHARACTERS = 500_000_000  # once parsed, that takes several GB on every node


def read_json(path: Path, encoding: str, bad_rows: BadRows) -> Iterator[Row]:
    if _has_a_row_a_line(path, encoding):
        lines = ((at, line) for at, line in enumerate(read_whole_lines(path, encoding), 1) if line.strip())
        for number, (at, line) in enumerate(lines):
            with bad_rows:
                yield as_row(f"{path}, line {at}", _parse(line, path, at), number, at)
        return
    text = _read_whole(path, encoding)
    try:
        records = _records(_parse(text, path, 1), bad_rows.unread) if text.strip() else []
    except BadRow as error:  # the whole file is one value, so there is nothing to skip to
        raise UserError(str(error)) from None
    for number, record in enumerate(records):
        with bad_rows:
            yield as_row(f"{path}, record {number + 1}", record, number)


def _read_whole(path: Path, encoding: str) -> str:
    """It is measured first, so that a refusal takes no memory, however well the file was compressed."""
    with open_text(path, encoding) as file:
        sizes = accumulate(len(part) for part in iter(lambda: file.read(1 << 20), ""))
        if any(size > MAX_WHOLE_CHARACTERS for size in sizes):
            raise UserError(
                f"{path}: a JSON file that is one value may hold {MAX_WHOLE_CHARACTERS:,} characters. "
                "Save it as JSON Lines, with a row on each line."
            )
        file.seek(0)
        return file.read().removeprefix("\ufeff")


def as_row(place: str, record: object, number: int = 0, line: int | None = None) -> Row:
    if not isinstance(record, dict):
        raise BadRow(f"{place}: a row must be a JSON object with named fields.")
    cells = {column_key(name): value for name, value in record.items()}
    if len(cells) < len(record):
        raise BadRow(f"{place}: two of its fields differ only in case or spacing ({', '.join(record)}).")
    return Row(place, cells, number, line)


def _has_a_row_a_line(path: Path, encoding: str) -> bool:
    """Files of either layout come with either suffix, so the first two lines decide."""
    lines = list(islice((line.strip() for line in read_lines(path, encoding) if line.strip()), 2))
    if not lines or lines[0].startswith("[") or lines[0] == "{":
        return False
    if kind_of(path) != ".json":
        return True
    return len(lines) == 2 and all(line.startswith("{") for line in lines) and lines[0].endswith("}")


def _parse(text: str, path: Path, first_line: int) -> object:
    too_deep = BadRow(f"{path}, line {first_line}: JSON may be nested {MAX_NESTING} levels deep, no more.")
    try:
        value = json.loads(text.rstrip())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise BadRow(f"{path}, line {line}: this is not valid JSON ({cause}).") from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return value
    raise too_deep


def _records(value: object, unread: set[str]) -> list:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    data = as_row("", value).cells.get("data")
    if isinstance(data, list) and isinstance(value.get("columns"), list):  # pandas, orient="split"
        return [dict(zip(value["columns"], row, strict=False)) for row in data]
    if isinstance(data, list):
        unread.update(f"the key {key!r}" for key in value if column_key(key) != "data")
        return data
    columns = list(value.values())
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        if all(key.isdigit() for key in value):  # pandas, orient="index"
            return columns
        return [{name: column[key] for name, column in value.items()} for key in columns[0]]  # its default
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        if len(columns) == 1 and all(isinstance(item, dict) for item in columns[0]):  # {"rows": [...]}
            return columns[0]
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]
