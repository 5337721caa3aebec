"""The evaluating half of the Trainer: shard, reduce each batch, gather once, score on every rank."""

import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from .. import console
from ..batching import batches
from ..batching.loaders import Buckets, EvalLoader
from ..collate import IGNORE
from ..console import log
from ..data import rows
from ..distributed import ranks
from ..errors import UserError
from ..storage import weights
from . import records
from .internals import TrainerInternals, count_tokens

METRIC_SAMPLE_ROWS = 32


class Evaluator(TrainerInternals):
    predicts_next_token = False
    _sampling = False
    _eval_speed: float | None = None  # real tokens a second, until `log` takes it

    def count_targets(self, inputs: Mapping[str, Any]) -> Any:
        """How many things a batch's loss is the mean of: its labelled tokens, or else its rows."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not torch.is_tensor(labels) or labels.is_floating_point():
            return len(next(value for value in inputs.values() if torch.is_tensor(value) and value.ndim))
        if self.predicts_next_token and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return (labels != IGNORE).sum()

    def post_process(self, dataset: Any, predictions: Any, labels: Any) -> tuple[Any, Any]:
        """Given all rows' outputs in input order, return the predictions and labels to score."""
        return predictions, labels

    @property
    def is_compiled(self) -> bool:
        return self.args.torch_compile or any("_orig_mod" in part._modules for part in self.model.modules())

    @property
    def batch_device(self) -> batches.Device:
        if self.is_compiled:  # each further size of batch would be a further graph
            return batches.WHOLE_BATCHES
        return batches.CPU if self.args.device.type == "cpu" else batches.GPU

    def _buckets(self) -> Buckets | None:
        config = getattr(weights.core(self.model), "config", None)
        pads_right = getattr(self.processing_class, "padding_side", "right") == "right"
        if not self.is_compiled or not pads_right or config is None:
            return None
        limit = getattr(config, "max_position_embeddings", None) or sys.maxsize
        return Buckets(getattr(config, "pad_token_id", None) or 0, limit)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvalLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> EvalLoader:
        if test_dataset is None:
            raise UserError("Evaluation needs an eval_dataset.")
        loader = EvalLoader(*self.without_unused_columns(test_dataset), self.args, self._buckets())
        loader.in_lockstep, loader.all_columns = self.is_fsdp_enabled, test_dataset
        loader.device = self.batch_device
        return loader

    def evaluation_loop(
        self,
        dataloader: EvalLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if not isinstance(dataloader, EvalLoader):
            raise UserError("The evaluation loaders cannot be replaced: change the data set or the collator.")
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self.callback_handler.eval_dataloader = dataloader
        started = time.monotonic()
        with ranks.watched():
            mine = self._make_records(dataloader, description, loss_only, ignore_keys)
            result = records.merge(mine, dataloader.rows_read, dataloader.digest)
            predictions, labels, inputs = result.per_row
            if predictions is not None:
                predictions, labels = self.post_process(dataloader.all_columns, predictions, labels)
            metrics = {"loss": result.loss} if result.loss is not None else {}
            metrics["samples"] = len(predictions) if isinstance(predictions, list) else result.rows
            metrics |= self._score(predictions, labels, inputs)
        self._eval_speed = result.tokens / (time.monotonic() - started)
        prefix = f"{metric_key_prefix}_"
        named = {prefix + key.removeprefix(prefix): value for key, value in metrics.items()}
        return EvalLoopOutput(predictions, labels, named, metrics["samples"])

    @torch.no_grad()
    def _make_records(
        self, loader: EvalLoader, phase: str, loss_only: bool, ignore_keys: Any
    ) -> records.Store:
        model = self.model_for_evaluation()
        progress = console.Progress(self.args, phase, "inputs", loader.size)
        mine = records.Store(self.args.device)
        for batch in loader.batches():
            inputs = self.to_device(batch.inputs)
            loss, logits, labels = self.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
            if batch.counts:
                if logits is not None and self.preprocess_logits_for_metrics is not None:
                    logits = self.preprocess_logits_for_metrics(logits, labels)
                wanted = "inputs" in self.args.include_for_metrics
                main_input = batch.inputs[getattr(model, "main_input_name", "input_ids")] if wanted else None
                loss, per_row = records.to_host((loss, (logits, labels, main_input)))
                targets, tokens = int(self.count_targets(batch.inputs)), count_tokens(batch.inputs)
                mine.add(records.Record(batch.numbers, loss, targets, tokens, per_row))
            progress.advance(len(batch.numbers) * ranks.world_size())
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        progress.close()
        weights.reshard(model)
        return mine

    def _score(self, predictions: Any, labels: Any, inputs: Any) -> dict[str, Any]:
        if self.compute_metrics is None or predictions is None or labels is None:
            return {}
        # `evaluate` modules share a cache file unless they were told to stay in memory.
        turns = ranks.one_at_a_time() if "evaluate" in sys.modules else ranks.together()
        metrics = {}
        # Some metrics cannot be computed on a sample. A real fault comes back with the whole set.
        with turns, suppress(Exception) if self._sampling else nullcontext():
            metrics = self.compute_metrics(transformers.EvalPrediction(predictions, labels, inputs))
        arrays = np.ndarray | np.generic | torch.Tensor
        metrics = {
            key: value.tolist() if isinstance(value, arrays) else value for key, value in metrics.items()
        }
        return ranks.gather(metrics)[0]  # a metric may be random, and ranks must not disagree

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        metric_key_suffix: str = "",
    ) -> PredictionOutput:
        output = super().predict(test_dataset, ignore_keys, metric_key_prefix)
        metrics = {key + metric_key_suffix: value for key, value in output.metrics.items()}
        self.log(dict(metrics))
        return output._replace(metrics=metrics)

    def _check_best_metric(self) -> None:
        if not self.args.metric_for_best_model or self.args.eval_strategy == "no":
            return
        wanted = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}

        def metric_names(limit: int | None) -> list[str]:
            names: list[str] = []
            for name, dataset in sets.items():
                loader = self.get_eval_dataloader(rows.head(dataset, limit) if limit else dataset)
                prefix = f"eval_{name}".rstrip("_")
                loss_only = self.compute_metrics is None or None
                names += self.evaluation_loop(loader, "Checking the metric", loss_only, None, prefix).metrics
            return names

        self._sampling = True
        try:
            if wanted in metric_names(METRIC_SAMPLE_ROWS):
                return
        finally:
            self._sampling = False
        log.info(f"A sample of the evaluation data gave no {wanted}. Trying all of it.")
        if wanted not in (names := metric_names(None)):
            raise UserError(f"--metric_for_best_model: there is no {wanted}. Choose from {', '.join(names)}.")
