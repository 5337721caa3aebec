"""The files that hold each row's prediction: JSON Lines, the stock script's table, and GLUE's own."""

import csv
import io
import json
import re
from collections.abc import Iterator

import numpy as np
from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common.data.cells import as_number
from utils_common.storage.files import valid_json
from utils_common.task.rows import LINE, with_kept_columns

from .examples import NUMBER
from .flags import GlueDataArguments
from .labels import Labels
from .scores import decide, probabilities_of


def in_words(values: np.ndarray, labels: Labels) -> list:
    """Class ids as names, and rows of 0 and 1 as lists of names."""
    if (names := labels.names) is None:
        return values.tolist()
    if labels.are_tags:
        return [[names[number] for number in np.flatnonzero(row)] for row in values]
    return [names[number] for number in values]


def prediction_lines(table: Dataset, output: PredictionOutput, labels: Labels, top: int) -> Iterator[dict]:
    """Each row's record, with the probabilities of the `top` likeliest labels."""
    columns = {"id": table["id"][:], "line": table[LINE][:]}
    if output.label_ids is not None:
        # Through its shortest text, so that a score of 3.8 in float32 is not written as 3.799999952.
        true = output.label_ids if labels.names else output.label_ids.astype(str).astype(float)
        columns["label"] = in_words(true, labels)
    columns["prediction"] = in_words(decide(output.predictions, labels), labels)
    for logits, *values in zip(output.predictions, *columns.values(), strict=True):
        row = dict(zip(columns, values, strict=True))
        if labels.names and top:
            shares = probabilities_of(logits[None], labels)[0]
            likeliest = np.argsort(-shares, kind="stable")[:top]
            shown = likeliest if len(shares) > top else range(len(shares))
            row["probabilities"] = {labels.names[number]: float(shares[number]) for number in shown}
        yield row


def prediction_tables(
    split: str, table: Dataset, logits: np.ndarray, labels: Labels, data_args: GlueDataArguments
) -> dict[str, str]:
    """The text of predict_results.txt and, for a GLUE task, of the leaderboard's file."""
    predicted, task, mismatched = decide(logits, labels), data_args.task, split.endswith("_mm")
    shown = in_words(predicted, labels) if labels.names else [f"{guess:.3f}" for guess in predicted]
    if labels.are_tags:
        shown = [(data_args.label_separator or ",").join(tags) for tags in shown]
    numbers = table[NUMBER][:]
    name = f"_{data_args.task_name}{'-mm' if mismatched else ''}" if task else ""
    own = {"id": table["id"][:]} if data_args.id_column_name else {}
    kept = list(with_kept_columns([{"index": None, "prediction": None, **own}] * len(table), table))
    carried = {column: [row[column] for row in kept] for column in kept[0]} | own
    files = {f"predict_results{name}.txt": _tsv(carried | {"index": numbers, "prediction": shown})}
    if task is None:
        return files
    if task.labels is None:
        submitted = [f"{guess:.3f}" for guess in predicted.clip(0, 5)]
    else:
        # The model's order may not be GLUE's.
        written = task.labels if task.submits_names else map(str, range(len(task.labels)))
        glue = {labels.value(str(number)): name for number, name in enumerate(written)}
        submitted = [glue[guess] for guess in predicted]
    kind = ("-mm" if mismatched else "-m") if data_args.task_name == "mnli" else ""
    return files | {f"submission/{task.folder}{kind}.tsv": _tsv({"index": numbers, "prediction": submitted})}


def _tsv(columns: dict[str, list]) -> str:
    text, lines = io.StringIO(), [columns, *zip(*columns.values(), strict=True)]
    cells = ([_inert(_as_text(cell)) for cell in line] for line in lines)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(cells)
    return text.getvalue()


def _as_text(cell: object) -> str:
    return (
        ""
        if cell is None
        else cell
        if isinstance(cell, str)
        else valid_json(json.dumps(cell, ensure_ascii=False))
    )


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe marks it as text."""
    is_formula = re.match(r"\s*[=+\-@].", cell, re.DOTALL) and as_number(cell) is None
    return f"'{cell}" if is_formula else cell
