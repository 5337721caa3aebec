"""The final evaluation and prediction: scores, intervals, each class, and the worst mistakes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common import Trainer
from utils_common.data.splits import named, row_key
from utils_common.display import first_few
from utils_common.reporting.evidence import Evidence
from utils_common.task.report import Outcome, report, worst_rows
from utils_common.task.rows import rows_behind, with_kept_columns
from utils_common.task.splits import Tables

from . import thresholds
from .examples import KEY
from .flags import GlueDataArguments
from .labels import Labels
from .predictions import in_words, prediction_lines, prediction_tables
from .scores import class_scores, decide, measures, probabilities_of, probability_measures
from .tasks import GlueTask

CLASSES_SHOWN = 20
WEAKEST_SHOWN = 3


def evaluate(
    trainer: Trainer,
    features: Tables,
    tables: Tables,
    labels: Labels,
    data_args: GlueDataArguments,
    tune: bool = False,
) -> None:
    """Write the validation data's scores and predictions. With `tune`, then pick thresholds on it."""

    def outcome_of(split: str, output: PredictionOutput) -> Outcome:
        table = rows_behind(features[split], tables, split)
        outcome = _scored(split, table, output, labels, data_args.task)
        outcome.predictions = with_kept_columns(
            prediction_lines(table, output, labels, data_args.top_probabilities), table
        )
        outcome.tables["worst_mistakes"] = _mistakes(table, output, labels)
        if labels.names and not labels.are_tags:
            predicted = decide(output.predictions, labels)
            outcome.tables["confusion_matrix"] = _confusion(output.label_ids, predicted, labels.names)
        return outcome

    outputs = report(trainer, "eval", features, outcome_of)
    if tune:
        keys = [key for split in outputs for key in rows_behind(features[split], tables, split)[KEY][:]]
        thresholds.tune(trainer, outputs, keys, labels)


def predict(
    trainer: Trainer, features: Tables, tables: Tables, labels: Labels, data_args: GlueDataArguments
) -> None:
    """Write the predictions for the test data, and its scores if it has labels."""
    test_rows = rows_behind(features["test"], tables, "test")
    for_scores, for_predictions = thresholds.for_test_rows(trainer, labels, test_rows)

    def outcome_of(split: str, output: PredictionOutput) -> Outcome:
        table = rows_behind(features[split], tables, split)
        outcome = _scored(split, table, output, labels, data_args.task)
        deciding = replace(labels, thresholds=for_predictions)
        outcome.predictions = with_kept_columns(
            prediction_lines(table, output, deciding, data_args.top_probabilities), table
        )
        outcome.files |= prediction_tables(split, table, output.predictions, deciding, data_args)
        return outcome

    with labels.deciding_at(for_scores):
        report(trainer, "predict", features, outcome_of)


def _scored(split: str, table: Dataset, output: Any, labels: Labels, task: GlueTask | None) -> Outcome:
    """The part of an outcome that needs labels: the evidence, and each class's scores."""
    if (true := output.label_ids) is None:
        return Outcome()
    predicted = decide(output.predictions, labels)
    # Models may name a class differently, and files may write the same tags differently.
    written = map(sorted, in_words(true, labels)) if labels.are_tags else table["label"][:]
    rows = {
        "key": [row_key(*pair) for pair in zip(table[KEY][:], written, strict=True)],
        "id": table["id"][:],
        "score": _badness(output, labels).round(6).tolist(),
        "output": in_words(predicted, labels),
    }
    defined = measures(predicted, true, labels, task) | probability_measures(output.predictions, true, labels)
    outcome = Outcome(evidence=Evidence("glue", rows, "error", defined))
    if names := labels.names:
        scores = outcome.files[f"{named(split, 'classes')}.json"] = class_scores(predicted, true, names)
        present = sorted((one for one in names if scores[one]["support"]), key=lambda one: scores[one]["f1"])
        weakest = [f"{name} (F1 {scores[name]['f1']:.3f})" for name in present[:WEAKEST_SHOWN]]
        outcome.remarks["weakest classes"] = first_few(weakest)
        said = set(np.flatnonzero(predicted.any(axis=0)) if labels.are_tags else predicted)
        if unsaid := [name for number, name in enumerate(names) if number not in said]:
            outcome.remarks["never predicted"] = f"{len(unsaid)}: {first_few(unsaid, 30)}"
    return outcome


def _badness(output: PredictionOutput, labels: Labels) -> np.ndarray:
    """How far each row is from its label: in probability, or for scores in their own unit."""
    if labels.names is None:
        return np.abs(output.predictions[:, 0] - output.label_ids).astype(float)
    if labels.are_tags:  # row by row, as there may be thousands
        rows = zip(output.predictions, output.label_ids, strict=True)
        return np.array([np.abs(probabilities_of(logits, labels) - true).max() for logits, true in rows])
    shares = probabilities_of(output.predictions, labels)
    return 1 - shares[np.arange(len(shares)), output.label_ids]


def _mistakes(table: Dataset, output: PredictionOutput, labels: Labels) -> list[Sequence]:
    true, predicted = output.label_ids, decide(output.predictions, labels)
    badness = _badness(output, labels) * (predicted != true).reshape(len(true), -1).any(axis=1)
    unit = "1 - p(label)" if labels.names else "error"
    lines: list[Sequence] = [("id", "text", "label", "prediction", unit)]
    for number in worst_rows(badness):
        row, both = table[number], in_words(np.stack([true[number], predicted[number]]), labels)
        text = " / ".join(filter(None, (row["text"], row["text_pair"])))
        lines.append((row["id"], text[:500], *both, f"{badness[number]:.3f}"))
    return lines


def _confusion(true: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> list[Sequence]:
    matrix = np.zeros((len(names), len(names)), dtype=int)
    np.add.at(matrix, (true, predicted), 1)
    mistakes = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:CLASSES_SHOWN])
    which = f" (the {CLASSES_SHOWN} most confused)" if len(names) > CLASSES_SHOWN else ""
    header = [f"label, by prediction{which}", *(names[number] for number in shown)]
    return [header, *([names[number], *matrix[number, shown]] for number in shown)]
