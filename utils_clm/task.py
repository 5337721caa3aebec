"""Causal language modelling as a task."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from transformers import EvalPrediction, PreTrainedConfig, PreTrainedModel

from utils_common import PadCollator
from utils_common.task.task import Features, Task

from . import scores
from .chat.answers import exact_match
from .chat.rows import make_chat
from .configs import make_config
from .flags import ClmDataArguments, ClmModelArguments
from .reports import evaluate
from .rows import check_rows, make_rows
from .splits import Split, find_corpora
from .trainer import ClmTrainer


class LanguageModelling(Task[ClmTrainer]):
    """Its `tables` only describe each split, which may be too large to hold. Its features are blocks."""

    name = "text-generation"
    flag_groups = (ClmModelArguments, ClmDataArguments)
    trainer_class = ClmTrainer
    released_scripts = ("7a27e20da93989c9", "96e2b0a713528e83", "aa97733603db4c61")
    collator = PadCollator(pad_token_id=0)  # no token sees what follows it, so any id will do

    def read(self) -> dict[str, Split]:
        corpora = find_corpora(self.flags.data, self.flags.model, self.flags.training, self.cache)
        self.chat = make_chat(corpora, self.tokenizer, self.flags.data, self.flags.training)
        return corpora

    @cached_property
    def config(self) -> PreTrainedConfig:
        return make_config(self.flags.model, self.tokenizer)

    def make_features(self, tokenize: Callable, tables: dict[str, Split], **own: Any) -> Features:
        """Run `edit_chat` over conversations, or `tokenize`, with the rest of `own`, over plain text."""
        self.tables, edit, flags = tables, own.pop("edit_chat", dict), self.flags
        known = self.tokenizer, self.chat, self.config, flags.data, flags.training, self.cache
        return make_rows(tables, partial(tokenize, **own), edit, *known)

    def load_model(self, auto_class: Any, **options: Any) -> PreTrainedModel:
        own = {"unlearnt_tokens": self.chat and self.chat.unlearnt_tokens, "dtype": self.flags.model.dtype}
        return super().load_model(auto_class, **own | options)

    def trainer_options(self, features: Features) -> dict[str, Any]:
        own = {"chat": self.chat, "data_args": self.flags.data}
        return super().trainer_options(features) | own | {"keep_tokens": bool(self.extra_metrics.modules)}

    def prepare(self, trainer: ClmTrainer, features: Features) -> None:
        check_rows(features, self.flags.data)

    def count_training_rows(self, features: Features) -> int | None:
        return self.tables["train"].size

    def score(self, result: EvalPrediction) -> dict[str, float]:
        found, generations = scores.score(result.predictions), result.predictions.get("generations")
        return found | exact_match(generations, result.label_ids) if generations else found

    def for_extra_metrics(self, result: EvalPrediction) -> tuple[list, list]:
        sums, labels = result.predictions, result.label_ids
        return (sums["generations"], labels) if "generations" in sums else scores.scored_tokens(sums, labels)

    def report(self, trainer: ClmTrainer, phase: str, features: Features) -> None:
        if phase == "eval":
            evaluate(trainer, self.tables, features)
        else:
            add = self.extra_metrics.add_to
            trainer.answerer.predict(features["test"], lambda *texts: add(exact_match(*texts), *texts))
