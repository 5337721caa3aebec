"""From the Trainer's logs to TensorBoard's scalars, with the speed and the memory beside them."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile

from transformers import TrainerState
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from ..arguments import TrainingArguments
from ..console import log
from ..devices import peak_memory_mb
from .board import Board, tag_of


class Reporter:
    def __init__(self, args: TrainingArguments) -> None:
        self.board, self.device = Board(args), args.device
        self.trained_tokens, self.trained_since = 0, time.monotonic()
        self.eval_speed: float | None = None

    def start_training(self, step: int, saved_at: float) -> None:
        self.board.start_training(step, saved_at)
        self.eval_speed = None
        self.trained_tokens, self.trained_since = 0, time.monotonic()

    def count_trained(self, tokens: int) -> None:
        self.trained_tokens += tokens

    def count_evaluated(self, tokens: int, seconds: float) -> None:
        self.eval_speed = tokens / seconds

    def report(self, logs: Mapping[str, float], step: int, taken: set[str]) -> None:
        """`taken` holds the names that this step has logged before."""
        # A second score at one step, such as the best model's after training, would bend the curve.
        scalars = {
            f"final/{key}" if key in taken else tag_of(key): value
            for key, value in logs.items()
            if not (key in taken and key in ("epoch", "num_input_tokens_seen"))
        }
        if "loss" in logs or "train_loss" in logs:
            if self.trained_tokens:
                scalars |= self._usage("train", self.trained_tokens / (time.monotonic() - self.trained_since))
                self.trained_tokens, self.trained_since = 0, time.monotonic()
        elif self.eval_speed is not None and not any(key.startswith("eval_") for key in taken):
            scalars |= self._usage("eval", self.eval_speed)
            self.eval_speed = None
        self.board.add_scalars(scalars, step)

    def _usage(self, phase: str, tokens_a_second: float) -> dict[str, float]:
        return {
            f"system/{phase}_tokens_per_second": tokens_a_second,
            f"system/{phase}_peak_memory_mb": peak_memory_mb(self.device),
        }


def log_shared(phase: str, shared: int, tokens: int) -> None:
    """Say how much work shared prefixes have saved, if it is 1% or more."""
    if shared >= max(1, tokens / 100):
        log.info(f"{phase}: shared prefixes saved {shared / tokens:.0%} of {tokens:,} tokens.")


def logged_at_this_step(state: TrainerState) -> set[str]:
    """It reads only the end of the history, so a log costs the same however long the run is."""
    entries = takewhile(lambda entry: entry.get("step") == state.global_step, reversed(state.log_history))
    return {key for entry in entries for key in entry}


@contextmanager
def without_predict_listeners(handler: CallbackHandler) -> Iterator[None]:
    """wandb and others log what `on_predict` brings, and would log it again from `on_log`."""
    everyone = handler.callbacks
    handler.callbacks = [one for one in everyone if type(one).on_predict is TrainerCallback.on_predict]
    try:
        yield
    finally:
        handler.callbacks = everyone
