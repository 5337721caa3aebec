"""transformers.Trainer, with one score and one model on any number of ranks."""

import functools
import inspect
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import TensorBoardCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput, speed_metrics
from transformers.utils import can_return_loss, find_labels

from .. import console, private
from ..arguments import TrainingArguments
from ..batching.loaders import EvalLoader, TrainLoader
from ..collate import IGNORE, Inputs
from ..data.rows import Rows
from ..distributed import ranks
from ..errors import UserError
from ..reporting import hub, outputs
from ..reporting.reporter import Reporter, logged_at_this_step, without_predict_listeners
from ..storage import weights
from . import feeding, job, losses
from .checkpointer import Checkpointer
from .evaluation import Evaluation
from .loop import Loop
from .passes import Passes
from .preparation import Preparation, insist_on_fsdp
from .publisher import Publisher
from .records import Tree
from .state import RunState


class Trainer(transformers.Trainer):
    """Takes the arguments of transformers.Trainer. A task of your own can set or override:

    - `compute_loss`, which returns the mean over one batch, and `count_targets`, that mean's divisor;
    - `loss_is_plain_mean`, which lets a step be split by length;
    - `takes_flat_passes`, for a loss that calls the model with `model_inputs`;
    - `prediction_step`, which reduces one batch to a loss and a few small values for each row;
    - `post_process`, which turns all rows' values into what `compute_metrics` gets;
    - `extra_columns`, which reach the batch although the model does not take them.
    """

    args: TrainingArguments
    model: torch.nn.Module
    state: transformers.TrainerState
    control: transformers.TrainerControl
    compute_loss_func: Callable | None
    label_smoother: Callable | None
    is_fsdp_enabled: bool
    hub_model_id: str | None

    loss_is_plain_mean: bool | None = None  # None: only for transformers' own classifiers and language models
    takes_flat_passes: bool | None = None  # the same
    extra_columns: tuple[str, ...] = ()
    predicts_next_token = False  # set for transformers' own causal language models
    loss_is_scaled_for_ga = False  # each loss is a mean over its own batch, which the loop then weighs

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]  # shows its signature
    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: object,
        **keywords: object,
    ) -> None:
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
        with ranks.together() if args.push_to_hub else nullcontext():  # rank 0 may be refused by the Hub
            super().__init__(model, args, *others, **keywords)
        if self.eval_dataset is None and any(":" in split for split in args.provenance.data):
            raise UserError(
                "This script takes one --validation_file. For several, use validation_data() as ours do."
            )

        self.model_accepts_loss_kwargs = args.average_tokens_across_devices = False
        private.count_targets_with(self, self.divisor)
        inner = weights.core(self.model)
        if args.label_names is None:  # a wrapper's signature may hide them
            self.label_names = find_labels(type(weights.unwrap(self.model))) or find_labels(type(inner))
        self.can_return_loss = can_return_loss(type(inner))
        names = {kind.__name__ for kind in type(inner).__mro__}
        self.predicts_next_token |= not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        losses.adapt(self)

        for callback in (TensorBoardCallback, transformers.ProgressCallback, transformers.PrinterCallback):
            self.remove_callback(callback)
        self.add_callback(console.ConsoleCallback)
        if args.early_stopping_patience is not None:
            self.add_callback(transformers.EarlyStoppingCallback(args.early_stopping_patience))

        self.passes = Passes(args.device)
        self.preparation = Preparation(self)
        self.checkpointer = Checkpointer(self)
        self.evaluation = Evaluation(self)
        self.reporter = Reporter(args)
        self.board = self.reporter.board
        self.output = outputs.OutputFolder(args, getattr(inner, "name_or_path", ""))
        self.publisher = Publisher(self)
        self.run_state: RunState | None = None  # until `train` is called
        self.is_in_job = False
        self.preparation.adopt_model()
        console.log.info(f"Passes: {self.preparation.describe_passes()}")

    def create_accelerator_and_postprocess(self) -> None:
        # The model is compiled in place. accelerate's own wrapper would leave evaluation eager.
        backend, self.args.torch_compile_backend = self.args.torch_compile_backend, "no"
        super().create_accelerator_and_postprocess()
        self.args.torch_compile_backend = backend
        if self.args.fsdp_plugin_args is not None and not self.is_fsdp_enabled:
            insist_on_fsdp(self)

    @property
    def is_compiled(self) -> bool:
        return self.args.torch_compile or any(
            hasattr(part, private.COMPILED) for part in self.model.modules()
        )

    @property
    def has_router_loss(self) -> bool:
        config = getattr(weights.core(self.model), "config", None)
        return getattr(getattr(config, "text_config", config), "output_router_logits", False)

    @property
    def customisers(self) -> list[object]:
        """This object and the classes that a task or a user has put above this one, nearest first."""
        classes = type(self).__mro__
        return [self, *classes[: classes.index(Trainer)]]

    def notify(self, event: str) -> transformers.TrainerControl:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)
        return self.control

    # What a task may use or override

    def model_inputs(self, inputs: Inputs) -> dict:
        """The batch without its labels and `extra_columns`, for a loss that you compute yourself."""
        dropped = {*self.label_names, *feeding.extra_columns(self)}
        kept = {name: value for name, value in inputs.items() if name not in dropped}
        return kept | self.passes.flat_keywords(inputs)

    def compute_loss(self, model: torch.nn.Module, inputs: Inputs, *others: Any, **keywords: Any) -> Any:
        plan = self.passes.flat_keywords(inputs)
        return super().compute_loss(model, {**inputs, **plan} if plan else inputs, *others, **keywords)

    def count_targets(self, inputs: Inputs) -> float | torch.Tensor:
        """What a batch's loss is divided by: the number of its labelled tokens, or else of its rows."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return len(next(value for value in inputs.values() if torch.is_tensor(value) and value.ndim))
        if self.predicts_next_token and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return (labels != IGNORE).sum()

    def divisor(self, inputs: Inputs) -> float | torch.Tensor:
        """What to divide a batch's summed loss by: `count_targets`, but never 0."""
        count = self.count_targets(inputs)
        return count + (count == 0)

    def targets_in(self, inputs: Inputs) -> float:
        count = self.count_targets(inputs)
        return count.item() if isinstance(count, torch.Tensor) else count

    def post_process(self, dataset: Rows, predictions: Tree, labels: Tree) -> tuple[Tree, Tree]:
        """Given all rows' outputs in input order, return the predictions and labels to score."""
        return predictions, labels

    # Training

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train, or resume this run if the output folder holds it unfinished."""
        if trial is not None:
            raise UserError("hyperparameter_search is not supported: launch each trial as a run of its own.")
        private.memory_tracker(self).start()
        resume = (
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        with job.training(self, resume) as (loader, run, stop):
            metrics = Loop(self, loader, run, stop, ignore_keys_for_eval).train()
            private.memory_tracker(self).stop_and_update_metrics(metrics)
            self.log(metrics)
            if self.args.load_best_model_at_end:
                self.checkpointer.load_best()
            self.notify("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def get_train_dataloader(self) -> TrainLoader:
        if self.train_dataset is None:
            raise UserError("Training needs a train_dataset.")
        return feeding.train_loader(self, self.train_dataset)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Rows = None) -> EvalLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> EvalLoader:
        if test_dataset is None:
            raise UserError("Evaluation needs an eval_dataset.")
        return feeding.eval_loader(self, test_dataset)

    def evaluation_loop(
        self,
        dataloader: torch.utils.data.DataLoader | EvalLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if not isinstance(dataloader, EvalLoader):
            raise UserError("The evaluation loaders cannot be replaced: change the data set or the collator.")
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        return self.evaluation.run(dataloader, description, metric_key_prefix, loss_only, ignore_keys)

    def predict(
        self,
        test_dataset: Rows,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        metric_key_suffix: str = "",
    ) -> PredictionOutput:
        """As the stock method, but the scores also reach the log, and each callback gets them once."""
        private.memory_tracker(self).start()
        loader, started = self.get_test_dataloader(test_dataset), time.time()
        output = self.evaluation_loop(loader, "Prediction", None, ignore_keys, metric_key_prefix)
        steps = math.ceil(output.num_samples / (self.args.eval_batch_size * self.args.world_size))
        metrics = output.metrics | speed_metrics(metric_key_prefix, started, output.num_samples, steps)
        metrics = {key + metric_key_suffix: value for key, value in metrics.items()}
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        private.memory_tracker(self).stop_and_update_metrics(metrics)
        with without_predict_listeners(self.callback_handler):
            self.log(dict(metrics))
        return PredictionOutput(output.predictions, output.label_ids, metrics)

    # Outputs

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if start_time is not None and self.args.include_num_input_tokens_seen != "no":
            logs |= speed_metrics("train", start_time, num_tokens=self.state.num_input_tokens_seen)
        taken = logged_at_this_step(self.state)
        super().log(logs)
        self.reporter.report(logs, self.state.global_step, taken)

    def job(self, task: str | None = None) -> AbstractContextManager[None]:
        """The run counts as finished only when this block ends, so a restart also redoes its end.

        With --push_to_hub, or given the Hub's name for the task, it then publishes a model that was trained.
        """
        return job.running(self, task)

    def train_and_save(self, samples: int | None = None) -> None:
        """Train, and save the model, the log and the training metrics. `samples` counts the user's rows."""
        metrics = self.train().metrics
        self.save_model()
        self.save_state()
        self.save_metrics("train", metrics | {"train_samples": samples})

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_path)
        is_final = self.run_state is not None and not self.is_in_train
        with self.output.saving_model(folder, is_final):
            self.checkpointer.save_model(folder, is_final)
        if is_final and not self.is_in_job:
            self.checkpointer.mark_finished()
        is_pushed_later = _internal_call or self.is_in_job
        if self.args.push_to_hub and not is_pushed_later and folder == self.args.output_path:
            self.publisher.push("Model save")

    def save_state(self) -> None:
        self.output.write_state(self.state)

    def save_metrics(self, split: str, metrics: dict, combined: bool = True) -> None:
        self.output.write_results(split, metrics, combined)

    def create_model_card(self, *details: object, **keywords: object) -> None:
        given = inspect.signature(super().create_model_card).bind(*details, **keywords)
        self.output.write_model_card(self.publisher.card(**given.arguments))

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Make the repository on the Hub, or find it, and check that the token may write to it."""
        if self.is_world_process_zero():
            self.hub_model_id = hub.open_repository(self.args, token, private)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> object:
        """Save the model, and upload it with its card and scores. Inside `job()`, the block's end waits."""
        self.publisher.has_published = True
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        upload = self.publisher.push(commit_message, token, revision, **card)
        return self.publisher.uploader.wait() if blocking and not self.is_in_job else upload

    def publish(self, **card: Any) -> None:
        """Write the model card and, with --push_to_hub, upload the model that was saved."""
        self.publisher.has_published = True
        if not self.args.push_to_hub:
            self.create_model_card(**card)
        elif self.is_in_job and self.checkpointer.model_files is not None:
            self.publisher.push("End of training", **card)
        else:
            self.push_to_hub(**card)
