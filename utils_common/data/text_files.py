"""Lines of a text file, the limits on them, and what happens to a bad row."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from fsspec.compression import compr

from ..display import CAVEAT
from ..errors import UserError

MAX_ROW_CHARACTERS = 10_000_000
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}


class BadRow(UserError):
    """A fault in one row, which --skip_bad_rows may pass over."""


@dataclass
class BadRows:
    """Use `with bad_rows:` around the work on one row."""

    skip: bool = False
    count: int = 0
    first: str = ""
    empty: int = 0  # rows with nothing in them, which are passed over
    unread: set[str] = field(default_factory=set)  # parts of a file that reach no row

    def report(self, error: BadRow) -> None:
        if not self.skip:
            raise UserError(f"{error} Mend it, or add --skip_bad_rows to go on without such rows.") from None
        self.count += 1
        self.first = self.first or str(error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, BadRow):
            self.report(error)
        return isinstance(error, BadRow)

    def summary(self) -> list[str]:
        return [f"{CAVEAT}Skipped {self.count:,} bad rows. The first: {self.first}"] if self.count else []


def unpacked_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)


def kind_of(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    unpack = compr[COMPRESSIONS.get(path.suffix.lower())]
    try:
        with path.open("rb") as raw, io.TextIOWrapper(unpack(raw, mode="rb"), encoding) as file:
            yield file
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from None
    except LookupError:
        raise UserError(f"--encoding: there is no encoding called {encoding}.") from None
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"{path} cannot be read: {error}") from None


def read_lines(path: Path, encoding: str, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Lines that end in \\n, however the file ends them. One longer than `limit` comes in parts."""
    with open_text(path, encoding) as file:
        line = file.readline(limit).removeprefix("\ufeff")
        if "\0" in line:  # UTF-16 with no byte-order mark is valid UTF-8
            raise UnicodeError
        while line:
            yield line
            line = file.readline(limit)


def read_whole_lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, encoding, MAX_ROW_CHARACTERS + 2), start=1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UserError(f"{path}, line {number}: a row may hold {MAX_ROW_CHARACTERS:,} characters.")
        yield line
