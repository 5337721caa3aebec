"""Saving a run and restoring it, and saving the finished model."""

import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, TrainerState

from .. import remembered
from ..arguments import TrainingArguments
from ..distributed import ranks
from ..errors import UserError
from ..storage import (
    checkpoints,
    files,
    lock,
    merging,
    optimizer_state,
    owned,
    run_folder,
    run_record,
    weights,
)
from ..storage.checkpoints import OPTIMIZER, SCALER, SCHEDULER, STATE
from ..storage.identity import Identity
from .state import RunState

Upload = Callable[[Path, list[str]], None]  # given a checkpoint, and its model's files


class Parts(NamedTuple):
    """What is saved and restored."""

    model: torch.nn.Module
    tokenizer: Any
    optimizer: Any
    scheduler: Any
    scaler: torch.amp.GradScaler | None


def best_step(state: TrainerState) -> int | None:
    return int(state.best_model_checkpoint.rpartition("-")[2]) if state.best_model_checkpoint else None


class Checkpointer:
    """Call its methods on every rank: one rank for each disk gathers a model there, and writes it."""

    def __init__(self, args: TrainingArguments, is_sharded: bool) -> None:
        self.args, self.is_sharded = args, is_sharded
        self.resumable_step: int | None = None  # of the last checkpoint that holds the optimiser
        self.model_files: list[str] | None = None  # in the output folder, once the model is saved there
        self.has_saved_final = False  # the trained model, in any folder
        self.companions: dict[str, dict] = {}  # JSON files that stay with the model, and are not uploaded

    @property
    def is_writer(self) -> bool:
        return lock.is_writer(self.args, self.args.output_path)

    def save(self, parts: Parts, state: TrainerState, run: RunState, resumable: bool, upload: Upload) -> None:
        """Write a checkpoint. With `resumable`, the optimiser is saved even under --save_only_model."""
        path, objects = checkpoints.path_of(self.args.output_path, state.global_step), {}
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        resumable |= not self.args.save_only_model or state.global_step == self.resumable_step
        index = ranks.gather(run.to_index())[0]
        with ExitStack() as unfinished:
            with ranks.together():
                staging = checkpoints.new_checkpoint(path, index) if self.is_writer else nullcontext()
                stage = unfinished.enter_context(staging)
            tensors = weights.gather_weights(parts.model, stage)
            if resumable:
                with files.writing(path):
                    objects[OPTIMIZER] = optimizer_state.save(
                        parts.optimizer, self._seen_by_all(stage), stage
                    )
                objects[SCHEDULER] = parts.scheduler.state_dict()
                objects |= {SCALER: parts.scaler.state_dict()} if parts.scaler else {}
            with ranks.together():
                if stage is not None:
                    with unfinished.pop_all():
                        model_files = self._write_model(stage, parts, tensors, is_checkpoint=True)
                        for name, value in objects.items():
                            checkpoints.save_object(value, stage / name)
                        (stage / STATE).write_text(files.to_json(asdict(state)), encoding="utf-8")
                    upload(path, model_files)
                    checkpoints.rotate(path.parent, self.args.save_total_limit, best_step(state))
        self.resumable_step = state.global_step if resumable else None

    def _seen_by_all(self, stage: Path | None) -> Path | None:
        """The writer's folder as this rank sees it, if the model is sharded and all ranks share one disk."""
        if not self.is_sharded:
            return None
        names = [name for name in ranks.gather(stage and stage.name) if name]
        own = self.args.output_path / names[0]
        return own if all(ranks.gather(len(names) == 1 and own.is_dir())) else None

    def restore(self, parts: Parts, checkpoint: Path, identity: Identity) -> tuple[TrainerState, RunState]:
        with checkpoints.on_every_node(checkpoint) as folder, checkpoints.reading(checkpoint):
            index = run_folder.check_resumable(folder, checkpoint, identity)
            weights.load_weights(parts.model, folder)
            if (folder / OPTIMIZER).exists():
                optimizer_state.load(parts.optimizer, folder)
                parts.scheduler.load_state_dict(torch.load(folder / SCHEDULER, weights_only=True))
            if parts.scaler is not None and (folder / SCALER).exists():
                parts.scaler.load_state_dict(torch.load(folder / SCALER, weights_only=True))
            state = TrainerState.load_from_json(str(folder / STATE))
        self.resumable_step = state.global_step
        state.best_model_checkpoint = run_folder.find_best(self.args, state, checkpoint)
        # Another program's checkpoint has no index, and so no sums of the steps before it.
        unknown = dict.fromkeys(("last_logged_step", "uncounted_steps"), state.global_step)
        return state, RunState.from_index((index or unknown) | {"identity": identity})

    def save_model(self, parts: Parts, folder: Path, is_final: bool) -> None:
        is_writer, names = lock.is_writer(self.args, folder), []
        scratch = folder if is_writer else None
        tensors = weights.gather_weights(parts.model, scratch, self.args.type_to_save)
        with_base = (
            weights.gather_weights(parts.model, scratch, with_base=True) if self.args.merge_adapter else {}
        )
        if is_writer:
            saving = owned.new_files(folder, "model.safetensors", in_the_way=owned.model_files(folder))
            with lock.one_node_at_a_time(self.args, folder), saving as stage:
                names = self._write_model(stage, parts, tensors, is_checkpoint=False)
                if self.args.merge_adapter:
                    self._write_merged(stage / owned.MERGED, parts, with_base)
        if folder.resolve() == self.args.output_path.resolve():
            self.model_files = names
        self.has_saved_final |= is_final

    def rehearse(self, parts: Parts) -> None:
        """Try all of the last save that takes no weights, so that it cannot fail on that."""
        inner = weights.core(parts.model)
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(inner, PreTrainedModel):
                weights.save_configs(inner, Path(scratch))
            self._write_beside(Path(scratch), parts.tokenizer)
            checkpoints.save_object(self.args, Path(scratch, "training_args.bin"))

    def require_model(self) -> None:
        for path in (self.args.output_path / name for name in self.model_files or ()):
            if not path.is_file():
                raise UserError(f"{path} has gone since its save, so the run is not finished. Run it again.")

    def mark_finished(self, state: TrainerState) -> None:
        """Mark the run as finished, if its model is saved or in a checkpoint. No rank waits here."""
        folder = self.args.output_path
        last = checkpoints.path_of(folder, state.global_step)
        if self.is_writer and (self.has_saved_final or checkpoints.read_index(last)):
            run_record.update(folder, "run", finished=True)
            checkpoints.rotate(folder, self.args.save_total_limit, best_step(state), finished=True)

    def save_merged(self, parts: Parts) -> None:
        """Save the merged model of an adapter that is only evaluated."""
        tensors = weights.gather_weights(
            parts.model, self.args.output_path if self.is_writer else None, with_base=True
        )
        with ranks.patiently():
            if self.is_writer:
                with owned.new_files(self.args.output_path, owned.MERGED) as stage:
                    self._write_merged(stage / owned.MERGED, parts, tensors)

    def _write_merged(self, folder: Path, parts: Parts, tensors: weights.Tensors) -> None:
        merging.save_merged(parts.model, tensors, folder, self.args.type_to_save or torch.float32)
        self._write_beside(folder, parts.tokenizer, but={"load_in_4bit", "dtype"})  # those were the base's

    def _write_model(self, folder: Path, parts: Parts, tensors: dict, is_checkpoint: bool) -> list[str]:
        """Write the model and all that goes with it. Returns the names of the files that may be uploaded."""
        dtype = None if is_checkpoint else self.args.type_to_save
        weights.save_weights(parts.model, tensors, folder, not is_checkpoint, dtype)
        names = self._write_beside(folder, parts.tokenizer)
        checkpoints.save_object(self.args, folder / "training_args.bin")
        return names

    def _write_beside(self, folder: Path, tokenizer: Any, but: Collection[str] = ()) -> list[str]:
        if tokenizer is not None:
            flags = {name: value for name, value in self.args.provenance.saved.items() if name not in but}
            remembered.save_tokenizer(tokenizer, folder, flags)
        names = [str(path.relative_to(folder)) for path in files.files_in(folder)]
        names = [name for name in names if Path(name).parts[0] != optimizer_state.SHARDS]
        for name, value in self.companions.items():
            (folder / name).write_text(files.to_json(value), encoding="utf-8")
        return names
