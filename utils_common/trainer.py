"""transformers.Trainer, with one score and one model on any number of ranks."""

import functools
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.integrations import TensorBoardCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput
from transformers.utils import can_return_loss, find_labels

from . import batches, checkpoints, console, files, outputs, ranks, records, rows, run_folder, weights
from .arguments import TrainingArguments
from .board import Board, tag_of
from .collate import IGNORE
from .console import log
from .errors import UserError
from .internals import TrainerInternals, count_tokens
from .loaders import Buckets, EvalLoader, TrainLoader, reseed
from .tally import Tally
from .watchdog import postponed_sigterm

METRIC_SAMPLE_ROWS = 32


class Trainer(TrainerInternals):
    """Takes the arguments of transformers.Trainer. A task of your own can set or override:

    - `compute_loss`, which returns the mean over one batch, and `count_targets`, that mean's divisor;
    - `loss_is_plain_mean`, which lets a step be split by length;
    - `prediction_step`, which reduces one batch to a loss and a few small values for each row;
    - `post_process`, which turns all rows' values into what `compute_metrics` gets;
    - `extra_columns`, which reach the batch although the model does not take them.
    """

    loss_is_plain_mean: bool | None = None  # None: only for transformers' own classifiers and language models

    @functools.wraps(transformers.Trainer.__init__, assigned=())
    def __init__(self, model: Any = None, args: Any = None, *others: Any, **keywords: Any) -> None:
        args = TrainingArguments() if args is None else args
        if not isinstance(args, TrainingArguments):
            raise UserError("Import TrainingArguments from utils_common too: it is what forms the job.")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module  # the Trainer wraps it again
        if (
            getattr(model, "is_distributed_loading_by_transformers", False)
            or (getattr(model, "tp_size", 1) or 1) > 1
        ):
            raise UserError("Tensor parallelism is not supported: ranks would share rows. Use --fsdp.")
        if args.dry_run:
            outputs.redirect_to_scratch(args)
        super().__init__(model, args, *others, **keywords)

        # Each loss is a plain mean over its batch, which the training step then weighs.
        self.model_accepts_loss_kwargs = args.average_tokens_across_devices = False
        inner = weights.core(self.model)
        if args.label_names is None:  # a wrapper's signature may hide them
            self.label_names = find_labels(type(weights.unwrap(self.model))) or find_labels(type(inner))
        self.can_return_loss = can_return_loss(type(inner))
        names = {kind.__name__ for kind in type(inner).__mro__}
        self.predicts_next_token = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        self._compile()

        for callback in (TensorBoardCallback, transformers.ProgressCallback, transformers.PrinterCallback):
            self.remove_callback(callback)
        self.add_callback(console.ConsoleCallback)
        if args.early_stopping_patience is not None:
            self.add_callback(transformers.EarlyStoppingCallback(args.early_stopping_patience))
        self.board = Board(args)
        self.output = outputs.OutputFolder(args)
        self._in_job = self._sampling = False
        self._eval_speed: float | None = None

    def _compile(self) -> None:
        if self.args.torch_compile and "_orig_mod" not in self.model._modules:
            self.model.compile(backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode)

    @property
    def is_compiled(self) -> bool:
        return self.args.torch_compile or any("_orig_mod" in part._modules for part in self.model.modules())

    # What a task may override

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

    # Data

    def _buckets(self) -> Buckets | None:
        config = getattr(weights.core(self.model), "config", None)
        pads_right = getattr(self.processing_class, "padding_side", "right") == "right"
        if not self.is_compiled or not pads_right or config is None:
            return None
        limit = getattr(config, "max_position_embeddings", None) or sys.maxsize
        return Buckets(getattr(config, "pad_token_id", None) or 0, limit)

    def _may_split_steps(self) -> bool:
        if self.compute_loss_func is not None or type(self).training_step is not Trainer.training_step:
            return bool(self.loss_is_plain_mean) and "loss_is_plain_mean" in vars(self)
        # The claim covers the loss of the class that makes it, not that of a subclass.
        for holder in (self, *type(self).__mro__):
            if vars(holder).get("loss_is_plain_mean") is not None:
                return vars(holder)["loss_is_plain_mean"]
            if "compute_loss" in vars(holder) and holder is not transformers.Trainer:
                return False
        model, inner = weights.unwrap(self.model), weights.core(self.model)
        return (
            (model is inner or weights.is_peft(model))
            and type(inner).__module__.startswith("transformers.")
            and (self.predicts_next_token or type(inner).__name__.endswith("Classification"))
            and not getattr(inner.config, "output_router_logits", False)  # a loss over the whole batch
        )

    def get_train_dataloader(self) -> TrainLoader:
        if self.train_dataset is None:
            raise UserError("Training needs a train_dataset.")
        loader = TrainLoader(*self.without_unused_columns(self.train_dataset), self.args, self._buckets())
        if self._may_split_steps():
            loader.device = batches.CPU if self.args.device.type == "cpu" else batches.GPU
            # Each further pass would bring a new shape, or gather the weights again.
            if self.is_compiled or self.is_fsdp_enabled or self.args.ddp_static_graph:
                loader.device = batches.FEWEST_PASSES
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvalLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> EvalLoader:
        if test_dataset is None:
            raise UserError("Evaluation needs an eval_dataset.")
        loader = EvalLoader(*self.without_unused_columns(test_dataset), self.args, self._buckets())
        loader.in_lockstep, loader.all_columns = self.is_fsdp_enabled, test_dataset
        return loader

    # Evaluation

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
    ) -> list[records.Record]:
        model = self.model_for_evaluation()
        progress = console.Progress(self.args, phase, "rows", loader.size)
        mine = []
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
                mine.append(records.Record(batch.numbers, loss, targets, tokens, per_row))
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

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        step = self.state.global_step
        taken = {key for entry in self.state.log_history if entry["step"] == step for key in entry}
        super().log(logs, start_time)
        # A second score at one step, such as the best model's after training, would bend the curve.
        scalars = {
            f"final/{key}" if key in taken else tag_of(key): value
            for key, value in logs.items()
            if not (key in taken and key in ("epoch", "num_input_tokens_seen"))
        }
        if "loss" in logs or "train_loss" in logs:
            if self.tally.tokens:
                scalars["system/train_tokens_per_second"] = self.tally.tokens_per_second()
                scalars["system/train_peak_memory_mb"] = console.peak_memory_mb(self.args.device)
        elif self._eval_speed is not None and not any(key.startswith("eval_") for key in taken):
            scalars["system/eval_tokens_per_second"], self._eval_speed = self._eval_speed, None
            scalars["system/eval_peak_memory_mb"] = console.peak_memory_mb(self.args.device)
        self.board.add_scalars(scalars, step)

    # Training

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train, or resume this run if the output folder holds it unfinished."""
        if trial is not None:
            raise UserError("hyperparameter_search is not supported: launch each trial as a run of its own.")
        args = self.args
        with ranks.watched(), ExitStack() as stack:
            reseed(args.seed)
            self.identity = run_folder.describe_run(args, self.model, self.train_dataset, self.eval_dataset)
            resume = resume_from_checkpoint or args.resume_from_checkpoint
            self._start = run_folder.decide(args, self.identity, resume)
            if self._start.clear:
                self.output.refuse_to_clear(getattr(weights.core(self.model), "name_or_path", ""))
            self.resumed, self.tally, folder = {}, Tally(), None
            if self._start.checkpoint is not None:
                folder = stack.enter_context(checkpoints.on_every_node(self._start.checkpoint))
                self.resumed = run_folder.check_resumable(folder, self._start.checkpoint, self.identity)
            self.sigterm = stack.enter_context(postponed_sigterm(ranks.rank(), args.sigterm_timeout))
            result = super().train(folder and str(folder), None, ignore_keys_for_eval)
        if not self._in_job:
            run_folder.mark_finished(args, self.best_saved_step)
        return result

    def before_first_step(self) -> None:
        """The last checks, and only then the first change to the output folder."""
        args, state = self.args, self.state
        if self.model_init is not None:
            self._compile()
        self._check_best_metric()
        if self._start.checkpoint is not None:
            state.best_model_checkpoint = run_folder.find_best(args, state, self._start.checkpoint)
        run_folder.begin(args, self.identity, self._start, state.global_step)
        self.board.start_training(state.global_step, self.resumed.get("saved_at", 0.0))
        outputs.log_training_plan(args, state, self.model, self._start.checkpoint)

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

    # Outputs

    @contextmanager
    def job(self) -> Iterator[None]:
        """The run counts as finished only when this block ends, so a restart also redoes its end."""
        self._in_job = True
        try:
            yield
        finally:
            self._in_job = False
        if hasattr(self, "identity"):
            run_folder.mark_finished(self.args, self.best_saved_step)
        else:
            self.output.write_evaluation_record()
        self.output.log_closing_table(self.board)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        tensors = weights.gather_weights(self.model) if self.is_fsdp_enabled or self.args.should_save else {}
        if self.args.should_save:
            with files.new_files(Path(output_dir or self.args.output_dir), "model.safetensors") as stage:
                self.write_model(stage, tensors, original_names=True)
            self.output.has_model = True
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub()

    def save_state(self) -> None:
        if self.is_world_process_zero():
            with files.new_files(self.output.path, "trainer_state.json") as stage:
                self.state.save_to_json(stage / "trainer_state.json")

    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        self.output.write_results(split, metrics, combined)

    def create_model_card(self, *details: Any, **keywords: Any) -> None:
        self.output.write_model_card(self, *details, **keywords)

    def publish(self, **card: Any) -> None:
        """Write the model card and, with --push_to_hub, upload the output folder."""
        if self.args.push_to_hub:
            self.push_to_hub(**card)
        else:
            self.create_model_card(**card)
