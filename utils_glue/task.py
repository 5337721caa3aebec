"""Text classification as a task."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import EvalPrediction

from utils_common import UserError
from utils_common.reporting.intervals import values_of
from utils_common.task.splits import Tables
from utils_common.task.task import Features, Task, logits_of
from utils_common.task.windows import Windowing

from . import reports, scores
from .examples import read_examples
from .flags import GlueDataArguments, GlueModelArguments, GlueTrainingArguments, WindowArguments
from .labels import choose_labels
from .thresholds import check_tuning
from .trainer import GlueTrainer
from .weights import add_weights
from .windows import in_windows


class Classification(Task[GlueTrainer]):
    name = "text-classification"
    flag_groups = (GlueModelArguments, GlueDataArguments, WindowArguments, GlueTrainingArguments)
    trainer_class = GlueTrainer
    released_scripts = ("60d4a39e143e5a25", "0d27c1d633551034", "19b6e7a80e29c5cd")

    def read(self) -> Tables:
        flags = self.flags
        examples = read_examples(flags.data, flags.model, flags.training, self.cache)
        self.labels, tables = choose_labels(examples, self.config, flags.data, flags.model)
        self.labels.configure(self.config)
        check_tuning(flags[GlueTrainingArguments], self.labels, flags.training)
        if self.config.model_type == "xlnet":  # it reads the last position
            self.tokenizer.padding_side = "left"
        return tables

    def make_features(self, tokenize: Callable, tables: Tables, **own: Any) -> Features:
        stride, most = self.flags[WindowArguments].doc_stride, self.flags[WindowArguments].max_windows
        if stride is None:
            if "max_windows" in self.flags.training.provenance.given and most != WindowArguments.max_windows:
                raise UserError("--max_windows would do nothing without --doc_stride.")
            advice = f"To read long texts whole, add --doc_stride {self.max_length // 4}."
            return super().make_features(tokenize, tables, advice=advice, **own)
        windowing = Windowing.fit(self.tokenizer, self.max_length, stride)
        windowed = partial(in_windows, tokenize=tokenize, windowing=windowing, most=most)
        cut_to = f"{most} windows (--max_windows)"
        if any(table["text_pair"][0] is not None for table in tables.values()):
            cut_to += f", or to {windowing.max_question} tokens of the shorter text (--max_seq_length)"
        return super().make_features(windowed, tables, cut_to=cut_to, **own)

    def trainer_options(self, features: Features) -> dict[str, Any]:
        return super().trainer_options(features) | {"preprocess_logits_for_metrics": logits_of}

    def prepare(self, trainer: GlueTrainer, features: Features) -> None:
        super().prepare(trainer, features)
        traits = trainer.passes.traits
        takes_padding = traits.takes_padding and (traits.longest_short_row or math.inf) >= self.max_length
        if self.flags[WindowArguments].doc_stride is not None and not takes_padding:
            raise UserError(
                "--doc_stride pads a text's last window, and padding changes this model's output."
            )
        if trainer.train_dataset is not None:  # last, so that `balanced` counts the rows that are trained on
            weighted = {"train": trainer.train_dataset}
            add_weights(weighted, self.tables, self.labels, self.flags[GlueTrainingArguments])
            trainer.train_dataset = weighted["train"]

    def score(self, result: EvalPrediction) -> dict[str, float]:
        predicted = scores.decide(result.predictions, self.labels)
        found = scores.score(predicted, result.label_ids, self.labels, self.flags.data.task)
        return found | values_of(
            scores.probability_measures(result.predictions, result.label_ids, self.labels)
        )

    def for_extra_metrics(self, result: EvalPrediction) -> tuple[list, list]:
        return scores.decide(result.predictions, self.labels).tolist(), result.label_ids.tolist()

    def report(self, trainer: GlueTrainer, phase: str, features: Features) -> None:
        given = trainer, features, self.tables, self.labels, self.flags.data
        if phase == "eval":
            reports.evaluate(*given, tune=self.flags[GlueTrainingArguments].tune_thresholds)
        else:
            reports.predict(*given)
