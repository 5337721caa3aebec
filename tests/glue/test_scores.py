"""GLUE's official scores, on counts that can be checked on paper."""

import numpy as np
import pytest

from utils_glue import Labels, score
from utils_glue.tasks import TASKS


def test_official_scores():
    # For class 1: 3 true positives, 1 false positive, 2 false negatives and 2 true negatives.
    true, predicted = np.array([1, 1, 1, 1, 1, 0, 0, 0]), np.array([1, 1, 1, 0, 0, 1, 0, 0])
    usual = Labels(("no", "yes"), {"0": 0, "1": 1})
    mrpc = {"accuracy": 5 / 8, "f1": 6 / 9, "combined_score": (5 / 8 + 6 / 9) / 2}
    assert score(predicted, true, usual, TASKS["mrpc"]) == pytest.approx(mrpc)
    assert score(
        1 - predicted, 1 - true, Labels(("yes", "no"), {"0": 1, "1": 0}), TASKS["qqp"]
    ) == pytest.approx(mrpc)
    assert score(predicted, true, usual, TASKS["cola"]) == pytest.approx(
        {"matthews_correlation": 4 / (4 * 5 * 3 * 4) ** 0.5}
    )
    assert score(predicted, true, usual, None)["macro_f1"] == pytest.approx((6 / 9 + 4 / 7) / 2)
