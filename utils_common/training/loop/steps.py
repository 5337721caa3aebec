"""The training loop: epochs, one optimiser step, and what may follow a step."""

import inspect
import math
import signal
import sys
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_pt_utils import get_model_param_count
from transformers.trainer_utils import speed_metrics

from ... import memory, private
from ...arguments import TrainingArguments
from ...batching.loaders import Position, TrainLoader
from ...batching.maker import Batch
from ...batching.streams import reseed
from ...collate import count_tokens
from ...console import log
from ...distributed import ranks
from ...distributed.signals import Interrupted, StopRequest, exit_code
from ...errors import UserError
from ...reporting.reporter import log_shared
from ..losses import require_loss_func_was_used
from ..state import RunState
from ..tally import ScaleWatch, Tally

if TYPE_CHECKING:
    from ..trainer import Trainer

FLOPS_A_WEIGHT = 6  # for one token: a multiply and an add forward, and twice that backward


class StepReport(NamedTuple):
    """The one message that each rank sends before a step."""

    digest: str
    targets: float
    tokens: int
    tokens_with_padding: int
    signal: int


def _follows_metric(scheduler: torch.optim.lr_scheduler.LRScheduler) -> bool:
    return "metrics" in inspect.signature(scheduler.step).parameters


def new_state(trainer: "Trainer") -> TrainerState:
    listeners = [*trainer.callback_handler.callbacks, trainer.control]
    stateful: list = [one for one in listeners if isinstance(one, ExportableState)]
    return TrainerState(stateful_callbacks=stateful)


def best_metric_among(names: Collection[str], args: TrainingArguments) -> str:
    if (name := "eval_" + str(args.metric_for_best_model).removeprefix("eval_")) not in names:
        raise UserError(f"--metric_for_best_model: there is no {name}. Choose from {', '.join(names)}.")
    return name


class Loop:
    """One call of `Trainer.train`, on a model that is already prepared and, if need be, restored."""

    def __init__(
        self,
        trainer: "Trainer",
        loader: TrainLoader,
        run: RunState,
        stop: StopRequest,
        ignore_keys: list[str] | None,
    ) -> None:
        self.trainer, self.loader, self.run = trainer, loader, run
        self.stop, self.ignore_keys = stop, ignore_keys
        self.args, self.state = trainer.args, trainer.state
        self.model = trainer.model_wrapped
        self.flops_a_token = FLOPS_A_WEIGHT * get_model_param_count(trainer.model)
        self.length = loader.run_length()
        self.tokens = self.shared = 0  # all ranks' tokens, and those that this rank took from a shared prefix
        self.tally, scaler = Tally(), trainer.accelerator.scaler
        self.scale = ScaleWatch(scaler, self.state.max_steps) if scaler else None

    def train(self) -> dict[str, float]:
        """Take the steps that are left, and return the whole run's metrics."""
        trainer, state, run = self.trainer, self.state, self.run
        self.model.zero_grad()
        trainer.notify("on_train_begin")
        if self.args.eval_on_start and state.global_step == 0:
            self._evaluate()
        if run.evaluation_due:
            trainer.control.should_evaluate = trainer.control.should_save = True
            trainer.control.should_training_stop = run.stopped_early_in == state.max_steps
            self._evaluate_and_save()
        if state.global_step >= state.max_steps or run.stopped_early_in == state.max_steps:
            trainer.control.should_training_stop = True
        for epoch in range(state.global_step // self.length.steps_an_epoch, self.length.epochs):
            if trainer.control.should_training_stop:
                break
            self._train_epoch(epoch)
        if number := max(ranks.gather(self.stop.signal)):  # it came during the last step
            self._save_and_exit(number)
        log_shared("Training", sum(ranks.gather(self.shared)), self.tokens)

        steps = state.global_step - run.uncounted_steps
        rows = self.length.rows * steps / state.max_steps
        speeds = speed_metrics("train", run.started_at, num_samples=rows, num_steps=steps)
        loss = (run.logged_loss + run.unlogged_loss) / max(steps, 1)
        return speeds | {"total_flos": state.total_flos, "train_loss": loss}

    def _train_epoch(self, epoch: int) -> None:
        trainer, steps = self.trainer, self.length.steps_an_epoch
        trainer.notify("on_epoch_begin")
        done = max(0, self.state.global_step - epoch * steps)
        start = Position(*self.run.stream_position) if self.run.stream_position else None
        for number, batches in enumerate(self.loader.steps(epoch, done, start), start=done + 1):
            grad_norm, rate = self._step(batches)
            self.run.stream_position = self.loader.positions.pop(number - 1, None)
            self.state.epoch = epoch + number / steps
            control = trainer.notify("on_step_end")
            # The epoch's evaluation comes before this step's save, or a resumed run would miss it.
            if ended := number == steps or control.should_epoch_stop or control.should_training_stop:
                control = trainer.notify("on_epoch_end")
            if ended or control.should_log or control.should_evaluate or control.should_save:
                self._settle()
            if control.should_log:
                self._log(grad_norm, rate)
            self._evaluate_and_save()
            if ended or trainer.control.should_training_stop:
                return

    # One step

    def _step(self, batches: list[Batch]) -> tuple[torch.Tensor, float]:
        """Returns the gradient's norm, and the learning rate that was used."""
        trainer, args, state = self.trainer, self.args, self.state
        targets = [trainer.targets_in(batch.inputs) for batch in batches]
        if (len(batches) > 1 or ranks.world_size() > 1) and trainer.updates_in_backward:
            raise UserError(
                "This optimiser updates the weights during the backward pass, so a step must be a single "
                "pass: one process, no --gradient_accumulation_steps, and a model that takes padding."
            )
        all_targets, all_tokens = self._agree_on_step(batches, targets)
        reseed(args.seed, state.global_step, ranks.rank())  # dropout depends on nothing that came before
        trainer.notify("on_step_begin")

        loss = torch.zeros((), device=args.device)
        for batch, own_targets in zip(batches, targets, strict=True):
            # DDP averages over ranks, so a rank's share is its part of the step times their number.
            share = 0 if batch.is_filler else own_targets * ranks.world_size() / (all_targets or 1)
            batch_loss = self._backward(batch, own_targets, share, last=batch is batches[-1])
            if share:
                loss += batch_loss
            self.shared += 0 if batch.is_filler else trainer.passes.shared

        limit = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        grad_norm = ranks.whole(trainer.accelerator.clip_grad_norm_(self.model.parameters(), limit))
        trainer.notify("on_pre_optimizer_step")
        with memory.explained("in the optimiser's step"):
            trainer.optimizer.step()
        trainer.notify("on_optimizer_step")
        rate = private.learning_rate(trainer)
        was_skipped = self.scale is not None and self.scale.has_skipped()
        if not _follows_metric(trainer.lr_scheduler) and not was_skipped:
            trainer.lr_scheduler.step()
        self.model.zero_grad()

        state.global_step += 1
        state.total_flos += float(self.flops_a_token * all_tokens)
        self.tokens += all_tokens
        trainer.reporter.count_trained(all_tokens)
        self.tally.add(state.global_step, loss, grad_norm)
        if self.tally.is_due():
            self._settle()
        return grad_norm, rate

    def _agree_on_step(self, batches: list[Batch], targets: list[float]) -> tuple[float, int]:
        """The targets and the tokens of the step, over all ranks."""
        real = [number for number, batch in enumerate(batches) if not batch.is_filler]
        mine = StepReport(
            digest=batches[0].digest,
            targets=sum(targets[number] for number in real),
            tokens=sum(count_tokens(batches[number].inputs) for number in real),
            tokens_with_padding=sum(count_tokens(batches[number].inputs, padding=True) for number in real),
            signal=self.stop.signal,
        )
        reports = ranks.gather(mine)
        ranks.require_same([report.digest for report in reports], "training data")
        if number := max(report.signal for report in reports):
            self._save_and_exit(number)
        tokens = sum(report.tokens for report in reports)
        if self.args.include_num_input_tokens_seen == "all":
            self.state.num_input_tokens_seen += sum(report.tokens_with_padding for report in reports)
        elif self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += tokens
        return sum(report.targets for report in reports), tokens

    def _backward(self, batch: Batch, targets: float, share: float, last: bool) -> torch.Tensor:
        """One pass. It adds `share` of the gradient of the batch's mean loss."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        trainer.current_gradient_accumulation_steps = 1 / share if share else math.inf  # the loss's divisor
        accelerator.sync_gradients = last
        # Skipping a reduction would make FSDP keep whole gradients, and a static graph fail.
        reduces = last or trainer.is_fsdp_enabled or self.args.ddp_static_graph
        copies = trainer.passes.is_compiled and not last
        unset = [weight for weight in self.model.parameters() if weight.grad is None] if copies else []
        syncing = nullcontext() if reduces else accelerator.no_sync(self.model)
        with syncing, trainer.passes.running(batch, is_training=True) as inputs:
            loss = trainer.training_step(trainer.model_for(self.model, inputs), inputs, targets or 1)
        for weight in unset:  # a first gradient lies in a CUDA graph's buffer, which the next pass reuses
            if weight.grad is not None:
                weight.grad = weight.grad.clone()
        require_loss_func_was_used(trainer.compute_loss_func)
        if not last:
            trainer.notify("on_substep_end")
        return loss

    # After a step

    def _settle(self) -> None:
        self.run.unlogged_loss += self.tally.settle(loss_scaling=self.trainer.accelerator.scaler is not None)
        if self.scale is not None and not self.args.dry_run:
            self.scale.check(self.state.global_step)

    def _log(self, grad_norm: torch.Tensor, rate: float) -> None:
        loss = self.run.take_loss_to_log(self.state.global_step)
        logs = {"loss": loss, "grad_norm": grad_norm.item(), "learning_rate": rate}
        self.trainer.log(logs, self.run.started_at)

    def _evaluate_and_save(self) -> None:
        trainer = self.trainer
        if trainer.control.should_evaluate:
            is_best = self._follow_metric(self._evaluate())
            if self.args.save_strategy == "best":
                trainer.control.should_save = is_best
            elif is_best and self.args.load_best_model_at_end:
                trainer.control.should_save = True  # even between two --save_steps
        if trainer.control.should_save:
            self._save(resumable=False)
            trainer.notify("on_save")

    def _save(self, resumable: bool) -> None:
        trainer, state, is_last = self.trainer, self.state, self.trainer.control.should_training_stop

        def upload(path: Path, model_files: list[str]) -> None:
            if self.args.push_to_hub and ranks.rank() == 0 and self.args.hub_strategy != "end":
                trainer.notify("on_push_begin")
                trainer.publisher.push_checkpoint(path, model_files, is_last, repo_id=trainer.hub_model_id)

        state.stateful_callbacks = new_state(trainer).stateful_callbacks
        self.run.stopped_early_in = state.max_steps if is_last else None
        trainer.checkpointer.save(trainer.parts, state, self.run, resumable, upload)

    def _evaluate(self) -> dict[str, float]:
        self.run.evaluation_due, self.trainer.stop = True, self.stop
        try:
            metrics = self.trainer.evaluate(ignore_keys=self.ignore_keys)
        except Interrupted as interruption:
            self._save_and_exit(*interruption.args)
        finally:
            self.trainer.stop = None
        self.run.evaluation_due = False
        return metrics

    def _follow_metric(self, metrics: dict[str, float]) -> bool:
        """Tell a plateau scheduler the score, and return whether it is the best so far."""
        args, state = self.args, self.state
        if args.metric_for_best_model is None:
            return False
        score = metrics[best_metric_among(metrics, args)]
        if _follows_metric(self.trainer.lr_scheduler):
            self.trainer.lr_scheduler.step(score)
        if state.best_metric is None:
            state.best_metric = -math.inf if args.greater_is_better else math.inf
        is_best = score > state.best_metric if args.greater_is_better else score < state.best_metric
        if is_best:
            state.best_metric = score
            if args.save_strategy != "no":
                state.best_global_step = state.global_step
        return is_best

    def _save_and_exit(self, number: int) -> NoReturn:
        step = self.state.global_step
        if step not in (0, self.trainer.checkpointer.resumable_step):
            self._settle()
            self._save(resumable=True)
        name = signal.Signals(number).name
        log.warning(f"{name} at step {step}. Run the same command to go on from there.")
        sys.exit(exit_code(number))
