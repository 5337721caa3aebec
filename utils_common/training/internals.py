"""All that leans on the private side of transformers.Trainer. Read this file when upgrading it."""

import inspect
import math
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from accelerate.utils import DistributedType, TorchDynamoPlugin
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import get_model_param_count

from ..batching.loaders import Batch, TrainLoader, reseed
from ..console import log
from ..distributed import ranks
from ..distributed.watchdog import SIGTERM_EXIT_CODE
from ..errors import UserError
from ..storage import checkpoints, weights
from .tally import Tally


def count_tokens(inputs: dict[str, Any], padding: bool = False) -> int:
    if "attention_mask" in inputs and not padding:
        return int(inputs["attention_mask"].sum())
    return inputs["input_ids"].numel() if "input_ids" in inputs else 0


class TrainerInternals(transformers.Trainer):
    """The base of `Trainer`, which supplies `count_targets` and `before_first_step`."""

    loss_is_scaled_for_ga = False  # every loss is a mean over its own batch; `_run_step` weighs it
    extra_columns: tuple[str, ...] = ()

    control: transformers.TrainerControl
    is_fsdp_enabled: bool

    # Set by `Trainer.train`.
    identity: dict[str, Any]
    resumed: dict[str, Any]
    sigterm: threading.Event
    tally: Tally

    # Set-up

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        # `Trainer` compiles the model in place. accelerate's wrapper would leave evaluation eager.
        self._fsdp_plugin = kwargs.get("fsdp_plugin")
        return super()._build_accelerator_args(**kwargs) | {"dynamo_plugin": TorchDynamoPlugin(backend="no")}

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if self._fsdp_plugin is not None and not self.is_fsdp_enabled:
            # On CPUs accelerate falls back to DDP without a word, although FSDP2 works on gloo.
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, self._fsdp_plugin
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            self.is_fsdp_enabled = True

    def choose_fsdp_units(self) -> None:
        """Shard layer by layer. accelerate shards the token embedding itself, and fails to do so twice."""
        plugin, model = self.accelerator.state.fsdp_plugin, weights.core(self.model)
        if plugin.transformer_cls_names_to_wrap is None and getattr(model, "_no_split_modules", None):
            embedding = model.get_input_embeddings()
            units = {type(part).__name__ for part in model.modules() if embedding not in part.modules()}
            plugin.transformer_cls_names_to_wrap = sorted(units.intersection(model._no_split_modules))

    def without_unused_columns(self, dataset: Any) -> tuple[Any, Any]:
        """The data set and the collator, cut down to the columns that the model or the task takes."""
        models = (weights.unwrap(self.model), weights.core(self.model))
        taken = {name for model in models for name in inspect.signature(model.forward).parameters}
        self._signature_columns = sorted(
            {*taken, "label", "label_ids", *self.label_names, *self.extra_columns}
        )
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
            return self._remove_unused_columns(dataset), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator)

    def model_for_evaluation(self) -> Any:
        """The model, with autocast and sharding but outside DDP, whose forward pass is a collective."""
        if not self.accelerator._models:
            if self.is_fsdp_enabled:
                self.accelerator.prepare(self.model)
            else:
                self.accelerator.prepare_model(self.model, evaluation_mode=True)
            # With this mark left on, a later train() would skip DDP, and ranks would drift apart.
            weights.unwrap(self.model)._is_accelerate_prepared = self.model._is_accelerate_prepared = False
        if not self.is_in_train and (self.args.fp16_full_eval or self.args.bf16_full_eval):
            self.model.to(self.args.device, torch.float16 if self.args.fp16_full_eval else torch.bfloat16)
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()  # schedule-free optimisers keep two sets of weights
        return self.model.eval()

    def to_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        device = self.args.device
        if device.type == "cuda" and self.args.torch_compile:
            torch.compiler.cudagraph_mark_step_begin()
        return {
            name: value.to(device, non_blocking=device.type == "cuda") if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        return self.count_targets(batch_samples[0])  # the stock count is a collective

    # Training

    def set_initial_training_values(self, args: Any, dataloader: TrainLoader) -> tuple[Any, ...]:
        if not isinstance(dataloader, TrainLoader):
            raise UserError("get_train_dataloader cannot be replaced: change the data set or the collator.")
        size, per_epoch, batch = dataloader.size, dataloader.steps_per_epoch, args.global_batch_size
        if size is None or per_epoch is None:  # an endless stream is one long epoch
            size, per_epoch = args.max_steps * batch, args.max_steps
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        if not per_epoch or steps <= 0:
            raise UserError(f"There is no training step to take: {size} rows, in batches of {batch}.")
        rows_trained = steps // per_epoch * min(size, per_epoch * batch) + steps % per_epoch * batch
        return math.ceil(steps / per_epoch), per_epoch, size, rows_trained, batch, per_epoch, steps

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, checkpoint: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, checkpoint)
        self.state.compute_steps(self.args, max_steps)  # today's flags, not the checkpoint's
        self._flops_per_token = 6 * get_model_param_count(self.model)
        self._started_at: float | None = None
        self.before_first_step()
        return prepared

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self.state.global_step > 0:
            return {}  # --eval_on_start, in a run that started earlier
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def _resume_sums(self, start_time: float) -> None:
        """Make the logged means, train_loss and the runtime cover the whole run."""
        self._started_at = start_time - self.resumed.get("runtime", 0.0)
        if self.resumed:
            self._initial_global_step = 0
            self._tr_loss += self.resumed["unlogged_loss"]
            self._total_loss_scalar = self.resumed["logged_loss"]
            self._globalstep_last_logged = self.resumed["last_logged_step"]

    def _run_epoch(self, *, model: Any, epoch: int, train_dataloader: TrainLoader, **loop: Any) -> None:
        args, state, per_epoch = self.args, self.state, loop["num_update_steps_per_epoch"]
        if self._started_at is None:
            self._resume_sums(loop["start_time"])
        if state.global_step >= state.max_steps or self.resumed.get("stopped_early_in") == state.max_steps:
            self.control.should_training_stop = True
            return
        skip = max(0, state.global_step - epoch * per_epoch)
        for number, step in enumerate(train_dataloader.steps(epoch, skip), start=skip + 1):
            grad_norm, rate = self._run_step(model, step)
            state.epoch = epoch + number / per_epoch
            control = self.callback_handler.on_step_end(args, state, self.control)
            # The epoch's evaluation comes before this step's save, or a resumed run would miss it.
            if ended := number == per_epoch or control.should_epoch_stop or control.should_training_stop:
                control = self.callback_handler.on_epoch_end(args, state, control)
            self.control = control
            if ended or control.should_log or control.should_evaluate or control.should_save:
                self._settle()
            keys = loop["ignore_keys_for_eval"]
            self._maybe_log_save_evaluate(
                self._tr_loss, grad_norm, model, None, epoch, keys, loop["start_time"], rate
            )
            if ended or self.control.should_training_stop:
                return

    def _run_step(self, model: Any, step: list[Batch]) -> tuple[Any, float]:
        args, state = self.args, self.state
        targets = [int(self.count_targets(batch.inputs)) for batch in step]
        all_targets, all_tokens = self._agree_on_step(step, targets)
        reseed(args.seed, state.global_step, ranks.rank())  # dropout depends on nothing that came before
        self.control = self.callback_handler.on_step_begin(args, state, self.control)

        loss = torch.zeros((), device=args.device)
        for batch, own_targets in zip(step, targets, strict=True):
            last = batch is step[-1]
            # training_step divides the batch's mean loss by this, and DDP then averages over ranks.
            share = batch.counts * own_targets * ranks.world_size() / max(all_targets, 1)
            self.current_gradient_accumulation_steps = 1 / share if share else math.inf
            self.accelerator.sync_gradients = last
            # FSDP would keep whole gradients if it skipped a reduction.
            with nullcontext() if last or self.is_fsdp_enabled else self.accelerator.no_sync(model):
                batch_loss = self.training_step(model, self.to_device(batch.inputs), max(own_targets, 1))
            if share:
                loss += batch_loss
            if not last:
                self.control = self.callback_handler.on_substep_end(args, state, self.control)

        grad_norm = self._get_grad_norm(
            model, self._clip_grad_norm(model) if args.max_grad_norm > 0 else None
        )
        grad_norm = grad_norm.full_tensor() if hasattr(grad_norm, "full_tensor") else grad_norm
        rate = self._step_optimizer(model)
        state.global_step += 1
        state.total_flos += float(self._flops_per_token * all_tokens)
        self.tally.add(state.global_step, loss, grad_norm, all_tokens)
        if self.tally.is_due():
            self._settle()
        return grad_norm, rate

    def _agree_on_step(self, step: list[Batch], targets: list[int]) -> tuple[int, int]:
        """The one message of each step: the job's target and token counts, and any SIGTERM."""
        real = [batch.inputs for batch in step if batch.counts]
        padding = self.args.include_num_input_tokens_seen == "all"
        counts = (
            sum(count for count, batch in zip(targets, step, strict=True) if batch.counts),
            sum(count_tokens(inputs) for inputs in real),
            sum(count_tokens(inputs, padding) for inputs in real),
            self.sigterm.is_set(),
        )
        messages = ranks.gather((step[0].digest, counts))
        ranks.require_same([digest for digest, _ in messages], "training data")
        all_targets, all_tokens, seen, sigterms = map(
            sum, zip(*(counts for _, counts in messages), strict=True)
        )
        if sigterms:
            self._save_and_exit()
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += seen
        return all_targets, all_tokens

    def _save_and_exit(self) -> None:
        if self.state.global_step:
            self._settle()
            self._save_checkpoint(self.model, None)
        log.warning(f"SIGTERM at step {self.state.global_step}. Run the same command to go on from there.")
        sys.exit(SIGTERM_EXIT_CODE)

    def _step_optimizer(self, model: Any) -> float:
        self.control = self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.control = self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        rate = self._get_learning_rate()
        follows_metric = "metrics" in inspect.signature(self.lr_scheduler.step).parameters
        if not follows_metric and not self.accelerator.optimizer_step_was_skipped:
            self.lr_scheduler.step()
        model.zero_grad()
        return rate

    def _settle(self) -> None:
        self._tr_loss += self.tally.settle(loss_scaling=self.accelerator.scaler is not None)

    def store_flos(self) -> None:
        """`_run_step` has already counted them, on real tokens."""

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        if self._started_at is None:  # resumed from the run's very last step
            self._resume_sums(start_time)
        self._settle()
        if any(ranks.gather(self.sigterm.is_set())):  # it came during the last step
            self._save_and_exit()
        # The stock clean-up would delete the last checkpoint while a restart may still need it.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(trial, num_train_samples, self._started_at)
        finally:
            self.args.save_total_limit = limit

    # Checkpoints

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self.args.load_best_model_at_end:
            self.control.should_save = True  # even between two --save_steps
        return is_best

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, state = self.args, self.state
        path = checkpoints.path_of(Path(args.output_dir), state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        stateful = [
            item
            for item in (*self.callback_handler.callbacks, self.control)
            if isinstance(item, ExportableState)
        ]
        state.stateful_callbacks = transformers.TrainerState(stateful_callbacks=stateful).stateful_callbacks
        assert self._started_at is not None
        progress = {
            "runtime": time.time() - self._started_at,
            "unlogged_loss": self._tr_loss.item(),
            "logged_loss": self._total_loss_scalar,
            "last_logged_step": self._globalstep_last_logged,
            "stopped_early_in": state.max_steps if self.control.should_training_stop else None,
        }
        tensors = weights.gather_weights(self.model)
        objects = {} if args.save_only_model else self._optimizer_files()
        with ranks.disk_by_disk():
            if args.should_save and not checkpoints.read_index(path):
                with checkpoints.new_checkpoint(path, {"identity": self.identity, **progress}) as stage:
                    self.write_model(stage, tensors, original_names=False)
                    for name, value in objects.items():
                        checkpoints.save_object(value, stage / name)
                    state.save_to_json(stage / "trainer_state.json")
                checkpoints.rotate(path.parent, args.save_total_limit, self.best_saved_step)
        if args.push_to_hub:
            self._push_from_checkpoint(str(path))

    @property
    def best_saved_step(self) -> int | None:
        best = self.state.best_model_checkpoint
        return int(best.rpartition("-")[2]) if best else None

    def _optimizer_files(self) -> dict[str, Any]:
        objects = {
            checkpoints.OPTIMIZER: weights.gather_optimizer(self.optimizer),
            "scheduler.pt": self.lr_scheduler.state_dict(),
        }
        if self.accelerator.scaler is not None:
            objects["scaler.pt"] = self.accelerator.scaler.state_dict()
        return objects

    def write_model(self, folder: Path, tensors: dict[str, Any], original_names: bool) -> None:
        weights.save_weights(self.model, tensors, folder, original_names)
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        checkpoints.save_object(self.args, folder / "training_args.bin")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        weights.load_weights(self.model, Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        weights.load_optimizer(self.optimizer, Path(checkpoint, checkpoints.OPTIMIZER))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))

    def _load_best_model(self) -> None:
        with checkpoints.on_every_node(Path(self.state.best_model_checkpoint)) as folder:
            weights.load_weights(self.model, folder)
        log.info(f"Loaded the best model, from step {self.best_saved_step}.")
