"""What the three scripts share. Change one import, and your own script keeps the same promises."""

from .arguments import TrainingArguments
from .distributed.ranks import rank_zero_first
from .errors import UserError
from .training.trainer import Trainer

__all__ = ["Trainer", "TrainingArguments", "UserError", "rank_zero_first"]
