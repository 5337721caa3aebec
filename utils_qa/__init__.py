"""Extractive question answering: SQuAD's layouts, windows, span decoding and scores."""

from .flags import QaDataArguments
from .predictor import QaPredictor
from .questions import read_questions
from .reports import answer
from .scores import for_evaluate, score
from .task import QuestionAnswering
from .trainer import QaTrainer
from .windows import Windowing, check_windows, log_windows, make_windows
