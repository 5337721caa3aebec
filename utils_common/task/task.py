"""A task: the order of a run's set-up, and the run itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor
from transformers import EvalPrediction, PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from .. import cli, models
from ..arguments import TrainingArguments
from ..cache import Cache
from ..collate import PadCollator
from ..data.rows import Rows
from ..data.splits import validation_data
from ..dry_run import dry_run
from ..errors import UserError
from ..flags import DataArguments, MetricArguments, ModelArguments, PaddedDataArguments
from ..metrics import ExtraMetrics
from ..storage.identity import SUCCEEDS
from ..training.trainer import Trainer
from . import rows

T = TypeVar("T")
TrainerT = TypeVar("TrainerT", bound=Trainer)
Features = dict[str, Rows]  # by split


@dataclass
class Flags:
    """A script's flags. `flags[MyArguments]` gives those of one dataclass."""

    groups: Sequence[object]

    def __post_init__(self) -> None:
        self.data: Any = self[DataArguments]
        self.model: Any = self[ModelArguments]
        self.training = self[TrainingArguments]

    def __getitem__(self, kind: type[T]) -> T:
        return next(group for group in self.groups if isinstance(group, kind))


def logits_of(outputs: Tensor | tuple, _labels: object = None) -> Tensor:
    """A model's logits, without the caches or hidden states that may follow them."""
    return outputs[0] if isinstance(outputs, tuple) else outputs


class Task(Generic[TrainerT]):
    """Make it inside `rank_zero_first()`, as it reads the data. The rest is loaded when it is first used."""

    name: ClassVar[str]  # on the Hub, as in `text-classification`
    flag_groups: ClassVar[tuple[type, ...]] = (ModelArguments, PaddedDataArguments)
    trainer_class: type[TrainerT] = Trainer  # type: ignore[assignment]  # the script's must build on it
    released_scripts: ClassVar[tuple[str, ...]] = ()  # those whose runs it resumes: a digest for each Python
    _handed_out: Features = {}  # to the Trainer
    labels: Any = None  # what `tokenize` needs to know of them

    @classmethod
    def parse_flags(cls, doc: str | None, *own: type) -> Flags:
        """Read the command line. A dataclass in `own` adds its flags, or replaces the one it extends."""
        usual = (*cls.flag_groups, MetricArguments, TrainingArguments)
        groups = [next((kind for kind in own if issubclass(kind, group)), group) for group in usual]
        return Flags(cli.parse_flags(doc, *(kind for kind in own if kind not in groups), *groups))

    def __init__(self, flags: Flags) -> None:
        self.flags, self.cache = flags, Cache(flags.model, flags.data)
        flags.training.provenance.task[SUCCEEDS] = self.released_scripts
        self.tables = self.read()
        self.extra_metrics = ExtraMetrics(flags[MetricArguments], flags.model)

    # What each task says for itself

    def read(self) -> dict[str, Rows]:
        """Read each split that the run needs."""
        raise NotImplementedError

    def score(self, result: EvalPrediction) -> dict[str, float]:
        """Compute the task's metrics, for the script's `compute_metrics`."""
        raise NotImplementedError

    def for_extra_metrics(self, result: EvalPrediction) -> tuple[Sequence, Sequence]:
        """The predictions and the references that the modules of --metric get."""
        return result.predictions, result.label_ids

    def report(self, trainer: TrainerT, phase: str, features: Features) -> None:
        """Run the model on the splits of `eval` or `predict`, and write the results."""
        raise NotImplementedError

    # The set-up

    @cached_property
    def config(self) -> PreTrainedConfig:
        return models.load_config(self.flags.model)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = models.load_tokenizer(self.flags.model)
        tokenizer.padding_side = "right"  # on the left, padding would shift the positions
        return tokenizer

    @cached_property
    def max_length(self) -> int:
        return models.sequence_length(self.flags.data.max_seq_length, self.config, self.tokenizer)

    @property
    def collator(self) -> PadCollator:
        width = self.max_length if self.flags.data.pad_to_max_length else None
        return PadCollator(models.padding_id(self.config, self.tokenizer), width, self.tokenizer.padding_side)

    def make_features(self, tokenize: Callable, tables: dict[str, Rows], **own: Any) -> Features:
        """Run `tokenize(batch, tokenizer, max_length, labels, **own)` over each table, with a cache."""
        self.tables, known = tables, (self.tokenizer, self.max_length, self.labels)
        return rows.make_features(tokenize, tables, self.cache, *known, **own)

    def load_model(self, auto_class: Any, **options: Any) -> PreTrainedModel:
        model_args, args = self.flags.model, self.flags.training
        return models.load_model(auto_class, self.config, model_args, args, self.tokenizer, **options)

    def trainer_options(self, features: Features) -> dict[str, Any]:
        """The Trainer's data sets, its tokenizer, and whatever else this task's Trainer needs."""
        self._handed_out = dict(features)
        data = {"train_dataset": features.get("train"), "eval_dataset": validation_data(features)}
        return data | {"processing_class": self.tokenizer}

    # The run

    def prepare(self, trainer: TrainerT, features: Features) -> None:
        """Take the last steps before the run, and refuse now what could not be reported after it."""
        rows.check_features(features, self.tables)

    def count_training_rows(self, features: Features) -> int | None:
        return len(features["train"])

    def run(self, trainer: Trainer, features: Features) -> None:
        """Train, evaluate and predict, as the flags ask, or make the dry run."""
        args, own_metrics = trainer.args, trainer.compute_metrics or self.score
        if not isinstance(trainer, self.trainer_class):
            raise UserError(f"This task needs a {self.trainer_class.__name__}, or a subclass of it.")
        if any(features.get(split) is not given for split, given in self._handed_out.items()):
            raise UserError("The features have changed since the Trainer got them. Change them before that.")

        def compute_metrics(result: EvalPrediction) -> dict[str, float]:
            scores, extra = own_metrics(result), self.extra_metrics
            return extra.add_to(scores, *self.for_extra_metrics(result)) if extra.modules else scores

        trainer.compute_metrics = compute_metrics
        self.prepare(trainer, features)
        if args.dry_run:
            dry_run(trainer, features)
            return
        with trainer.job(self.name):
            if args.do_train:
                trainer.train_and_save(self.count_training_rows(features))
            if args.do_eval:
                self.report(trainer, "eval", features)
            if args.do_predict:
                self.report(trainer, "predict", features)
