"""The account of one split's input: each file, column and mark is used, or is named in the log."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from ..display import CAVEAT, first_few
from ..errors import UserError
from . import marks
from .cells import Formatted, Row, column_key, is_blank
from .sources import Source
from .text_files import BadRows

MOST_NAMES = 100


class Account:
    """Pass a source's rows through `rows`, and add `summary` to the notes that are logged."""

    def __init__(self, source: Source, bad_rows: BadRows, is_test: bool = False) -> None:
        self.source, self.bad_rows, self.is_test = source, bad_rows, is_test
        self.files = Counter({str(path): 0 for path in source.paths})
        self.columns: dict[str, object] = {}
        self.used: set[str | None] = set()  # columns
        self.events = Counter[str]()  # how many rows each thing happened to
        self.left_out = Counter[str]()  # by the reason

    def rows(self, rows: Iterable[Row], used: Collection[str | None], *places: str) -> Iterator[Row]:
        """Count the rows, and act on their marks. A column that the task has `used` is no mark."""
        self.used.update(used)
        watched = marks.known(
            marks.ROW, *places, but={*self.source.layout.ignored_marks, *filter(None, used)}
        )
        id_column = column_key(self.source.layout.id_column or "")
        for row in rows:
            self.files[row.file] += 1
            self.columns.update(row.cells)
            found = None if watched.keys().isdisjoint(row.cells) else marks.find(row.cells, watched)
            if found:
                self._act_on(row, *found)
            else:
                if id_column and is_blank(row.cells.get(id_column)):
                    self.events[f"rows have no {id_column!r}, so their id is their number"] += 1
                row.kept = _kept_of(row, self.source)
                yield row

    def _act_on(self, row: Row, name: str, mark: marks.Mark) -> None:
        cause = f"{name!r} is {str(row.cells[name])[:20]!r}"
        otherwise = f"If that column means something else, add --ignore_marks {name}"
        self.used.add(name)
        if mark.effect == marks.REFUSE:
            self.bad_rows.report(row.bad(f"{cause}, and {mark.meaning}. {otherwise}"))
        elif mark.effect == marks.ASK and not self.source.layout.drops_rejected:
            raise UserError(
                f"{row.place}: the column {cause}, so {mark.meaning}. To leave out such rows, add "
                f"--drop_rejected_rows. {otherwise}."
            )
        else:
            self.left_out[f"{cause} and so {mark.meaning}"] += 1

    def summary(self) -> list[str]:
        name, layout = self.source.name, self.source.layout
        asked = [column_key(one) for one in (layout.id_column, *layout.kept_columns) if one]
        lines = [
            f"Read {rows:,} rows of {file}" for file, rows in self.files.items() if file not in ("", name)
        ]
        if (absent := [one for one in asked if one not in self.columns]) and self.columns:
            lines.append(
                f"{name} has no column {first_few(absent)} for --id_column_name or --keep_columns, only "
                f"{first_few(list(self.columns), MOST_NAMES)}."
            )
            if self.is_test:
                raise UserError(lines[-1])
        if unused := [one for one in self.columns if one not in {*self.used, *asked}]:
            shown = first_few([one[:60] for one in unused], MOST_NAMES)
            lines.append(f"{name}: columns that are not used, unless your script takes them: {shown}")
        if self.bad_rows.unread:
            lines.append(f"{name}: not used: {first_few(sorted(self.bad_rows.unread), MOST_NAMES)}")
        lines += [f"{name}: {count:,} {what}." for what, count in self.events.items() if count]
        lines += [
            f"{CAVEAT}{name}: {count:,} rows are left out, as {why}." for why, count in self.left_out.items()
        ]
        return lines + self.bad_rows.summary()


def _kept_of(row: Row, source: Source) -> str | None:
    """The row's --keep_columns, and its file if there are several."""
    keys = {name: column_key(name) for name in source.layout.kept_columns}
    kept = {
        name: row.text(key) if isinstance(row.cells.get(key), Formatted) else row.cells.get(key)
        for name, key in keys.items()
    }
    kept = with_kept({"file": row.file}, kept) if len(source.paths) > 1 else kept
    return json.dumps(kept, default=str) if kept else None


def with_kept(record: dict, kept: str | Mapping | None) -> dict:
    """Add the kept columns to a record. One with a name that is taken gets `file_` in front."""
    record = dict(record)
    for name, value in (json.loads(kept) if isinstance(kept, str) else kept or {}).items():
        while name in record:
            name = f"file_{name}"
        record[name] = value
    return record
