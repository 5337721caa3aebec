"""TensorBoard: one writer, under the output folder, for training, evaluation and prediction alike."""

import os
import re
import textwrap
import time
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from ..arguments import TrainingArguments
from ..distributed import ranks
from ..storage import files, lock, owned

CELL_WIDTH = 60
PUNCTUATION = r"[!-/:-@\[-`{-~]"
EVENTS = "events.out.tfevents"


def tag_of(key: str) -> str:
    section, _, name = key.partition("_")
    if section not in ("eval", "predict", "test"):
        return f"train/{key}"
    return f"{section}/{name}"


def as_text(value: object) -> str:
    """Escape all that Markdown or HTML could act on. Long lines would squeeze the other columns."""
    lines = textwrap.wrap(str(value), CELL_WIDTH)
    return "<br>".join(re.sub(PUNCTUATION, lambda match: f"&#{ord(match[0])};", line) for line in lines)


class Board:
    """Writes each event at once, with no thread, so that a kill loses nothing that was logged."""

    def __init__(self, args: TrainingArguments) -> None:
        self.enabled = "tensorboard" in (args.report_to or ()) and ranks.rank() == 0
        self.output_dir = args.output_path
        self.root = Path(os.getenv("TENSORBOARD_LOGGING_DIR") or self.output_dir / "runs").expanduser()
        self.path: Path | None = None

    def start_training(self, step: int, saved_at: float) -> None:
        """Keep what was logged up to the checkpoint, and nothing after it: one clean curve."""
        if not self.enabled:
            return
        folder = self.root / "train"
        old_files = [path for path in owned.claimed(self.output_dir) if path.parent == folder]
        old = dict.fromkeys(raw for path in old_files for raw in RawEventFileLoader(str(path)).Load())
        self._open(folder)
        events = map(Event.FromString, old)
        self._write(e for e in events if e.HasField("summary") and e.step <= step and e.wall_time <= saved_at)
        # For older files outside the output folder, which are not ours to rewrite.
        self._write([Event(wall_time=time.time(), step=step + 1, session_log={"status": "START"})])
        for path in old_files:
            path.unlink()

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        self._add([summary.scalar(tag, one) for tag, one in scalars.items() if isinstance(one, Real)], step)

    def add_table(self, tag: str, header: Sequence, lines: Iterable[Sequence], step: int) -> None:
        table = [[as_text(cell) for cell in line] for line in (header, *lines)]
        table.insert(1, ["---"] * len(header))
        self._add([summary.text(tag, "\n".join(f"| {' | '.join(line)} |" for line in table))], step)

    def copy_scalars(self, folder: Path) -> None:
        """The curves without the tables, which hold rows of the data."""
        if self.path is None:
            return
        events = map(Event.FromString, RawEventFileLoader(str(self.path)).Load())
        folder.mkdir(parents=True)
        with (folder / f"{EVENTS}.scalars").open("wb") as file:
            for event in events:
                if all(value.HasField("simple_value") for value in event.summary.value):
                    RecordWriter(file).write(event.SerializeToString())

    def _add(self, summaries: list, step: int) -> None:
        if not self.enabled:
            return
        if self.path is None:  # no training here, so these points belong on no training curve
            self._open(self.root / time.strftime("eval-%Y%m%d-%H%M%S"))
        self._write(Event(wall_time=time.time(), step=step, summary=item) for item in summaries)

    def _open(self, folder: Path) -> None:
        self.path = folder / f"{EVENTS}.{time.time():.6f}.{os.getpid()}"
        lock.hold(self.output_dir)
        with files.writing(self.path):
            owned.claim(self.output_dir, self.path)
        self._write([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def _write(self, events: Iterable[Event]) -> None:
        assert self.path is not None
        with files.writing(self.path), self.path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())
