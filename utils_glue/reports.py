"""Prediction files, leaderboard files, and TensorBoard's view of the mistakes."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from datasets import Dataset
from scipy.special import softmax
from transformers.trainer_utils import PredictionOutput

from utils_common import Trainer
from utils_common.data.cells import as_number

from .examples import NUMBER
from .flags import GlueDataArguments
from .labels import Labels
from .scores import decide

MISTAKES_SHOWN = 20
CLASSES_SHOWN = 20


def _suffix(split: str) -> str:
    return "_mm" if split.endswith("_mm") else ""


def evaluate(
    trainer: Trainer, tables: dict[str, Dataset], features: dict[str, Dataset], labels: Labels
) -> None:
    """Score the validation data, and write the scores and each row's prediction."""
    for split, output in _predict_and_save(trainer, features, "validation", "eval"):
        report_evaluation(trainer, split, tables[split], output, labels)


def predict(
    trainer: Trainer, features: dict[str, Dataset], labels: Labels, data_args: GlueDataArguments
) -> None:
    """Write the predictions for the test data, and its scores if it has labels."""
    for split, output in _predict_and_save(trainer, features, "test", "predict"):
        write_predictions(trainer, split, output, labels, data_args)


def _predict_and_save(
    trainer: Trainer, features: dict[str, Dataset], name: str, phase: str
) -> Iterator[tuple[str, PredictionOutput]]:
    metrics: dict[str, float] = {}
    for split in (name, f"{name}_mm"):  # MNLI also has a mismatched set of each kind
        if split in features:
            output = trainer.predict(
                features[split], metric_key_prefix=phase, metric_key_suffix=_suffix(split)
            )
            metrics |= output.metrics or {}
            yield split, output
    trainer.save_metrics(phase, metrics)


def report_evaluation(
    trainer: Trainer, split: str, table: Dataset, output: PredictionOutput, labels: Labels
) -> None:
    """Write eval_predictions.jsonl, a confusion matrix and the worst mistakes."""
    if output.predictions is None:
        return
    logits, true, suffix = output.predictions.astype(float), output.label_ids, _suffix(split)
    predicted = decide(logits, labels)
    rows = [{"id": name} for name in table["id"][:]]
    if labels.names:
        probabilities = softmax(logits, axis=1)
        badness = (predicted != true) * (1 - probabilities[np.arange(len(true)), true])
        for row, label, guess, shares in zip(rows, true, predicted, probabilities.tolist(), strict=True):
            row |= {"label": labels.names[label], "prediction": labels.names[guess]}
            row["probabilities"] = dict(zip(labels.names, shares, strict=True))
        _show_confusion(trainer, f"eval/confusion_matrix{suffix}", true, predicted, labels.names)
    else:
        badness = np.abs(predicted - true)
        for row, label, guess in zip(rows, table["label"][:], predicted.tolist(), strict=True):
            row |= {"label": labels.value(label), "prediction": guess}
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    trainer.output.write_text(f"eval_predictions{suffix}.jsonl", "".join(lines))

    worst = [
        int(number) for number in np.argsort(-badness, kind="stable")[:MISTAKES_SHOWN] if badness[number]
    ]
    texts = [
        " / ".join(filter(None, (table[number]["text"], table[number]["text_pair"]))) for number in worst
    ]
    mistakes = [
        (
            rows[number]["id"],
            text[:500],
            rows[number]["label"],
            rows[number]["prediction"],
            f"{badness[number]:.3f}",
        )
        for number, text in zip(worst, texts, strict=True)
    ]
    header = ("id", "text", "label", "prediction", "1 - p(label)" if labels.names else "error")
    trainer.board.add_table(f"eval/worst_mistakes{suffix}", header, mistakes, trainer.state.global_step)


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


def write_predictions(
    trainer: Trainer, split: str, output: PredictionOutput, labels: Labels, data_args: GlueDataArguments
) -> None:
    """Write predict_results.txt and, for a GLUE task, the file that the leaderboard takes."""
    if output.predictions is None:
        return
    predicted, task, mismatched = decide(output.predictions, labels), data_args.task, bool(_suffix(split))
    shown = [labels.names[guess] if labels.names else f"{guess:.3f}" for guess in predicted]
    numbers = data_args.rows_used[split][NUMBER][:]
    name = f"_{data_args.task_name}{'-mm' if mismatched else ''}" if task else ""
    trainer.output.write_text(f"predict_results{name}.txt", _two_columns(numbers, shown))
    if task is None:
        return
    if task.labels is None:
        submitted = [f"{guess:.3f}" for guess in predicted.clip(0, 5)]
    else:
        # The model's order may not be GLUE's.
        glue = {
            labels.value(str(number)): name if task.submits_names else str(number)
            for number, name in enumerate(task.labels)
        }
        submitted = [glue[guess] for guess in predicted]
    kind = ("-mm" if mismatched else "-m") if data_args.task_name == "mnli" else ""
    trainer.output.write_text(f"submission/{task.folder}{kind}.tsv", _two_columns(numbers, submitted))


def _two_columns(numbers: Iterable[int], predictions: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [("index", "prediction"), *zip(numbers, map(_inert, predictions), strict=True)]
    )
    return text.getvalue()


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe marks it as text."""
    is_formula = re.match(r"\s*[=+\-@].", cell, re.DOTALL) and as_number(cell) is None
    return f"'{cell}" if is_formula else cell
