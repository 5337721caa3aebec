"""What the three scripts share. Change one import, and your own script keeps the same promises."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arguments import TrainingArguments
    from .cache import Cache
    from .collate import Inputs, PadCollator
    from .data.splits import validation_data
    from .data.user_columns import Batch
    from .distributed.ranks import rank_zero_first
    from .errors import UserError
    from .training.trainer import Trainer

# Each is imported when it is first used, so that compare_runs.py need not wait for torch.
_MODULES = {
    "TrainingArguments": ".arguments",
    "Cache": ".cache",
    "Inputs": ".collate",
    "PadCollator": ".collate",
    "validation_data": ".data.splits",
    "Batch": ".data.user_columns",
    "rank_zero_first": ".distributed.ranks",
    "UserError": ".errors",
    "Trainer": ".training.trainer",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
