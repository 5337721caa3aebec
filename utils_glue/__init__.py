"""Text classification and regression: GLUE's tasks, columns, labels, scores and prediction files."""

from .examples import read_examples
from .flags import GlueDataArguments, GlueModelArguments
from .labels import Labels, choose_labels
from .reports import report_evaluation, write_predictions
from .scores import decide, score

__all__ = [
    "GlueDataArguments",
    "GlueModelArguments",
    "Labels",
    "choose_labels",
    "decide",
    "read_examples",
    "report_evaluation",
    "score",
    "write_predictions",
]
