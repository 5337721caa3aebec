"""fastText's lines: a text, with a word such as `__label__good` for each of its labels."""

import re
from collections.abc import Iterator
from pathlib import Path

from .cells import Row
from .text_files import read_lines, read_whole_lines

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def is_fasttext(path: Path, encoding: str) -> bool:
    first = next((line for line in read_lines(path, encoding) if line.strip()), "")
    return bool(LABEL.match(first.lstrip()) or ("\t" not in first and LABEL.search(first)))  # not in a header


def read_fasttext(path: Path, encoding: str) -> Iterator[Row]:
    """If any line has several labels, each row's `label` is a list."""
    has_lists = any(len(LABEL.findall(line)) > 1 for line in read_whole_lines(path, encoding))
    lines = ((at, line) for at, line in enumerate(read_whole_lines(path, encoding), 1) if line.strip())
    for number, (at, line) in enumerate(lines):
        labels = LABEL.findall(line)
        label = labels if has_lists else next(iter(labels), None)
        yield Row(f"{path}, line {at}", {"text": LABEL.sub("", line).strip(), "label": label}, number, at)
