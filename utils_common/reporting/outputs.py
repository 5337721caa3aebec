"""The results files, the model card, and the tables that open and close a run."""

import atexit
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import transformers
from torch.nn import Module

from ..arguments import TrainingArguments
from ..console import caveats, log, log_table
from ..data import splits
from ..display import printable, show
from ..distributed import ranks
from ..storage import files, lock, owned, results, run_record
from . import evidence
from .board import Board
from .evidence import Evidence
from .intervals import Interval

NOT_SCORES = ("runtime", "per_second", "total_flos", "epoch")


def only_scores(metrics: dict) -> dict:
    return {key: value for key, value in metrics.items() if not any(word in key for word in NOT_SCORES)}


def redirect_to_scratch(args: TrainingArguments) -> None:
    """Make a dry run one step long, and keep it away from the output folder and the network."""
    args.output_dir = tempfile.mkdtemp(prefix="everyrank-dry-run-")
    atexit.register(shutil.rmtree, args.output_dir, ignore_errors=True)
    args.max_steps, args.resume_from_checkpoint = 1, None
    args.report_to, args.push_to_hub, args.eval_on_start = [], False, False
    args.eval_strategy = transformers.IntervalStrategy.NO
    args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
    args.early_stopping_patience = None


def log_training_plan(args: TrainingArguments, steps: int, model: Module, checkpoint: Path | None) -> None:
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

    def __init__(self, args: TrainingArguments, model_path: str) -> None:
        self.args, self.path = args, args.output_path
        # An adapter's model gives the path of its base, and only the flag gives its own.
        named = args.provenance.settings.get("model_name_or_path")
        self.model_sources = [str(path) for path in (model_path, named) if path]
        self.model_digest: str | None = None
        self.results: dict[str, object] = {}
        self.evidence: dict[str, Evidence] = {}
        self.intervals: dict[str, Interval] = {}
        self.remarks: dict[str, object] = {}  # for the closing table
        self.written: list[str] = []
        self.phases: set[str] = set()  # those whose results at the top of the folder are this job's
        self.is_trained = self.has_model = False

    @property
    def _holds_the_source(self) -> bool:
        return any(Path(source).resolve() == self.path.resolve() for source in self.model_sources)

    def take(self) -> None:
        with ranks.disk_by_disk():
            if self.args.should_save or (ranks.local_rank() == 0 and self.path.exists()):
                lock.hold(self.path)
        lock.choose_writer(self.args)

    def release(self) -> None:
        lock.release(self.path)

    def begin_training(self) -> set[str]:
        """Returns the results that may stay: those that the user has saved under a name of their own."""
        self.is_trained = True
        return self.phases - set(results.PHASES)

    @contextmanager
    def saving_model(self, folder: Path, is_final: bool) -> Iterator[None]:
        is_here = lock.is_writer(self.args, folder) and folder.resolve() == self.path.resolve()
        if is_here:
            lock.hold(self.path)
            if not (self.is_trained or self.has_model or self._holds_the_source):
                owned.set_aside(self.path, owned.model_files(self.path), "another model is saved here")
        yield
        self.has_model |= is_here
        if is_here and is_final:
            owned.drop_replaced(self.path)

    def _make_room(self, phase: str) -> None:
        """Before a job's first result of each phase, move away what it replaces or does not go with."""
        lock.hold(self.path)
        if self.is_trained or phase in self.phases:
            return
        asked = {"eval": self.args.do_eval, "predict": self.args.do_predict}
        phases = ({phase} | {name for name, wanted in asked.items() if wanted}) - self.phases
        model = results.OWN_MODEL if self._holds_the_source else self.model_digest or f"job {ranks.job_id()}"
        kept = results.make_room(self.path, model, phases)
        run_record.write(self.args, "eval", model=model, phases=sorted(phases), kept=kept)
        self.phases |= phases

    def write_text(self, name: str, text: str) -> None:
        if ranks.rank() == 0:
            self._make_room(results.phase_of(name))
            owned.write_text(self.path, name, text)
            self.written.append(name)

    def write_json(self, name: str, value: object) -> None:
        self.write_text(name, files.to_json(value))

    def write_intervals(self, rows: Evidence, reported: Mapping[str, float]) -> None:
        """Write the evidence and its intervals, but none for a metric that the script has changed."""
        units = rows.units()
        for name, measure in list(rows.measures.items()):
            key = splits.named(rows.split, name)
            if math.isclose(measure.value, reported.get(key, math.nan), rel_tol=1e-5, abs_tol=1e-9):
                self.intervals[key] = measure.interval(units)
            else:
                del rows.measures[name]
        self.evidence[rows.split], phase = rows, splits.phase_of(rows.split)
        sets = [self.evidence[split] for split in splits.in_phase(self.evidence, phase)]
        self.write_text(f"{phase}_evidence.json", evidence.to_json(sets))
        ours = {key: found.as_json() for key, found in self.intervals.items() if key.startswith(phase)}
        self.write_json(f"{phase}_intervals.json", ours)

    def with_intervals(self, scores: Mapping[str, object]) -> dict[str, object]:
        shown = dict(scores)
        for key in scores.keys() & self.intervals.keys():
            low, high, _, _, reason = self.intervals[key]
            margin = f"no interval: {reason}" if reason else f"95%: {low:.4g} to {high:.4g}"
            shown[key] = f"{show(scores[key])} ({margin})"
        return shown

    def write_state(self, state: transformers.TrainerState) -> None:
        if ranks.rank() == 0:
            lock.hold(self.path)
            owned.write_text(self.path, "trainer_state.json", files.to_json(asdict(state)))

    def write_results(self, split: str, metrics: dict[str, object], combined: bool) -> None:
        self.results |= metrics
        if ranks.rank() != 0:
            return
        own, shared = self.path / f"{split}_results.json", self.path / results.COMBINED
        self._make_room(results.phase_of(own.name))
        outdated = files.read_json(own) if own.exists() else {}
        self.write_json(own.name, dict(sorted(metrics.items())))
        if combined:
            others = files.read_json(shared) if shared in owned.claimed(self.path) else {}
            kept = {key: value for key, value in others.items() if key not in outdated}
            owned.write_text(self.path, shared.name, files.to_json(dict(sorted((kept | metrics).items()))))

    def scores_for_card(self, log_history: list[dict]) -> tuple[dict, dict]:
        """The last scores that were logged or saved, bare and with their intervals."""
        logged: dict = next((entry for entry in reversed(log_history) if "eval_samples" in entry), {})
        scores = only_scores({key: logged[key] for key in logged if key != "step"} | self.results)
        return scores, self.with_intervals(scores)

    def write_model_card(self, text: str) -> None:
        card = self.path / "README.md"
        if ranks.rank() != 0:
            return
        lock.hold(self.path)
        if card.exists() and card not in owned.claimed(self.path):
            card = card.with_name("MODEL_CARD.md")  # that README is someone else's
        owned.write_text(self.path, card.name, text)

    def log_closing_table(self, board: Board) -> None:
        log_table("Results", self.with_intervals(only_scores(self.results)) | self.remarks)
        weakening = list(caveats)
        picks = self.args.load_best_model_at_end or self.args.early_stopping_patience is not None
        if self.is_trained and picks and any(key.startswith("eval_") for key in self.results):
            weakening.append("The checkpoint is chosen on the validation rows, which flatters their scores.")
        if weakening:
            log.info("\n".join(["What weakens these results", *(f"  {printable(one)}" for one in weakening)]))
        paths: dict[str, object] = {"model": self.path} if self.has_model else {}
        if self.args.merge_adapter:
            paths["merged model"] = self.path / owned.MERGED
        paths["all results"] = self.path / "all_results.json"
        for name in self.written:
            if not name.endswith(("_results.json", "_evidence.json")):
                paths[Path(name).stem.replace("_", " ")] = self.path / name
        if board.path is not None:
            paths["TensorBoard"] = board.root
        log_table("Outputs", paths)
