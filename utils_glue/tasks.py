"""The nine GLUE tasks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    folder: str  # in the original download, and on the leaderboard
    texts: tuple[str, ...]  # the columns on the hub
    labels: tuple[str, ...] | None  # in the order of their ids; None for scores
    metrics: tuple[str, ...] = ("accuracy",)
    tsv_texts: tuple[str, ...] | None = None  # where the original files differ from the hub
    tsv_label: str = "label"
    submits_names: bool = False  # the leaderboard takes ids for the others


PAIR = ("sentence1", "sentence2")
ENTAILMENT = ("entailment", "not_entailment")
COLA_COLUMNS = ("source", "label", "author_mark", "sentence")  # its train and dev files have no header

TASKS = {
    "cola": Task("CoLA", ("sentence",), ("unacceptable", "acceptable"), ("matthews_correlation",)),
    "sst2": Task("SST-2", ("sentence",), ("negative", "positive")),
    "mrpc": Task(
        "MRPC",
        PAIR,
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        ("#1_string", "#2_string"),
        "quality",
    ),
    "stsb": Task("STS-B", PAIR, None, ("pearson", "spearmanr"), tsv_label="score"),
    "qqp": Task(
        "QQP",
        ("question1", "question2"),
        ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
        tsv_label="is_duplicate",
    ),
    "mnli": Task(
        "MNLI",
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        tsv_texts=PAIR,
        tsv_label="gold_label",
        submits_names=True,
    ),
    "qnli": Task("QNLI", ("question", "sentence"), ENTAILMENT, submits_names=True),
    "rte": Task("RTE", PAIR, ENTAILMENT, submits_names=True),
    "wnli": Task("WNLI", PAIR, ("not_entailment", "entailment")),
}
