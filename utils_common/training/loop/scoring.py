"""One evaluation of a Trainer's model: get it ready, run its `prediction_step`, and compute its metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput

from ...batching.loaders import EvalLoader
from ...collate import Inputs
from ...data.rows import Rows
from ...distributed import ranks
from ...reporting.reporter import log_shared
from ...storage import weights
from .. import agreement, evaluation, losses, preparation
from . import setup

if TYPE_CHECKING:
    from ..trainer import Trainer


def evaluate(
    trainer: "Trainer",
    loader: EvalLoader,
    phase: str,
    loss_only: bool,
    ignore_keys: list[str] | None,
    prefix: str,
) -> EvalLoopOutput:
    trainer.callback_handler.eval_dataloader, started = loader, time.monotonic()
    predict = partial(_predict, trainer, loss_only=loss_only, ignore_keys=ignore_keys)
    with ranks.watched():
        with evaluating(trainer, loader.all_columns, "evaluation data"):
            loader.costs = trainer.loaders.costs  # the loss's probe may have run only now
            result = evaluation.run(loader, trainer.passes, predict, trainer.targets_in, phase, trainer.stop)
        log_shared(phase, result.shared, result.tokens)
        predictions, labels, inputs = result.per_row
        metrics = {} if result.loss is None else {"loss": result.loss}
        if predictions is not None:
            predictions, labels = trainer.post_process(loader.all_columns, predictions, labels)
        metrics["samples"] = len(predictions) if isinstance(predictions, list) else result.rows
        if predictions is not None and labels is not None and trainer.compute_metrics is not None:
            metrics |= evaluation.score(trainer.compute_metrics, EvalPrediction(predictions, labels, inputs))
    trainer.reporter.count_evaluated(result.tokens, time.monotonic() - started)
    named = {f"{prefix}_{key.removeprefix(f'{prefix}_')}": value for key, value in metrics.items()}
    return EvalLoopOutput(predictions, labels, named, int(metrics["samples"]))


def _predict(trainer: "Trainer", inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None) -> tuple:
    """One batch's loss, and each row's logits, labels and main input."""
    wanted = "inputs" in trainer.args.include_for_metrics
    main_input = inputs[getattr(trainer.model, "main_input_name", "input_ids")] if wanted else None
    model = trainer.model_for(trainer.model, inputs)
    loss, logits, labels = trainer.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
    if loss is not None:
        losses.require_loss_func_was_used(trainer.compute_loss_func)
    if logits is not None and trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    trainer.notify("on_prediction_step")
    return loss, (logits, labels, main_input)


@contextmanager
def evaluating(trainer: "Trainer", data: Rows, what: str) -> Iterator[None]:
    model, is_sharded = trainer.model, trainer.is_fsdp_enabled
    with ranks.watched():
        if not trainer.is_in_train:  # training has compared the models, and keeps them alike
            setup.agree_on_model(trainer)
        agreement.on_data(data, what, trainer.args)
        if not trainer.is_prepared:
            preparation.prepare_for_evaluation(model, trainer.accelerator, is_sharded)
            trainer.is_prepared = True
        if trainer.output.is_trained:
            weights.share_buffers(model)
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()  # schedule-free optimisers keep two sets of weights
        casting = preparation.full_eval_precision(model.eval(), trainer.args, is_sharded)
        with nullcontext() if trainer.is_in_train else casting:
            yield
            weights.reshard(model)
