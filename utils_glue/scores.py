"""GLUE's official scores, and the usual ones for your own data."""

import warnings

import numpy as np
from scipy.special import expit

from .labels import Labels
from .tags import USUAL_THRESHOLD
from .tasks import Task


def decide(logits: np.ndarray, labels: Labels) -> np.ndarray:
    """Each row's class id, its score or, for tags, 0 or 1 for each."""
    if labels.are_tags:
        return (expit(logits.astype(float)) >= (labels.thresholds or USUAL_THRESHOLD)).astype(int)
    return logits.argmax(axis=1) if labels.names else logits[:, 0]


def score(predicted: np.ndarray, true: np.ndarray, labels: Labels, task: Task | None) -> dict[str, float]:
    from scipy import stats
    from sklearn import metrics

    def correlation(measure: str) -> float:
        pair = predicted.astype(float), true.astype(float)
        return getattr(stats, measure)(*pair).statistic if len(true) > 1 else np.nan

    formulas = {
        "accuracy": lambda: metrics.accuracy_score(true, predicted),
        # The positive class is the task's second, wherever the model has it.
        "f1": lambda: metrics.f1_score(true, predicted, pos_label=labels.value("1"), zero_division=0),
        "macro_f1": lambda: metrics.f1_score(true, predicted, average="macro", zero_division=0),
        "micro_f1": lambda: metrics.f1_score(true, predicted, average="micro", zero_division=0),
        "matthews_correlation": lambda: metrics.matthews_corrcoef(true, predicted),
        "pearson": lambda: correlation("pearsonr"),
        "spearmanr": lambda: correlation("spearmanr"),
        "mse": lambda: metrics.mean_squared_error(true.astype(float), predicted.astype(float)),
    }
    usual = ("accuracy", "macro_f1") if labels.names else ("pearson", "spearmanr", "mse")
    names = task.metrics if task else ("micro_f1", "macro_f1", "accuracy") if labels.are_tags else usual
    with warnings.catch_warnings(action="ignore"):  # about constant predictions, which early steps give
        scores = {name: float(formulas[name]()) for name in names}
    if task and len(names) > 1:
        scores["combined_score"] = sum(scores.values()) / len(scores)
    return scores


def class_scores(
    predicted: np.ndarray, true: np.ndarray, names: tuple[str, ...]
) -> dict[str, dict[str, float]]:
    from sklearn.metrics import precision_recall_fscore_support

    found = precision_recall_fscore_support(true, predicted, labels=range(len(names)), zero_division=0)
    return {
        name: {
            "precision": float(precision),
            "recall": float(recall),
            "f1": float(f1),
            "support": int(support),
        }
        for name, precision, recall, f1, support in zip(names, *found, strict=True)
    }
