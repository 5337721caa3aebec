"""A threshold for each tag. No score is ever reported with thresholds that were tuned on its own rows."""

from pathlib import Path

import numpy as np
from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common import Trainer, TrainingArguments, UserError
from utils_common.console import log, tell
from utils_common.display import CAVEAT, first_few
from utils_common.storage import files, owned, weights

from .examples import KEY
from .flags import GlueTrainingArguments
from .labels import THRESHOLDS, Labels
from .scores import probabilities_of
from .tags import USUAL_THRESHOLD

# Nearest to the usual one first, which wins a tie.
CHOICES = sorted((step / 20 for step in range(1, 20)), key=lambda value: abs(value - USUAL_THRESHOLD))
TUNED_ON = "threshold_rows.json"  # beside the model: the keys of the rows
CHANCE_OVERLAP = 0.05  # of a test set's rows; short texts, such as "Thanks!", recur in any two samples


def best_thresholds(probabilities: np.ndarray, true: np.ndarray) -> list[float]:
    """For each label, the threshold with its highest F1."""
    said = (probabilities >= threshold for threshold in CHOICES)
    f1 = [2 * (tags & true).sum(0) / np.maximum(tags.sum(0) + true.sum(0), 1) for tags in said]
    return [CHOICES[number] for number in np.argmax(f1, axis=0)]


def check_tuning(flags: GlueTrainingArguments, labels: Labels, args: TrainingArguments) -> None:
    """Refuse --tune_thresholds now if it could not be done after the training."""
    if flags.tune_thresholds and not (labels.are_tags and args.do_eval):
        raise UserError("--tune_thresholds needs several labels a row, and --do_eval.")
    if flags.tune_thresholds and not args.do_train and owned.model_files(args.output_path):
        raise UserError(
            f"--tune_thresholds saves the model with its thresholds, and {args.output_path} holds one "
            "already. Choose another --output_dir."
        )


def tune(trainer: Trainer, outputs: dict[str, PredictionOutput], keys: list[str], labels: Labels) -> None:
    """Pick the thresholds on all validation rows, and save the model with them."""
    logits = np.concatenate([output.predictions for output in outputs.values()])
    true = np.concatenate([output.label_ids for output in outputs.values()])
    best = best_thresholds(probabilities_of(logits, labels), true > 0)
    chosen = dict(zip(labels.names or (), best, strict=True))
    setattr(weights.core(trainer.model).config, THRESHOLDS, chosen)
    trainer.checkpointer.companions[TUNED_ON] = {"rows": sorted(set(keys))}
    trainer.save_and_check()
    shown = [f"{name} {value:g}" for name, value in chosen.items()]
    log.info(f"Thresholds, for predictions: {first_few(shown)}")
    tell(
        f"{CAVEAT}The thresholds are chosen on the validation rows, so those are scored at {USUAL_THRESHOLD}."
    )


def for_test_rows(trainer: Trainer, labels: Labels, table: Dataset) -> tuple[list | None, list | None]:
    """The thresholds to score these rows with, and those to predict them with."""
    saved = getattr(weights.core(trainer.model).config, THRESHOLDS, None)
    if not saved or not labels.are_tags:
        return None, None
    chosen, tuned_on = [saved[name] for name in labels.names or ()], _tuned_on(trainer)
    shared = sum(key in tuned_on for key in table[KEY][:]) if "label" in table.column_names else 0
    if shared > CHANCE_OVERLAP * len(table):
        tell(f"{CAVEAT}The thresholds were tuned on these rows, so their scores are at {USUAL_THRESHOLD}.")
        return None, chosen
    if shared:
        tell(f"{CAVEAT}The thresholds were tuned on {shared:,} of the {len(table):,} test rows.")
    log.info("The predictions use the model's own thresholds.")
    return chosen, chosen


def _tuned_on(trainer: Trainer) -> set[str]:
    paths = [path for source in trainer.output.model_sources if (path := Path(source, TUNED_ON)).is_file()]
    record = trainer.checkpointer.companions.get(TUNED_ON) or next(map(files.read_json, paths), {})
    return set(record.get("rows", ()))
