"""Text classification and regression: GLUE's tasks, columns, labels, scores and prediction files."""

from .examples import read_examples
from .features import ROW, check_features, make_features, shortened
from .flags import GlueDataArguments, GlueModelArguments, GlueTrainingArguments
from .labels import Labels, choose_labels
from .margins import measures
from .predictions import write_predictions
from .reports import evaluate, predict, report_evaluation
from .scores import decide, score
from .thresholds import check_tuning
from .weights import GlueTrainer, add_weights

__all__ = [
    "ROW",
    "GlueDataArguments",
    "GlueModelArguments",
    "GlueTrainer",
    "GlueTrainingArguments",
    "Labels",
    "add_weights",
    "check_features",
    "check_tuning",
    "choose_labels",
    "decide",
    "evaluate",
    "make_features",
    "measures",
    "predict",
    "read_examples",
    "report_evaluation",
    "score",
    "shortened",
    "write_predictions",
]
