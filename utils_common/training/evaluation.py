"""Evaluation: shard the rows, reduce each batch, gather once, and score on every rank."""

import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

import datasets
import numpy as np
import torch
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput

from .. import console
from ..batching.loaders import Batch, EvalLoader
from ..collate import count_tokens
from ..data import rows
from ..data.rows import Rows
from ..distributed import ranks
from ..distributed.signals import Interrupted, StopRequest
from ..errors import UserError
from ..user_code import OUR_PACKAGES
from . import agreement, records
from .losses import require_loss_func_was_used

if TYPE_CHECKING:
    from .trainer import Trainer

METRIC_SAMPLE_ROWS = 32

T = TypeVar("T")


class Evaluation:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.args = trainer, trainer.args
        self.stop: StopRequest | None = None

    @contextmanager
    def stopped_by(self, stop: StopRequest) -> Iterator[None]:
        """Inside this block, a signal to any rank raises `Interrupted` on all of them."""
        self.stop = stop
        try:
            yield
        finally:
            self.stop = None

    def run(
        self,
        loader: EvalLoader,
        phase: str,
        prefix: str,
        loss_only: bool,
        ignore_keys: list[str] | None = None,
        is_sample: bool = False,
    ) -> EvalLoopOutput:
        trainer = self.trainer
        trainer.callback_handler.eval_dataloader = loader
        started = time.monotonic()
        with ranks.watched():
            if not trainer.is_in_train:  # training has compared them, and keeps them alike
                agreement.on_model(trainer)
            agreement.on_data(loader.all_columns, "evaluation data", self.args)
            mine = self._make_records(loader, phase, loss_only, ignore_keys)
            result = records.merge(mine, loader.rows_read, loader.digest)
            predictions, labels, inputs = result.per_row
            metrics = {} if result.loss is None else {"loss": result.loss}
            if predictions is not None:
                predictions, labels = trainer.post_process(loader.all_columns, predictions, labels)
            metrics["samples"] = len(predictions) if isinstance(predictions, list) else result.rows
            if predictions is not None and labels is not None:
                metrics |= self._score(EvalPrediction(predictions, labels, inputs), is_sample)
        if not is_sample:
            trainer.reporter.count_evaluated(result.tokens, time.monotonic() - started)
        named = {f"{prefix}_{key.removeprefix(f'{prefix}_')}": value for key, value in metrics.items()}
        return EvalLoopOutput(predictions, labels, named, int(metrics["samples"]))

    @torch.no_grad()
    def _make_records(
        self, loader: EvalLoader, phase: str, loss_only: bool, ignore_keys: list[str] | None
    ) -> records.Store:
        trainer, args = self.trainer, self.args
        progress = console.Progress(args, phase, "inputs", loader.size)
        mine = records.Store(args.device)
        with trainer.preparation.for_evaluation() as model:
            for batch in self.until_stopped(loader.batches()):
                if record := self._record(model, batch, loss_only, ignore_keys):
                    mine.add(record)
                progress.advance(len(batch.numbers) * ranks.world_size())
                trainer.notify("on_prediction_step")
        progress.close()
        return mine

    def _record(
        self, model: torch.nn.Module, batch: Batch, loss_only: bool, ignore_keys: list[str] | None
    ) -> records.Record | None:
        """One pass. Nothing that the model returned outlives this call."""
        trainer = self.trainer
        with trainer.passes.running(batch, is_training=False) as inputs:
            loss, logits, labels = trainer.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
        if loss is not None:
            require_loss_func_was_used(trainer.compute_loss_func)
        if batch.is_filler:
            return None
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        wanted = "inputs" in self.args.include_for_metrics
        main_input = batch.inputs[getattr(model, "main_input_name", "input_ids")] if wanted else None
        loss, per_row = records.to_host((loss, (logits, labels, main_input)))
        targets, tokens = trainer.targets_in(batch.inputs), count_tokens(batch.inputs)
        return records.Record(batch.numbers, loss, targets, tokens, per_row)

    def until_stopped(self, batches: Iterator[T]) -> Iterator[T]:
        if self.stop is None:
            yield from batches
            return
        for batch in chain(batches, [None]):
            numbers, ends = zip(*ranks.gather((self.stop.signal, batch is None)), strict=True)
            ranks.require_same(ends, "evaluation data")
            if batch is None:
                return
            if any(numbers):
                raise Interrupted(max(numbers))
            yield batch

    def _score(self, result: EvalPrediction, is_sample: bool) -> dict[str, float]:
        if self.trainer.compute_metrics is None:
            return {}
        # `evaluate` modules share a cache file unless they were told to stay in memory.
        turns = ranks.one_at_a_time() if "evaluate" in sys.modules else ranks.together()
        metrics = {}
        # Some metrics cannot be computed on a sample. A real fault comes back with the whole set.
        with turns, suppress(Exception) if is_sample else nullcontext():
            metrics = self.trainer.compute_metrics(result)
        arrays = np.ndarray | np.generic | torch.Tensor
        metrics = {
            key: value.tolist() if isinstance(value, arrays) else value for key, value in metrics.items()
        }
        return ranks.gather(metrics)[0]  # a metric may be random, and ranks must not disagree

    # --metric_for_best_model

    @property
    def _best_metric(self) -> str:
        return "eval_" + str(self.args.metric_for_best_model).removeprefix("eval_")

    def best_metric_in(self, metrics: Mapping[str, float]) -> float:
        self._require_best_metric(metrics)
        return metrics[self._best_metric]

    def check_best_metric(self) -> None:
        """Find a misspelt metric before the first step, on a few rows where that is enough."""
        if not self.args.metric_for_best_model or self.args.eval_strategy == "no":
            return
        if self._best_metric not in self._metric_names(is_sample=True):
            console.log.info(
                f"A sample of the evaluation data gave no {self._best_metric}. Trying all of it."
            )
            self._require_best_metric(self._metric_names(is_sample=False))

    def _require_best_metric(self, names: Collection[str]) -> None:
        if self._best_metric not in names:
            raise UserError(
                f"--metric_for_best_model: there is no {self._best_metric}. Choose from {', '.join(names)}."
            )

    def _metric_names(self, is_sample: bool) -> list[str]:
        trainer = self.trainer
        sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
        loss_only = trainer.compute_metrics is None or self.args.prediction_loss_only
        names: list[str] = []
        for name, dataset in sets.items():
            loader = trainer.get_eval_dataloader(self._sample_of(dataset) if is_sample else dataset)
            prefix = f"eval_{name}".rstrip("_")
            names += self.run(loader, "Checking the metric", prefix, loss_only, None, is_sample).metrics or ()
        return names

    def _sample_of(self, dataset: Rows) -> Rows:
        """A user's own kind of data set cannot be cut short, and their `post_process` may need that kind."""
        owners = [holder for holder in self.trainer.customisers if "post_process" in vars(holder)]
        has_own_step = any(holder.__module__.partition(".")[0] not in OUR_PACKAGES for holder in owners)
        if has_own_step and type(dataset) not in (datasets.Dataset, list):
            return dataset
        return rows.head(dataset, METRIC_SAMPLE_ROWS)
