"""GLUE's official scores, and the usual ones for your own data."""

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax

from utils_common.reporting import formulas
from utils_common.reporting.intervals import Measure, Resampled, Share

from .labels import Labels
from .tags import USUAL_THRESHOLD
from .tasks import GlueTask

MOST_RANKED = 100  # labels; the evidence has a number for each of them in each row


def probabilities_of(logits: np.ndarray, labels: Labels) -> np.ndarray:
    return expit(logits.astype(float)) if labels.are_tags else softmax(logits.astype(float), axis=1)


def decide(logits: np.ndarray, labels: Labels) -> np.ndarray:
    """Each row's class id, its score or, for tags, 0 or 1 for each."""
    if labels.are_tags:
        limits = np.asarray(labels.thresholds or USUAL_THRESHOLD)
        return np.array(
            [expit(row.astype(float)) >= limits for row in logits], np.int8
        )  # no table of doubles
    return logits.argmax(axis=1) if labels.names else logits[:, 0]


def measures(predicted: np.ndarray, true: np.ndarray, labels: Labels, task: GlueTask | None) -> dict:
    """Define each metric that suits these labels."""

    def listed(values: np.ndarray) -> list:
        if labels.are_tags:
            ids = np.array(range(values.shape[1]), dtype=object)  # all rows share these numbers
            return [ids[row != 0].tolist() for row in values]
        return values[:, None].tolist() if labels.names else values.tolist()

    # The positive class is a GLUE task's second, wherever the model has it.
    positive = labels.value("1") if task and "f1" in task.metrics else None
    data = listed(true), listed(predicted), len(labels.names or ()) or None, labels.are_tags, positive
    names = ["macro_f1", "micro_f1"] if labels.names else ["pearson", "spearmanr", "mse"]
    names += ["matthews_correlation"] if labels.names and not labels.are_tags else []
    names += [] if positive is None else ["f1"]
    found: dict[str, Measure] = {name: Resampled([name], *data) for name in names}
    if labels.names:
        found["accuracy"] = Share((predicted == true).reshape(len(true), -1).all(axis=1))
    if task and len(task.metrics) > 1:
        found["combined_score"] = Resampled(task.metrics, *data)
    return found


def probability_measures(logits: np.ndarray, true: np.ndarray, labels: Labels) -> dict[str, Measure]:
    """Define the metrics of the probabilities: how well they rank, and whether they mean what they say."""
    count, found = len(labels.names or ()), dict[str, Measure]()
    if 0 < count <= MOST_RANKED:
        shares = probabilities_of(logits, labels)
        is_true = true > 0 if labels.are_tags else np.eye(count, dtype=bool)[true]
        positive = labels.aliases.get("1", 1)  # of two classes only the second is ranked, by the data's order
        ranked = [positive] if count == 2 and not labels.are_tags else range(count)
        if ranked := [number for number in ranked if 0 < is_true[:, number].sum() < len(true)]:
            ids = [np.flatnonzero(row).tolist() for row in is_true[:, ranked]]
            levels = np.array([formulas.levels_of(shares[:, n], is_true[:, n]) for n in ranked], np.int32).T
            found |= {name: Resampled([name], ids, list(levels), len(ranked)) for name in formulas.OF_RANKS}
    if count and not labels.are_tags:
        is_right, confidence = logits.argmax(axis=1) == true, probabilities_of(logits, labels).max(axis=1)
        found["calibration_error"] = Resampled(["calibration_error"], is_right.tolist(), confidence.tolist())
    return found


def score(predicted: np.ndarray, true: np.ndarray, labels: Labels, task: GlueTask | None) -> dict[str, float]:
    """Compute a GLUE task's official scores, or else the usual ones."""
    found = measures(np.asarray(predicted), np.asarray(true), labels, task)
    usual = ("accuracy", "macro_f1") if labels.names else ("pearson", "spearmanr", "mse")
    names = task.metrics if task else ("micro_f1", "macro_f1", "accuracy") if labels.are_tags else usual
    return {name: found[name].value for name in (*names, "combined_score") if name in found}


def class_scores(predicted: np.ndarray, true: np.ndarray, names: tuple[str, ...]) -> dict[str, dict]:
    from sklearn.metrics import precision_recall_fscore_support

    if true.ndim == 2:
        true, predicted = sparse.csr_array(true), sparse.csr_array(predicted)
    found = precision_recall_fscore_support(true, predicted, labels=range(len(names)), zero_division=0)
    columns = ("precision", "recall", "f1", "support")
    rows = zip(*(values.tolist() for values in found), strict=True)
    return {name: dict(zip(columns, row, strict=True)) for name, row in zip(names, rows, strict=True)}
