"""Saving a run and restoring it, and saving the finished model."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from .. import lengths, private
from ..console import log
from ..distributed import ranks
from ..errors import UserError
from ..storage import checkpoints, files, lock, owned, run_folder, run_record, weights
from ..storage.checkpoints import OPTIMIZER, SCALER, SCHEDULER, STATE
from ..storage.identity import Identity
from .state import RunState

if TYPE_CHECKING:
    from .trainer import Trainer


class Checkpointer:
    """Call its methods on every rank: a sharded model is gathered, and one rank for each disk writes."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.args = trainer, trainer.args
        self.resumable_step: int | None = None  # of the last checkpoint that holds the optimiser
        self.model_files: list[str] | None = None  # in the output folder, once the model is saved there
        self.has_saved_final = False  # the trained model, in any folder
        self.companions: dict[str, dict] = {}  # JSON files that stay with the model, and are not uploaded

    @property
    def best_step(self) -> int | None:
        best = self.trainer.state.best_model_checkpoint
        return int(best.rpartition("-")[2]) if best else None

    @property
    def is_writer(self) -> bool:
        return lock.is_writer(self.args, self.args.output_path)

    def start_anew(self, identity: Identity) -> RunState:
        self.trainer.state = TrainerState(stateful_callbacks=self._stateful_callbacks())
        self.resumable_step = None
        return RunState(identity)

    def save(self, run: RunState, resumable: bool = False) -> None:
        """With `resumable`, the optimiser is saved even under --save_only_model."""
        trainer, args, state = self.trainer, self.args, self.trainer.state
        path = checkpoints.path_of(args.output_path, state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        exported = TrainerState(stateful_callbacks=self._stateful_callbacks())
        state.stateful_callbacks = exported.stateful_callbacks
        run.stopped_early_in = state.max_steps if trainer.control.should_training_stop else None
        tensors = weights.gather_weights(trainer.model)
        resumable = resumable or not args.save_only_model or state.global_step == self.resumable_step
        objects = self._optimizer_files() if resumable else {}
        index = ranks.gather(run.to_index())[0]
        with ranks.together():
            if self.is_writer:
                with checkpoints.new_checkpoint(path, index) as stage:
                    model_files = self._write_model(stage, tensors, original_names=False)
                    for name, value in objects.items():
                        checkpoints.save_object(value, stage / name)
                    state.save_to_json(str(stage / STATE))
                if args.push_to_hub:
                    trainer.publisher.push_checkpoint(path, model_files)
                checkpoints.rotate(path.parent, args.save_total_limit, self.best_step)
        self.resumable_step = state.global_step if resumable else None

    def restore(self, checkpoint: Path, identity: Identity) -> RunState:
        trainer, scaler = self.trainer, self.trainer.accelerator.scaler
        with checkpoints.on_every_node(checkpoint) as folder, checkpoints.reading(checkpoint):
            index = run_folder.check_resumable(folder, checkpoint, identity)
            weights.load_weights(trainer.model, folder)
            if (folder / OPTIMIZER).exists():
                weights.load_optimizer(trainer.optimizer, folder / OPTIMIZER)
                trainer.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER, weights_only=True))
            if scaler is not None and (folder / SCALER).exists():
                scaler.load_state_dict(torch.load(folder / SCALER, weights_only=True))
            trainer.state = TrainerState.load_from_json(str(folder / STATE))
        private.restore_callbacks(trainer)
        self.resumable_step = trainer.state.global_step
        trainer.state.best_model_checkpoint = run_folder.find_best(self.args, trainer.state, checkpoint)
        # Another program's checkpoint has no index, and so no sums of the steps before it.
        unknown = dict.fromkeys(("last_logged_step", "uncounted_steps"), trainer.state.global_step)
        return RunState.from_index((index or unknown) | {"identity": identity})

    def load_best(self) -> None:
        if best := self.trainer.state.best_model_checkpoint:
            with checkpoints.on_every_node(Path(best)) as folder:
                weights.load_weights(self.trainer.model, folder)
            log.info(f"Loaded the best model, from step {self.best_step}.")

    def save_model(self, folder: Path, is_final: bool) -> None:
        is_writer = lock.is_writer(self.args, folder)
        tensors = (
            weights.gather_weights(self.trainer.model) if self.trainer.is_fsdp_enabled or is_writer else {}
        )
        names = []
        if is_writer:
            with owned.new_files(folder, "model.safetensors", in_the_way=owned.model_files(folder)) as stage:
                names = self._write_model(stage, tensors, original_names=True)
                if self.args.merge_adapter:
                    self._write_merged(stage, tensors)
        if folder.resolve() == self.args.output_path.resolve():
            self.model_files = names
        self.has_saved_final |= is_final

    def mark_finished(self) -> None:
        """Mark the run as finished, if its model is saved or in a checkpoint. No rank waits here."""
        folder = self.args.output_path
        if not self.is_writer:
            return
        if missing := [name for name in self.model_files or () if not (folder / name).is_file()]:
            raise UserError(
                f"{folder / missing[0]} has gone since it was saved, so the run is not finished. "
                "Run the same command again."
            )
        last = checkpoints.path_of(folder, self.trainer.state.global_step)
        if self.has_saved_final or checkpoints.read_index(last):
            run_record.update(folder, "run", finished=True)
            checkpoints.rotate(folder, self.args.save_total_limit, self.best_step, finished=True)

    def save_merged(self) -> None:
        """For an adapter that is only evaluated."""
        tensors, folder = weights.gather_weights(self.trainer.model), self.args.output_path
        with ranks.patiently():
            if self.is_writer:
                with owned.new_files(folder, owned.MERGED) as stage:
                    self._write_merged(stage, tensors)

    def _write_merged(self, folder: Path, tensors: weights.Tensors) -> None:
        weights.save_merged(self.trainer.model, tensors, folder / owned.MERGED)
        self._write_tokenizer(folder / owned.MERGED)
        self._write_companions(folder / owned.MERGED)

    def _write_companions(self, folder: Path) -> None:
        for name, value in self.companions.items():
            (folder / name).write_text(files.to_json(value), encoding="utf-8")

    def _write_tokenizer(self, folder: Path) -> None:
        processor = self.trainer.processing_class or getattr(self.trainer.data_collator, "tokenizer", None)
        if processor is not None:
            with lengths.as_served(processor):
                processor.save_pretrained(folder)

    def _write_model(self, folder: Path, tensors: weights.Tensors, original_names: bool) -> list[str]:
        """Returns the names of the files that make up the model and its tokenizer."""
        trainer = self.trainer
        weights.save_weights(trainer.model, tensors, folder, original_names)
        self._write_tokenizer(folder)
        names = [str(path.relative_to(folder)) for path in files.files_in(folder)]
        checkpoints.save_object(self.args, folder / "training_args.bin")
        self._write_companions(folder)
        return names

    def _optimizer_files(self) -> dict[str, object]:
        trainer = self.trainer
        objects: dict[str, object] = {
            OPTIMIZER: weights.gather_optimizer(trainer.optimizer),
            SCHEDULER: trainer.lr_scheduler.state_dict(),
        }
        if trainer.accelerator.scaler is not None:
            objects[SCALER] = trainer.accelerator.scaler.state_dict()
        return objects

    def _stateful_callbacks(self) -> list:
        listeners = [*self.trainer.callback_handler.callbacks, self.trainer.control]
        return [listener for listener in listeners if isinstance(listener, ExportableState)]
