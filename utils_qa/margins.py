"""The scores' intervals. Questions on one text are not independent, so they count as one unit."""

import numpy as np
from datasets import Dataset

from utils_common.data import splits
from utils_common.reporting.evidence import Evidence
from utils_common.reporting.intervals import Measure, Ratio

from .questions import ARTICLE, row_keys
from .scores import match

FEWEST_ARTICLES = 10


def evidence_of(
    split: str, questions: Dataset, said: list[str], golds: list[list[str]], negatives: bool
) -> Evidence:
    articles = questions[ARTICLE][:]
    exact, f1 = zip(
        *(match(text, gold, negatives) for text, gold in zip(said, golds, strict=True)), strict=True
    )
    by_article = None not in articles and len(set(articles)) >= FEWEST_ARTICLES
    columns = {
        "key": [
            splits.row_key(key, sorted(gold)) for key, gold in zip(row_keys(questions), golds, strict=True)
        ],
        "id": questions["id"][:],
        "score": list(f1),
        "output": said,
        "exact": list(exact),
        "has_answer": list(map(bool, golds)),
        "cluster": list(map(splits.row_key, articles if by_article else questions["context"])),
    }
    return Evidence("qa", split, columns, {"score": "F1", "by": "article" if by_article else "context"})


def measures(rows: Evidence) -> dict[str, Measure]:
    found: dict[str, Measure] = {}
    groups = {
        "": np.full(len(rows["id"]), True),
        "HasAns_": rows["has_answer"],
        "NoAns_": ~rows["has_answer"],
    }
    for prefix, chosen in groups.items():
        clusters = np.unique(rows["cluster"][chosen], return_inverse=True)[1]
        for name, column in (("exact", "exact"), ("f1", "score")) if chosen.any() else ():
            scores = 100 * rows[column][chosen]
            found[prefix + name] = Ratio(scores, np.ones(len(scores)), clusters, rows.facts["by"], most=100)
    return {"exact_match": found["exact"], **found}
