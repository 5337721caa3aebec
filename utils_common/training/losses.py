"""What a Trainer may say of its loss, and the stock Trainer's label smoothing and `compute_loss_func`."""

import functools
from collections.abc import Callable, Iterable

from torch import nn

from ..errors import UserError
from ..storage import weights

COUPLES_ROWS = (
    "This Trainer has loss_is_plain_mean = True, but its loss on a few rows is not the mean of theirs, so "
    "the model would depend on how a step is split. Sum each row's loss and divide by self.divisor(inputs). "
    "If rows should depend on each other, set loss_is_plain_mean = False: a rank's batch is then one pass."
)


def claim(name: str, holders: Iterable[object], model: nn.Module, predicts_next_token: bool) -> bool | None:
    """What the nearest holder says of its loss, or None. A claim covers no loss that is put in later."""
    for holder in holders:
        if vars(holder).get(name) is not None:
            return vars(holder)[name]
        if any(vars(holder).get(part) for part in ("compute_loss_func", "compute_loss", "training_step")):
            return None
    model, inner = weights.unwrap(model), weights.core(model)
    is_known = (
        (model is inner or weights.is_peft(model))
        and type(inner).__module__.startswith("transformers.")
        and (predicts_next_token or type(inner).__name__.endswith("Classification"))
    )
    return is_known or None


def adapted(smoother: Callable, model: nn.Module, predicts_next_token: bool) -> Callable:
    config = getattr(model, "config", None)
    if getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise UserError(
            "--label_smoothing_factor is for classes, one a row, and this model predicts scores or tags. "
            "Leave it out."
        )
    # The stock Trainer goes by the class's name, which FSDP changes.
    return functools.partial(smoother, shift_labels=True) if predicts_next_token else smoother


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
        raise UserError("This Trainer's compute_loss does not call compute_loss_func. Put your loss there.")
