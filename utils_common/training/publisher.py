"""What is published of a run: the model, its tokenizer, the card, the scores and the curves."""

import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..distributed import ranks
from ..reporting import card, hub
from ..reporting.outputs import only_scores
from ..storage import files, owned

if TYPE_CHECKING:
    from .trainer import Trainer


class Publisher:
    """Only rank 0 does anything, and no method waits for another rank."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.args = trainer, trainer.args
        self.uploader = hub.Uploader()
        self.has_published = False  # since the last training began

    def card(self, **given: Any) -> str:
        trainer = self.trainer
        logged = next((entry for entry in reversed(trainer.state.log_history) if "eval_samples" in entry), {})
        scores = only_scores(
            {key: value for key, value in logged.items() if key != "step"} | trainer.output.results
        )
        return card.write(
            self.args,
            trainer.model,
            trainer.processing_class,
            scores,
            trainer.output.with_intervals(scores),
            trainer.hub_model_id,
            given,
        )

    def push(
        self, message: str | None, token: str | None = None, revision: str | None = None, **given: Any
    ) -> Future | None:
        """Start to upload the model that was saved last."""
        trainer, folder = self.trainer, self.args.output_path
        if ranks.rank() != 0:
            return None
        trainer.notify("on_push_begin")
        trainer.output.write_model_card(text := self.card(**given))
        # The other results hold rows, their ids or local paths.
        scores = [
            path.name
            for path in owned.claimed(folder)
            if path.name.endswith(("_results.json", "_intervals.json"))
        ]
        parcel = self._parcel(folder, [*(trainer.checkpointer.model_files or ()), *scores])
        (parcel / "README.md").write_text(text, encoding="utf-8")
        return self._send(parcel, message, token, revision)

    def push_checkpoint(self, path: Path, model_files: list[str]) -> None:
        args = self.args
        if ranks.rank() != 0 or args.hub_strategy == "end":
            return
        self.trainer.notify("on_push_begin")
        parcel = self._parcel(path, model_files)
        if args.hub_strategy != "every_save":  # the user asks for the whole checkpoint, paths and all
            name = "last-checkpoint" if args.hub_strategy == "checkpoint" else path.name
            for file in files.files_in(path):
                owned.link(file, parcel / name / file.relative_to(path))
        is_last = self.trainer.control.should_training_stop
        is_replaceable = not (is_last or args.hub_always_push or args.hub_strategy == "all_checkpoints")
        self._send(
            parcel,
            f"Training in progress, step {self.trainer.state.global_step}",
            is_replaceable=is_replaceable,
        )

    def _parcel(self, folder: Path, names: list[str]) -> Path:
        with files.writing(self.args.output_path):
            parcel = Path(tempfile.mkdtemp(prefix=files.PARTIAL, dir=self.args.output_path))
            hub.pack(parcel, folder, names)
            self.trainer.board.copy_scalars(parcel / "runs/train")
        return parcel

    def _send(
        self,
        parcel: Path,
        message: str | None,
        token: str | None = None,
        revision: str | None = None,
        is_replaceable: bool = False,
    ) -> Future:
        return self.uploader.send(
            parcel,
            is_replaceable,
            repo_id=self.trainer.hub_model_id,
            commit_message=message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
        )
