"""transformers.Trainer, with one score and one model on any number of ranks."""

import functools
import inspect
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import AutocastKwargs
from transformers.integrations import TensorBoardCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput, speed_metrics
from transformers.training_args import OptimizerNames
from transformers.utils import can_return_loss, find_labels

from .. import anatomy, console, precision, private, remembered
from ..arguments import TrainingArguments
from ..batching.loaders import EvalLoader, TrainLoader
from ..collate import IGNORE, Inputs
from ..data.rows import Rows, first_of
from ..distributed import ranks
from ..distributed.signals import StopRequest
from ..errors import UserError
from ..reporting import hub, outputs
from ..reporting.publisher import Publisher
from ..reporting.reporter import Reporter, logged_at_this_step, without_predict_listeners
from ..storage import checkpoints, weights
from . import losses, preparation, probes
from .checkpointer import Checkpointer, Parts, best_step
from .loaders import Loaders
from .loop import job, publishing, saved, scoring, setup
from .passes import Passes
from .records import Tree


class Trainer(transformers.Trainer):
    """Takes the arguments of transformers.Trainer. A task of your own can set or override:

    - `compute_loss`, which returns the mean over one batch, and `count_targets`, that mean's divisor;
    - `loss_is_plain_mean`, which lets a step be split by length;
    - `takes_flat_passes`, for a loss that calls the model with `model_inputs`;
    - `prediction_step`, which reduces one batch to a loss and a few small values for each row;
    - `post_process`, which turns all rows' values into what `compute_metrics` gets;
    - `extra_columns`, which reach the batch although the model does not take them;
    - `per_token_columns`, which are padded with the tokens.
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
    per_token_columns: tuple[str, ...] = ()  # needed only where the rows' lengths do not show it
    predicts_next_token = False  # set for transformers' own causal language models
    loss_is_scaled_for_ga = False  # each loss is a mean over its own batch, which the loop then weighs

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]  # shows its signature
    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: object,
        post_process: Callable | None = None,
        **keywords: object,
    ) -> None:
        args = TrainingArguments() if args is None else args
        if not isinstance(args, TrainingArguments):
            raise UserError("Import TrainingArguments from utils_common too: it is what forms the job.")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module  # the Trainer wraps it again
        is_spread = getattr(model, "is_distributed_loading_by_transformers", False)
        if is_spread or (getattr(model, "tp_size", 1) or 1) > 1:
            raise UserError("Tensor parallelism is not supported: ranks would share rows. Use --fsdp.")
        if args.dry_run:
            outputs.redirect_to_scratch(args)
        if model is not None:
            remembered.note_model(weights.core(model))
        with ranks.together() if args.push_to_hub else nullcontext():  # rank 0 may be refused by the Hub
            # The stock Trainer refuses a quantized model with no adapter, even to score it.
            is_scored_only = getattr(model, "is_quantized", False) and not args.do_train
            with anatomy.replaced(model, False, "is_quantized") if is_scored_only else nullcontext():
                super().__init__(model, args, *others, **keywords)

        self.model_accepts_loss_kwargs = args.average_tokens_across_devices = False
        private.count_targets_with(self, self.divisor)
        inner = weights.core(self.model)
        if args.label_names is None:  # a wrapper's signature may hide them
            self.label_names = find_labels(type(weights.unwrap(self.model))) or anatomy.label_names(inner)
        self.can_return_loss = can_return_loss(type(inner))
        names = {kind.__name__ for kind in type(inner).__mro__}
        self.predicts_next_token |= not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        if self.compute_loss_func is not None:
            self.compute_loss_func = losses.WatchedLossFunc(self.compute_loss_func)
        if self.label_smoother is not None:
            self.label_smoother = losses.adapted(self.label_smoother, inner, self.predicts_next_token)
        if post_process is not None:
            self.post_process = post_process  # type: ignore[method-assign]

        for callback in (TensorBoardCallback, transformers.ProgressCallback, transformers.PrinterCallback):
            self.remove_callback(callback)
        self.add_callback(console.ConsoleCallback)
        if args.early_stopping_patience is not None:
            self.add_callback(transformers.EarlyStoppingCallback(args.early_stopping_patience))

        self.passes, self.checkpointer = Passes(args.device), Checkpointer(args, self.is_fsdp_enabled)
        self.reporter = Reporter(args)
        self.output = outputs.OutputFolder(args, getattr(inner, "name_or_path", ""))
        self.board, self.publisher = self.reporter.board, Publisher(args, self.reporter.board)
        self.stop: StopRequest | None = None  # while a signal may cut an evaluation short
        self.is_prepared = False  # whether accelerate has had the model
        self.is_trained = self.is_in_job = False  # a training that was cut short is none
        setup.adopt_model(self)
        console.log.info(f"Passes: {self.passes}")

    def create_accelerator_and_postprocess(self) -> None:
        # The model is compiled in place. accelerate's own wrapper would leave evaluation eager.
        backend, self.args.torch_compile_backend = self.args.torch_compile_backend, "no"
        super().create_accelerator_and_postprocess()
        self.args.torch_compile_backend = backend
        if self.args.fsdp_plugin_args is not None and not self.is_fsdp_enabled:
            preparation.insist_on_fsdp(self.accelerator, self.args.fsdp_plugin_args)
            self.is_fsdp_enabled = True

    @property
    def has_router_loss(self) -> bool:
        config = getattr(weights.core(self.model), "config", None)
        return getattr(getattr(config, "text_config", config), "output_router_logits", False)

    @property
    def updates_in_backward(self) -> bool:
        """Whether the optimiser takes each pass for a step, as LOMO and the layer-wise ones do."""
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        if optimizer is None:
            return OptimizerNames(self.args.optim).value.endswith(("lomo", "layerwise"))
        return isinstance(optimizer, LayerWiseDummyOptimizer) or hasattr(optimizer, "fused_backward")

    @property
    def all_extra_columns(self) -> set[str]:
        """A subclass's `extra_columns` add to those of its bases."""
        declared = [vars(holder).get("extra_columns", ()) for holder in (self, *type(self).__mro__)]
        return {name for names in declared for name in ([names] if isinstance(names, str) else names)}

    @property
    def parts(self) -> Parts:
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        return Parts(self.model, tokenizer, self.optimizer, self.lr_scheduler, self.accelerator.scaler)

    @property
    def loaders(self) -> Loaders:
        columns = self.label_names, self.all_extra_columns, self.per_token_columns
        return Loaders(self.args, self.parts, self.passes, self.data_collator, self.complete_row, *columns)

    def notify(self, event: str) -> transformers.TrainerControl:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)
        return self.control

    # Finding out how the model and the loss may be run

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Put the model on the run's device and under its autocast, before accelerate has had it."""
        autocast = self.accelerator.autocast(AutocastKwargs(cache_enabled=False))  # no copy of each weight
        widest = next(iter(precision.pending_types(self.model).values()), torch.bool)
        with probes.visiting(self.model, self.args.device, widest), autocast:
            yield

    def check_loss(self, trial: probes.LossTrial) -> None:
        """See on a few rows of the data whether what this Trainer says of its loss is true."""
        self.passes.check(
            trial, self.args.per_device_train_batch_size, bool(self.claim("loss_is_plain_mean"))
        )

    def claim(self, name: str) -> bool | None:
        """What this Trainer says of its loss: `loss_is_plain_mean` or `takes_flat_passes`."""
        if name == "loss_is_plain_mean" and self.has_router_loss and self.predicts_next_token:
            return False  # that loss is over the whole batch
        own = type(self).__mro__[: type(self).__mro__.index(Trainer)]
        return losses.claim(name, [self, *own], self.model, self.predicts_next_token)

    # What a task may use or override

    def model_inputs(self, inputs: Inputs) -> dict:
        """The batch without its labels and `extra_columns`, for a loss that you compute yourself."""
        dropped = {*self.label_names, *self.all_extra_columns}
        kept = {name: value for name, value in inputs.items() if name not in dropped}
        return kept | self.passes.flat_keywords(inputs)

    def model_for(self, model: Any, inputs: Inputs) -> Any:
        """Return the model as `compute_loss` and `prediction_step` should get it for this batch."""
        return model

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

    def complete_row(self, row: Any) -> Any:
        """Return a row as the collator should get it."""
        return row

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
        if (resume := resume_from_checkpoint) is None:
            resume = self.args.resume_from_checkpoint
        with job.training(self, resume, ignore_keys_for_eval) as loop:
            metrics = loop.train()
            private.memory_tracker(self).stop_and_update_metrics(metrics)
            self.log(metrics)
            if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
                with checkpoints.on_every_node(Path(self.state.best_model_checkpoint)) as folder:
                    weights.load_weights(self.model, folder)
                console.log.info(f"Loaded the best model, from step {best_step(self.state)}.")
            self.notify("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def get_train_dataloader(self) -> TrainLoader:
        if self.train_dataset is None:
            raise UserError("Training needs a train_dataset.")
        args, may_split = self.args, self.claim("loss_is_plain_mean")
        if self.passes.couples_rows:
            if args.global_batch_size > args.per_device_train_batch_size:
                raise UserError(losses.COUPLES_ROWS)
            console.log.warning("This loss is no plain mean over its rows, so each step is kept in one pass.")
            may_split = False
        # FSDP would gather the weights again for each pass, and a static graph wants equal steps.
        in_one_pass = bool(self.is_fsdp_enabled or args.ddp_static_graph or self.updates_in_backward)
        return self.loaders.for_training(self.train_dataset, may_split, in_one_pass)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Rows = None) -> EvalLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> EvalLoader:
        if test_dataset is None:
            raise UserError("Evaluation needs an eval_dataset.")
        return self.loaders.for_evaluation(test_dataset, first_of(self.eval_dataset), self.is_fsdp_enabled)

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
        return scoring.evaluate(self, dataloader, description, loss_only, ignore_keys, metric_key_prefix)

    def evaluating(self, data: Rows, what: str) -> AbstractContextManager[None]:
        """Get the model ready to run on `data` outside training, once the ranks agree on both."""
        return scoring.evaluating(self, data, what)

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
        """Train, and save and check the model, the log and the metrics. `samples` counts the user's rows."""
        saved.rehearse(self)
        metrics = self.train().metrics
        self.save_and_check()
        self.save_state()
        self.save_metrics("train", metrics | {"train_samples": samples})

    def save_and_check(self) -> None:
        """Save the model, load it again, and fail if it then answers differently."""
        self.save_model()
        saved.check(self)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_path)
        with self.output.saving_model(folder, self.is_trained):
            self.checkpointer.save_model(self.parts, folder, self.is_trained)
        if self.is_trained and not self.is_in_job:
            self.checkpointer.mark_finished(self.state)
        is_pushed_later = _internal_call or self.is_in_job
        if self.args.push_to_hub and not is_pushed_later and folder == self.args.output_path:
            publishing.push(self, "Model save", {})

    def save_state(self) -> None:
        self.output.write_state(self.state)

    def save_metrics(self, split: str, metrics: dict, combined: bool = True) -> None:
        self.output.write_results(split, metrics, combined)

    def create_model_card(self, *details: object, **keywords: object) -> None:
        given = inspect.signature(super().create_model_card).bind(*details, **keywords)
        publishing.write_card(self, given.arguments)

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
        upload = publishing.push(self, commit_message, card, token=token, revision=revision)
        return self.publisher.uploader.wait() if blocking and not self.is_in_job else upload

    def publish(self, **card: Any) -> None:
        """Write the model card and, with --push_to_hub, upload the model that was saved."""
        self.publisher.has_published = True
        if not self.args.push_to_hub:
            self.create_model_card(**card)
        elif self.is_in_job and self.checkpointer.model_files is not None:
            publishing.push(self, "End of training", card)
        else:
            self.push_to_hub(**card)
