"""Text classification and regression: GLUE's tasks, columns, labels, scores and prediction files."""

from utils_common.task.rows import ROW, check_features, make_features

from .examples import read_examples
from .flags import GlueDataArguments, GlueModelArguments, GlueTrainingArguments
from .labels import Labels, choose_labels
from .predictor import GluePredictor
from .reports import evaluate, predict
from .scores import decide, score
from .task import Classification
from .thresholds import check_tuning
from .trainer import GlueTrainer
from .truncation import shortened, truncated
from .weights import add_weights
