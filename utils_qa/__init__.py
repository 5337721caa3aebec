"""Extractive question answering: SQuAD's layouts, windows, span decoding and scores."""

from .flags import QaDataArguments
from .margins import measures
from .questions import read_questions
from .reports import answer, log_windows, write_predictions
from .scores import for_evaluate, score
from .trainer import QaTrainer
from .windows import Windowing, check_windows, make_windows

__all__ = [
    "QaDataArguments",
    "QaTrainer",
    "Windowing",
    "answer",
    "check_windows",
    "for_evaluate",
    "log_windows",
    "make_windows",
    "measures",
    "read_questions",
    "score",
    "write_predictions",
]
