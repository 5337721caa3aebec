"""The final evaluation and prediction: scores, intervals, each class, and the worst mistakes."""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common import Trainer
from utils_common.console import first_few
from utils_common.data import splits
from utils_common.reporting.board import tag_of
from utils_common.reporting.evidence import Evidence

from . import thresholds
from .examples import KEY
from .features import rows_behind
from .flags import GlueDataArguments
from .labels import Labels
from .margins import measures
from .predictions import in_words, probabilities_of, write_predictions, write_rows
from .scores import class_scores, decide
from .tasks import Task

MISTAKES_SHOWN = 20
CLASSES_SHOWN = 20
WEAKEST_SHOWN = 3


def evaluate(
    trainer: Trainer,
    features: dict[str, Dataset],
    tables: dict[str, Dataset],
    labels: Labels,
    data_args: GlueDataArguments,
    tune: bool = False,
) -> None:
    """Write the validation data's scores and predictions. With `tune`, then pick thresholds on it."""
    scored = {split: rows_behind(features, tables, split) for split in splits.in_phase(features, "eval")}
    outputs = {}
    for split, table in scored.items():
        outputs[split] = _scored(trainer, split, features[split], table, labels, data_args.task)
        report_evaluation(trainer, split, table, outputs[split], labels)
    trainer.save_metrics(
        "eval", {key: value for one in outputs.values() for key, value in one.metrics.items()}
    )
    if tune:
        thresholds.tune(trainer, outputs, scored, labels)


def predict(
    trainer: Trainer,
    features: dict[str, Dataset],
    tables: dict[str, Dataset],
    labels: Labels,
    data_args: GlueDataArguments,
) -> None:
    """Write the predictions for the test data, and its scores if it has labels."""
    metrics: dict[str, float] = {}
    for split in splits.in_phase(features, "predict"):
        table = rows_behind(features, tables, split)
        for_scores, for_predictions = thresholds.for_test_rows(trainer, labels, table)
        with labels.deciding_at(for_scores):
            output = _scored(trainer, split, features[split], table, labels, data_args.task)
        with labels.deciding_at(for_predictions):
            write_predictions(trainer, split, output, labels, data_args, table)
        metrics |= output.metrics
    trainer.save_metrics("predict", metrics)


def _scored(
    trainer: Trainer, split: str, features: Dataset, table: Dataset, labels: Labels, task: Task | None
) -> PredictionOutput:
    prefix, suffix = splits.affixes(split)
    output = trainer.predict(features, metric_key_prefix=prefix, metric_key_suffix=suffix)
    if output.predictions is not None and output.label_ids is not None and trainer.is_world_process_zero():
        rows = _evidence(split, table, output, labels, task)
        trainer.output.write_intervals(rows, measures(rows), output.metrics)
        if labels.names:
            _report_classes(
                trainer, split, decide(output.predictions, labels), output.label_ids, labels.names
            )
    return output


def _badness(output: PredictionOutput, labels: Labels) -> np.ndarray:
    """How far each row is from its label: in probability, or for scores in their own unit."""
    if labels.names is None:
        return np.abs(output.predictions[:, 0] - output.label_ids).astype(float)
    shares = probabilities_of(output.predictions, labels)
    if labels.are_tags:
        return np.abs(shares - output.label_ids).max(axis=1)
    return 1 - shares[np.arange(len(shares)), output.label_ids]


def _evidence(
    split: str, table: Dataset, output: PredictionOutput, labels: Labels, task: Task | None
) -> Evidence:
    predicted = decide(output.predictions, labels)

    def listed(values: np.ndarray) -> list:
        if labels.are_tags:
            return [np.flatnonzero(row).tolist() for row in values]
        return values[:, None].tolist() if labels.names else values.tolist()

    # Models may name a class differently, and files may write the same tags differently.
    written = map(sorted, in_words(output.label_ids, labels)) if labels.are_tags else table["label"][:]
    columns = {
        "key": [splits.row_key(*pair) for pair in zip(table[KEY][:], written, strict=True)],
        "id": table["id"][:],
        "score": _badness(output, labels).round(6).tolist(),
        "output": in_words(predicted, labels),
        "true": listed(output.label_ids),
        "said": listed(predicted),
    }
    facts: dict = {
        "score": "error",
        "classes": labels.names and len(labels.names),
        "are_tags": labels.are_tags,
    }
    if task and len(task.metrics) > 1:
        facts |= {"combined": task.metrics, "positive": labels.number("1") if labels.names else None}
    return Evidence("glue", split, columns, facts)


def _report_classes(
    trainer: Trainer, split: str, predicted: np.ndarray, true: np.ndarray, names: tuple[str, ...]
) -> None:
    (prefix, suffix), scores = splits.affixes(split), class_scores(predicted, true, names)
    trainer.output.write_json(f"{prefix}_classes{suffix}.json", scores)
    present = sorted((name for name in names if scores[name]["support"]), key=lambda name: scores[name]["f1"])
    weakest = [f"{name} (F1 {scores[name]['f1']:.3f})" for name in present[:WEAKEST_SHOWN]]
    trainer.output.remarks[f"{prefix}{suffix}: weakest classes"] = first_few(weakest)
    said = set(np.flatnonzero(predicted.any(axis=0)) if predicted.ndim == 2 else predicted)
    if unsaid := [name for number, name in enumerate(names) if number not in said]:
        trainer.output.remarks[f"{prefix}{suffix}: never predicted"] = (
            f"{len(unsaid)}: {first_few(unsaid, 30)}"
        )


def report_evaluation(
    trainer: Trainer, split: str, table: Dataset, output: PredictionOutput, labels: Labels
) -> None:
    """Write eval_predictions.jsonl, a confusion matrix and the worst mistakes."""
    if output.predictions is None or not trainer.is_world_process_zero():
        return
    write_rows(trainer, split, table, output, labels)
    prefix, suffix = splits.affixes(split)
    true, predicted = output.label_ids, decide(output.predictions, labels)
    if labels.names and not labels.are_tags:
        _show_confusion(trainer, tag_of(f"{prefix}_confusion_matrix{suffix}"), true, predicted, labels.names)
    badness = _badness(output, labels) * (predicted != true).reshape(len(true), -1).any(axis=1)
    worst = [
        int(number) for number in np.argsort(-badness, kind="stable")[:MISTAKES_SHOWN] if badness[number]
    ]
    wanted, said = in_words(true[worst], labels), in_words(predicted[worst], labels)
    mistakes = []
    for number, label, guess in zip(worst, wanted, said, strict=True):
        row = table[number]
        text = " / ".join(filter(None, (row["text"], row["text_pair"])))
        mistakes.append((row["id"], text[:500], label, guess, f"{badness[number]:.3f}"))
    header = ("id", "text", "label", "prediction", "1 - p(label)" if labels.names else "error")
    trainer.board.add_table(
        tag_of(f"{prefix}_worst_mistakes{suffix}"), header, mistakes, trainer.state.global_step
    )


def _show_confusion(
    trainer: Trainer, tag: str, true: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> None:
    matrix = np.zeros((len(names), len(names)), dtype=int)
    np.add.at(matrix, (true, predicted), 1)
    mistakes = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:CLASSES_SHOWN])
    corner = "label, by prediction" + (
        f" (the {CLASSES_SHOWN} most confused)" if len(names) > CLASSES_SHOWN else ""
    )
    lines = ([names[number], *matrix[number, shown]] for number in shown)
    trainer.board.add_table(
        tag, [corner, *(names[number] for number in shown)], lines, trainer.state.global_step
    )
