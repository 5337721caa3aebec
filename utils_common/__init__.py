"""What the three scripts share. Change one import, and your own script keeps the same promises."""

from .arguments import TrainingArguments
from .cache import Cache
from .collate import Inputs, PadCollator
from .data.splits import validation_data
from .data.user_columns import Batch
from .distributed.ranks import rank_zero_first
from .errors import UserError
from .training.trainer import Trainer
