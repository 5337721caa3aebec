"""What a person sees: each line once a job, and bars only on a terminal."""

import logging
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any

import datasets
import huggingface_hub
import transformers
from tqdm.auto import tqdm
from transformers import TrainerState
from transformers import TrainingArguments as Arguments

from . import devices
from .display import CAVEAT, printable_lines, show
from .distributed import ranks

LINE_EVERY_SECONDS = 60  # how often a log file hears of a long phase
caveats: dict[str, None] = {}  # this process's, for the closing table


class _FirstRankHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if ranks.rank() == 0:
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + printable_lines(record.getMessage()), file=sys.stderr)


log = logging.getLogger("everyrank")
log.addHandler(_FirstRankHandler())
log.setLevel(logging.INFO)
log.propagate = False


def quieten_libraries(args: Arguments) -> None:
    if args.log_level != "passive":
        log.setLevel(args.log_level.upper())
    transformers.logging.set_verbosity(args.get_process_log_level())
    transformers.logging.disable_progress_bar()
    if shows_bars(args):
        huggingface_hub.utils.enable_progress_bars()  # downloads can be long
    else:
        datasets.disable_progress_bars()
    if ranks.rank() != 0:
        warnings.simplefilter("ignore")


def shows_bars(args: Arguments) -> bool:
    return ranks.rank() == 0 and sys.stderr.isatty() and not args.disable_tqdm


def tell(note: str) -> None:
    """Log a note. One that starts with CAVEAT is said again in the closing table."""
    log.info(text := note.removeprefix(CAVEAT))
    if text != note:
        caveats[text] = None


def log_table(title: str, table: Mapping[str, object]) -> None:
    width = max(map(len, table), default=0)
    log.info("\n".join([title, *(f"  {name:<{width}}  {show(value)}" for name, value in table.items())]))


def describe_devices(args: Arguments) -> str:
    backend = f", over {ranks.backend_for(args.device)}" if ranks.launched() else ""
    return f"{ranks.world_size()} x {devices.describe(args.device)}{backend}"


class Progress:
    """One bar for a phase of the whole job or, in a log file, a line now and then."""

    def __init__(self, args: Arguments, phase: str, unit: str, total: int | None, done: int = 0) -> None:
        self.phase, self.unit, self.total, self.done = phase, unit, total, done
        self.last_line = time.monotonic()
        self.bar = None
        if shows_bars(args):
            self.bar = tqdm(desc=phase, unit=f" {unit}", total=total, initial=done, leave=False)

    def advance(self, count: int) -> None:
        count = min(count, self.total - self.done) if self.total else count
        self.done += count
        if self.bar is not None:
            self.bar.update(count)
        elif time.monotonic() - self.last_line > LINE_EVERY_SECONDS:
            self.last_line = time.monotonic()
            log.info(f"{self.phase}: {self.done:,}{f' of {self.total:,}' if self.total else ''} {self.unit}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class ConsoleCallback(transformers.TrainerCallback):
    progress: Progress | None = None

    def on_train_begin(self, args: Arguments, state: TrainerState, control: Any, **_: Any) -> None:
        self.progress = Progress(args, "Training", "steps", state.max_steps, state.global_step)

    def on_step_end(self, args: Arguments, state: TrainerState, control: Any, **_: Any) -> None:
        assert self.progress is not None
        self.progress.advance(1)

    def on_log(self, args: Arguments, state: TrainerState, control: Any, **given: Any) -> None:
        logs = given["logs"]
        if self.progress is not None and "train_loss" not in logs:
            shown = [key for key in logs if not key.endswith(("_runtime", "_per_second", "_samples"))]
            log.info(f"step {state.global_step}: " + ", ".join(f"{key} {show(logs[key])}" for key in shown))

    def on_train_end(self, args: Arguments, state: TrainerState, control: Any, **_: Any) -> None:
        assert self.progress is not None
        self.progress.close()
        self.progress = None
