"""The results files, the model card, and the tables that open and close a run."""

import atexit
import inspect
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.modelcard import TrainingSummary

from ..arguments import TrainingArguments
from ..console import log_table
from ..distributed import ranks
from ..errors import UserError
from ..storage import files, run_folder
from .board import Board

NOT_SCORES = ("runtime", "per_second", "total_flos", "epoch")


def redirect_to_scratch(args: TrainingArguments) -> None:
    """Make a dry run one step long, and keep it away from the output folder and the network."""
    args.output_dir = tempfile.mkdtemp(prefix="everyrank-dry-run-")
    atexit.register(shutil.rmtree, args.output_dir, ignore_errors=True)
    args.max_steps, args.resume_from_checkpoint = 1, None
    args.report_to, args.push_to_hub, args.eval_on_start = [], False, False
    args.eval_strategy = transformers.IntervalStrategy.NO
    args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
    args.early_stopping_patience = None


def log_training_plan(
    args: TrainingArguments, steps: int, model: torch.nn.Module, checkpoint: Path | None
) -> None:
    split = (ranks.world_size(), args.per_device_train_batch_size, args.gradient_accumulation_steps)
    plan: dict[str, object] = {
        "global batch": "{} = {} ranks x {} rows x {} accumulated".format(args.global_batch_size, *split),
        "steps": steps,
        "trained weights": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "mixed precision": args.mixed_precision,
    }
    if args.torch_compile:
        plan["compiled"] = args.torch_compile_mode or "default"
    if checkpoint is not None:
        plan["resuming from"] = checkpoint
    log_table("Training", plan)


class OutputFolder:
    """Call these on every rank. Rank 0 writes, and each file appears whole or not at all."""

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args
        self.path = args.output_path
        self.results: dict[str, object] = {}
        self.written: list[str] = []
        self.has_model = False

    def write_text(self, name: str, text: str) -> None:
        if ranks.rank() == 0:
            files.write_text(self.path, name, text)
            self.written.append(name)

    def write_json(self, name: str, value: object) -> None:
        if ranks.rank() == 0:
            self.write_text(name, files.to_json(value))

    def write_results(self, split: str, metrics: dict[str, object], combined: bool) -> None:
        self.results |= metrics
        if ranks.rank() != 0:
            return
        own, shared = self.path / f"{split}_results.json", self.path / "all_results.json"
        outdated = files.read_json(own) if own.exists() else {}
        self.write_json(own.name, dict(sorted(metrics.items())))
        if combined:
            others = files.read_json(shared) if shared.exists() else {}
            kept = {key: value for key, value in others.items() if key not in outdated}
            files.write_text(self.path, shared.name, files.to_json(dict(sorted((kept | metrics).items()))))

    def write_evaluation_record(self) -> None:
        if ranks.rank() == 0:
            run_folder.write_record(self.args, "eval")

    def write_model_card(self, trainer: transformers.Trainer, *details: object, **keywords: object) -> None:
        card = self.path / "README.md"
        if ranks.rank() != 0:
            return
        if card.exists() and card not in files.claimed(self.path):
            card = card.with_name("MODEL_CARD.md")  # that README is someone else's
        given = inspect.signature(transformers.Trainer.create_model_card).bind(trainer, *details, **keywords)
        summary = TrainingSummary.from_trainer(given.arguments.pop("self"), **given.arguments)
        files.write_text(self.path, card.name, summary.to_model_card())

    def refuse_to_clear(self, model_path: str) -> None:
        inside = Path(model_path).is_dir() and Path(model_path).resolve().is_relative_to(self.path.resolve())
        if any(ranks.gather(bool(model_path) and inside)):
            raise UserError(
                f"--overwrite_output_dir would delete {model_path}, which this run starts from. "
                "Choose another --output_dir."
            )

    def log_closing_table(self, board: Board) -> None:
        scores = {
            key: value for key, value in self.results.items() if not any(word in key for word in NOT_SCORES)
        }
        log_table("Results", scores)
        paths: dict[str, object] = {"model": self.path} if self.has_model else {}
        paths["all results"] = self.path / "all_results.json"
        for name in self.written:
            if not name.endswith("_results.json"):
                paths[Path(name).stem.replace("_", " ")] = self.path / name
        if board.path is not None:
            paths["TensorBoard"] = board.root
        log_table("Outputs", paths)
