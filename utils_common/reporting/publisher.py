"""What goes to the Hub: the model, its tokenizer, the card, the scores and the curves."""

import tempfile
from concurrent.futures import Future
from pathlib import Path

from ..arguments import TrainingArguments
from ..storage import files, owned
from . import hub
from .board import Board


class Publisher:
    """Call it on rank 0 alone. `where` holds `repo_id`, and may hold another `token` or `revision`."""

    def __init__(self, args: TrainingArguments, board: Board) -> None:
        self.args, self.board, self.uploader = args, board, hub.Uploader()
        self.has_published = False  # since the last training began

    def push(self, model_files: list[str], card: str, message: str | None, **where: str | None) -> Future:
        """Start to upload the model that was saved last."""
        folder, public = self.args.output_path, ("_results.json", "_intervals.json")  # no rows, no paths
        scores = [path.name for path in owned.claimed(folder) if path.name.endswith(public)]
        parcel = self._parcel(folder, [*model_files, *scores])
        (parcel / "README.md").write_text(card, encoding="utf-8")
        return self._send(parcel, message, False, where)

    def push_checkpoint(self, path: Path, model_files: list[str], is_last: bool, **where: str | None) -> None:
        args, parcel = self.args, self._parcel(path, model_files)
        if args.hub_strategy != "every_save":  # the user asks for the whole checkpoint, paths and all
            name = "last-checkpoint" if args.hub_strategy == "checkpoint" else path.name
            for file in files.files_in(path):
                owned.link(file, parcel / name / file.relative_to(path))
        is_replaceable = not (is_last or args.hub_always_push or args.hub_strategy == "all_checkpoints")
        step = path.name.rpartition("-")[2]
        self._send(parcel, f"Training in progress, step {step}", is_replaceable, where)

    def _parcel(self, folder: Path, names: list[str]) -> Path:
        with files.writing(self.args.output_path):
            parcel = Path(tempfile.mkdtemp(prefix=files.PARTIAL, dir=self.args.output_path))
            hub.pack(parcel, folder, names)
            self.board.copy_scalars(parcel / "runs/train")
        return parcel

    def _send(self, parcel: Path, message: str | None, is_replaceable: bool, where: dict) -> Future:
        usual: dict = {
            "token": self.args.hub_token,
            "revision": self.args.hub_revision,
            "commit_message": message,
        }
        usual["delete_patterns"] = list(owned.MODEL_FILES)  # an earlier model's would be loaded with ours
        given = {key: value for key, value in where.items() if value}
        return self.uploader.send(parcel, is_replaceable, **usual | given)
