"""How a job, and a training inside it, begin and end: the output folder, the ranks' watch and publishing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import datasets
import transformers

from ... import private
from ...anatomy import replaced
from ...batching.loaders import TrainLoader
from ...batching.streams import reseed
from ...console import log
from ...data import rows
from ...distributed import ranks, signals
from ...errors import UserError
from ...reporting import outputs
from ...storage import identity, run_folder
from ...user_code import OUR_PACKAGES
from .. import agreement
from ..state import RunState
from . import saved, setup
from .steps import Loop, best_metric_among, new_state

if TYPE_CHECKING:
    from ..trainer import Trainer

METRIC_SAMPLE_ROWS = 32


@contextmanager
def running(trainer: "Trainer", task: str | None) -> Iterator[None]:
    trainer.is_in_job = True
    try:
        with ranks.watched(), trainer.publisher.uploader.abandoned_on_failure():
            trainer.output.take()
            yield
            if trainer.args.merge_adapter and not trainer.is_trained:
                trainer.checkpointer.save_merged(trainer.parts)
                saved.check(trainer)
            is_due = trainer.is_trained and not any(ranks.gather(trainer.publisher.has_published))
            if is_due and (task is not None or trainer.args.push_to_hub):
                trainer.publish(tasks=task)
            with ranks.patiently():
                trainer.publisher.uploader.wait()
        if trainer.is_trained:
            _finish(trainer)
    finally:
        trainer.is_in_job = False
        trainer.output.release()
    trainer.output.log_closing_table(trainer.board)


def _finish(trainer: "Trainer") -> None:
    with ranks.together():  # on every disk, before any of them is marked
        trainer.checkpointer.require_model()
    with ranks.together():
        trainer.checkpointer.mark_finished(trainer.state)


@contextmanager
def training(trainer: "Trainer", resume: str | bool | None, ignore_keys: list[str] | None) -> Iterator[Loop]:
    """Decide whether to start or to resume, get the model ready, and yield the loop."""
    args = trainer.args
    with ranks.watched(), trainer.publisher.uploader.abandoned_on_failure():
        trainer.is_trained = trainer.publisher.has_published = trainer.checkpointer.has_saved_final = False
        trainer.checkpointer.model_files = trainer.output.model_digest = None  # the weights may have changed
        if trainer.model_init is not None:  # then each training starts from a new model
            transformers.set_seed(args.seed)
            trainer.model = trainer.model_wrapped = trainer.call_model_init()
            trainer.optimizer = trainer.lr_scheduler = None
            trainer.is_prepared = False
            if trainer.place_model_on_device:
                trainer.model.to(args.device)
            setup.adopt_model(trainer)
        trainer.output.take()
        digest = setup.agree_on_model(trainer)
        data = {"train": trainer.train_dataset, "validation": trainer.eval_dataset}
        agreement.on_sources(data, args)
        reseed(args.seed)
        code = [type(trainer), type(trainer.model), trainer.compute_loss_func, trainer.data_collator]
        this_run = identity.describe_run(args, trainer.model, digest, data, code)
        start = run_folder.decide(args, this_run, resume)
        run_folder.refuse_to_replace(args, start, trainer.output.model_sources)
        if not isinstance(loader := trainer.get_train_dataloader(), TrainLoader):
            raise UserError("get_train_dataloader cannot be replaced: change the data set or the collator.")
        steps = loader.run_length().steps
        with signals.postponed(ranks.rank(), args.sigterm_timeout) as stop, setup.wrapped(trainer, steps):
            yield Loop(trainer, loader, _begin(trainer, this_run, start, loader), stop, ignore_keys)
            trainer.is_trained = True
    if not trainer.is_in_job:
        _finish(trainer)


def _begin(
    trainer: "Trainer", this_run: identity.Identity, start: run_folder.Start, loader: TrainLoader
) -> RunState:
    """Restore the run or start it, make the last checks, and only then touch the output folder."""
    args, length = trainer.args, loader.run_length()
    if start.checkpoint is None:
        trainer.state, run, trainer.checkpointer.resumable_step = new_state(trainer), RunState(this_run), None
    else:
        trainer.state, run = trainer.checkpointer.restore(trainer.parts, start.checkpoint, this_run)
        private.restore_callbacks(trainer)
    if trainer.state.global_step > length.steps:
        raise UserError(f"{start.checkpoint} is already past the end of this run, at step {length.steps}.")
    trainer.state.train_batch_size = args.train_batch_size
    trainer.state.compute_steps(args, length.steps)  # today's flags, not the checkpoint's
    trainer.state.init_training_references(trainer, length.steps, length.epochs, None)
    trainer.callback_handler.train_dataloader = loader
    if args.metric_for_best_model and args.eval_strategy != "no":
        try:  # find a misspelt metric before the first step, on a few rows where that is enough
            best_metric_among(_metric_names(trainer, is_sample=True), args)
        except UserError:
            log.info(f"A sample of the rows gave no {args.metric_for_best_model}. Trying all of them.")
            best_metric_among(_metric_names(trainer, is_sample=False), args)

    run_folder.begin(args, this_run, start, trainer.state.global_step, trainer.output.begin_training())
    trainer.reporter.start_training(trainer.state.global_step, run.saved_at)
    outputs.log_training_plan(args, length.steps, trainer.model, start.checkpoint)
    return run


def _metric_names(trainer: "Trainer", is_sample: bool) -> list[str]:
    compute_metrics, names = trainer.compute_metrics, list[str]()
    loss_only = compute_metrics is None or trainer.args.prediction_loss_only

    def lenient(result: transformers.EvalPrediction) -> dict:
        with suppress(Exception):  # some metrics need more rows; a real fault comes back with the whole set
            return compute_metrics(result)
        return {}

    # A user's own kind of data set cannot be cut short, and their `post_process` may need that kind.
    has_own_step = trainer.post_process.__module__.partition(".")[0] not in OUR_PACKAGES
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
    with replaced(trainer, lenient if is_sample and compute_metrics else compute_metrics, "compute_metrics"):
        for name, dataset in sets.items():
            if is_sample and not (has_own_step and type(dataset) not in (datasets.Dataset, list)):
                dataset = rows.head(dataset, METRIC_SAMPLE_ROWS)
            loader, prefix = trainer.get_eval_dataloader(dataset), f"eval_{name}".rstrip("_")
            names += trainer.evaluation_loop(loader, "Checking the metric", loss_only, None, prefix).metrics
    return names
