"""Keeping the stock Trainer's other losses honest: label smoothing and `compute_loss_func`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import UserError
from ..storage import weights

if TYPE_CHECKING:
    from .trainer import Trainer


def adapt(trainer: "Trainer") -> None:
    if trainer.compute_loss_func is not None:
        trainer.compute_loss_func = WatchedLossFunc(trainer.compute_loss_func)
    if trainer.label_smoother is None:
        return
    problem = getattr(getattr(weights.core(trainer.model), "config", None), "problem_type", None)
    if problem in ("regression", "multi_label_classification"):
        raise UserError(
            "--label_smoothing_factor is for classes, one a row, and this model predicts scores or tags. "
            "Leave it out."
        )
    if trainer.predicts_next_token:  # the stock Trainer goes by the class's name, which FSDP changes
        trainer.label_smoother = functools.partial(trainer.label_smoother, shift_labels=True)


class WatchedLossFunc:
    """`compute_loss_func`, which an overridden `compute_loss` may never call."""

    def __init__(self, function: Callable) -> None:
        self.function, self.was_called = function, False
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: object, **keywords: object) -> object:
        self.was_called = True
        return self.function(*arguments, **keywords)


def require_loss_func_was_used(function: Callable | None) -> None:
    if isinstance(function, WatchedLossFunc) and not function.was_called:
        raise UserError(
            "This Trainer's compute_loss does not call compute_loss_func. Put your loss there instead."
        )
