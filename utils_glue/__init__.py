"""Text classification and regression: GLUE's tasks, columns, labels, scores and prediction files."""

from .examples import read_examples
from .features import make_features
from .flags import GlueDataArguments, GlueModelArguments
from .labels import Labels, choose_labels
from .reports import evaluate, predict, report_evaluation, write_predictions
from .scores import decide, score

__all__ = [
    "GlueDataArguments",
    "GlueModelArguments",
    "Labels",
    "choose_labels",
    "decide",
    "evaluate",
    "make_features",
    "predict",
    "read_examples",
    "report_evaluation",
    "score",
    "write_predictions",
]
