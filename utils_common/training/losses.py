"""Keeping the stock Trainer's two ways to replace a loss honest."""

import functools
from collections.abc import Callable

from ..errors import UserError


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
