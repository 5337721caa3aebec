"""What all tasks do alike: from the flags to the rows, and from a model's outputs to the reports."""

from ..collate import IGNORE
from ..data.cells import Row
from ..reporting.intervals import Measure, Ratio, Resampled, Share
from .predictor import Predictor
from .report import Outcome
from .row_task import RowTask
from .rows import ROW
from .splits import Tables
from .task import Flags, Task
