"""Extractive question answering as a task."""

from collections.abc import Callable
from typing import Any

from transformers import EvalPrediction

from utils_common.flags import ModelArguments
from utils_common.task.splits import Tables
from utils_common.task.task import Task

from . import scores
from .flags import QaDataArguments
from .questions import read_questions
from .reports import answer
from .trainer import QaTrainer
from .windows import Windowing, check_windows, log_windows


class QuestionAnswering(Task[QaTrainer]):
    """Its tables hold questions, and its features are their windows."""

    name = "question-answering"
    flag_groups = (ModelArguments, QaDataArguments)
    trainer_class = QaTrainer
    released_scripts = ("5bee506c8d002dbf", "fe7438c28522b921", "a8fe92d9c51ffe24")

    def read(self) -> Tables:
        questions = read_questions(self.flags.data, self.flags.model, self.flags.training, self.cache)
        self.config.num_labels = 2  # a start and an end, whatever head the checkpoint had
        self.flags.training.provenance.columns = ["question", "context"]
        return questions

    def make_features(self, tokenize: Callable, tables: Tables, **own: Any) -> Tables:
        """Run `tokenize(batch, tokenizer, windowing, for_training, **own)` over each table."""
        windowing = Windowing.fit(self.tokenizer, self.max_length, self.flags.data.doc_stride)
        self.tables, windows = tables, {}
        own |= {"tokenizer": self.tokenizer, "windowing": windowing}
        for split, table in tables.items():
            windows[split] = self.cache.map(tokenize, table, for_training=split == "train", **own)
            log_windows(split, table, windows[split], windowing)
        return windows

    def trainer_options(self, features: Tables) -> dict[str, Any]:
        return super().trainer_options(features) | {"data_args": self.flags.data}

    def prepare(self, trainer: QaTrainer, features: Tables) -> None:
        check_windows(self.tables, features)

    def count_training_rows(self, features: Tables) -> int:
        return len(self.tables["train"])

    def score(self, result: EvalPrediction) -> dict[str, float]:
        return scores.score(result.predictions, result.label_ids, self.flags.data.version_2_with_negative)

    def for_extra_metrics(self, result: EvalPrediction) -> tuple[list, list]:
        negatives = self.flags.data.version_2_with_negative
        return scores.for_evaluate(result.predictions, negatives), result.label_ids

    def report(self, trainer: QaTrainer, phase: str, features: Tables) -> None:
        answer(trainer, phase, self.tables, features)
