"""How a job, and a training inside it, begin and end: the output folder, the ranks' watch and publishing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..batching.loaders import TrainLoader
from ..distributed import ranks, signals
from ..distributed.signals import StopRequest
from ..errors import UserError
from ..reporting import outputs
from ..storage import identity, run_folder
from . import agreement
from .state import RunState

if TYPE_CHECKING:
    from .trainer import Trainer


@contextmanager
def running(trainer: "Trainer", task: str | None) -> Iterator[None]:
    trainer.is_in_job = True
    try:
        with ranks.watched(), trainer.publisher.uploader.abandoned_on_failure():
            trainer.output.take()
            yield
            _publish(trainer, task)
        if trainer.run_state is not None:
            with ranks.together():
                trainer.checkpointer.mark_finished()
    finally:
        trainer.is_in_job = False
        trainer.output.release()
    trainer.output.log_closing_table(trainer.board)


def _publish(trainer: "Trainer", task: str | None) -> None:
    has_trained = trainer.run_state is not None
    if trainer.args.merge_adapter and not has_trained:
        trainer.checkpointer.save_merged()
    is_due = has_trained and not any(ranks.gather(trainer.publisher.has_published))
    if is_due and (task is not None or trainer.args.push_to_hub):
        trainer.publish(tasks=task)
    with ranks.patiently():
        trainer.publisher.uploader.wait()


@contextmanager
def training(
    trainer: "Trainer", resume: str | bool | None
) -> Iterator[tuple[TrainLoader, RunState, StopRequest]]:
    """All that comes before the first step: whether to start or to resume, and a model that is ready."""
    args = trainer.args
    with ranks.watched(), trainer.publisher.uploader.abandoned_on_failure():
        trainer.publisher.has_published = trainer.checkpointer.has_saved_final = False
        trainer.checkpointer.model_files = None
        if trainer.model_init is not None:
            trainer.preparation.renew_model()
        trainer.output.take()
        this_run = agreement.on_run(trainer)
        start = run_folder.decide(args, this_run, resume)
        run_folder.refuse_to_replace(args, start, trainer.output.model_sources)
        loader = trainer.get_train_dataloader()
        if not isinstance(loader, TrainLoader):
            raise UserError("get_train_dataloader cannot be replaced: change the data set or the collator.")
        with (
            signals.postponed(ranks.rank(), args.sigterm_timeout) as stop,
            trainer.preparation.for_training(loader.run_length().steps),
        ):
            yield loader, _begin(trainer, this_run, start, loader), stop
    if not trainer.is_in_job:
        with ranks.together():
            trainer.checkpointer.mark_finished()


def _begin(
    trainer: "Trainer", this_run: identity.Identity, start: run_folder.Start, loader: TrainLoader
) -> RunState:
    """Restore the run or start it, make the last checks, and only then touch the output folder."""
    args, length = trainer.args, loader.run_length()
    if start.checkpoint is None:
        run = trainer.checkpointer.start_anew(this_run)
    else:
        run = trainer.checkpointer.restore(start.checkpoint, this_run)
    if trainer.state.global_step > length.steps:
        raise UserError(f"{start.checkpoint} is already past the end of this run, at step {length.steps}.")
    trainer.state.train_batch_size = args.train_batch_size
    trainer.state.compute_steps(args, length.steps)  # today's flags, not the checkpoint's
    trainer.state.init_training_references(trainer, length.steps, length.epochs, None)
    trainer.callback_handler.train_dataloader = loader
    trainer.evaluation.check_best_metric()

    run_folder.begin(args, this_run, start, trainer.state.global_step, trainer.output.begin_training())
    trainer.reporter.start_training(trainer.state.global_step, run.saved_at)
    outputs.log_training_plan(args, length.steps, trainer.model, start.checkpoint)
    trainer.run_state = run
    return run
