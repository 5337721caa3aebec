"""transformers.Trainer, with one score and one model on any number of ranks."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import TensorBoardCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import TrainOutput
from transformers.utils import can_return_loss, find_labels

from .. import console
from ..arguments import TrainingArguments
from ..batching import batches
from ..batching.loaders import TrainLoader, reseed
from ..distributed import ranks
from ..distributed.watchdog import postponed_sigterm
from ..errors import UserError
from ..reporting import outputs
from ..reporting.board import Board, tag_of
from ..storage import checkpoints, files, run_folder, weights
from .evaluation import Evaluator
from .tally import Tally


class Trainer(Evaluator):
    """Takes the arguments of transformers.Trainer. A task of your own can set or override:

    - `compute_loss`, which returns the mean over one batch, and `count_targets`, that mean's divisor;
    - `loss_is_plain_mean`, which lets a step be split by length;
    - `prediction_step`, which reduces one batch to a loss and a few small values for each row;
    - `post_process`, which turns all rows' values into what `compute_metrics` gets;
    - `extra_columns`, which reach the batch although the model does not take them.
    """

    loss_is_plain_mean: bool | None = None  # None: only for transformers' own classifiers and language models

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]  # shows its signature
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
        if args.device.type == "cpu":
            weights.align(self.model)
        self._compile()
        if self.is_fsdp_enabled:
            self.choose_fsdp_units()

        for callback in (TensorBoardCallback, transformers.ProgressCallback, transformers.PrinterCallback):
            self.remove_callback(callback)
        self.add_callback(console.ConsoleCallback)
        if args.early_stopping_patience is not None:
            self.add_callback(transformers.EarlyStoppingCallback(args.early_stopping_patience))
        self.board = Board(args)
        self.output = outputs.OutputFolder(args)
        self._in_job = False

    def _compile(self) -> None:
        if self.args.torch_compile and "_orig_mod" not in self.model._modules:
            self.model.compile(backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode)

    # Data

    def _may_split_steps(self) -> bool:
        # A claim covers the loss of the class that makes it, and not one that is put in later.
        for holder in (self, *type(self).__mro__):
            if holder is transformers.Trainer:
                break
            if vars(holder).get("loss_is_plain_mean") is not None:
                return vars(holder)["loss_is_plain_mean"]
            if any(vars(holder).get(name) for name in ("compute_loss_func", "compute_loss", "training_step")):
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
            # FSDP would gather the weights again for each pass, and a static graph wants equal steps.
            whole = self.is_fsdp_enabled or self.args.ddp_static_graph
            loader.device = batches.WHOLE_BATCHES if whole else self.batch_device
        return loader

    # Logging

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
