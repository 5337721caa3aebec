"""Text classification as a task."""

from typing import Any

from transformers import EvalPrediction

from utils_common.task.splits import Tables
from utils_common.task.task import Features, Task

from . import reports, scores
from .examples import read_examples
from .flags import GlueDataArguments, GlueModelArguments, GlueTrainingArguments
from .labels import choose_labels
from .thresholds import check_tuning
from .trainer import GlueTrainer
from .weights import add_weights


class Classification(Task):
    name = "text-classification"
    flag_groups = (GlueModelArguments, GlueDataArguments, GlueTrainingArguments)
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

    def trainer_options(self, features: Features) -> dict[str, Any]:
        def logits_alone(outputs: Any, _: object) -> Any:
            return outputs[0] if isinstance(outputs, tuple) else outputs

        return super().trainer_options(features) | {"preprocess_logits_for_metrics": logits_alone}

    def prepare(self, trainer: GlueTrainer, features: Features) -> None:
        super().prepare(trainer, features)
        if trainer.train_dataset is not None:  # last, so that `balanced` counts the rows that are trained on
            weighted = {"train": trainer.train_dataset}
            add_weights(weighted, self.tables, self.labels, self.flags[GlueTrainingArguments])
            trainer.train_dataset = weighted["train"]

    def score(self, result: EvalPrediction) -> dict[str, float]:
        predicted = scores.decide(result.predictions, self.labels)
        return scores.score(predicted, result.label_ids, self.labels, self.flags.data.task)

    def for_extra_metrics(self, result: EvalPrediction) -> tuple[list, list]:
        return scores.decide(result.predictions, self.labels).tolist(), result.label_ids.tolist()

    def report(self, trainer: GlueTrainer, phase: str, features: Features) -> None:
        given = trainer, features, self.tables, self.labels, self.flags.data
        if phase == "eval":
            reports.evaluate(*given, tune=self.flags[GlueTrainingArguments].tune_thresholds)
        else:
            reports.predict(*given)
