"""The nine GLUE tasks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GlueTask:
    folder: str  # in the original download, and on the leaderboard
    texts: tuple[str, ...]  # the columns on the hub
    labels: tuple[str, ...] | None  # in the order of their ids; None for scores
    metrics: tuple[str, ...] = ("accuracy",)
    tsv_texts: tuple[str, ...] | None = None  # where the original files differ from the hub
    tsv_label: str = "label"
    submits_names: bool = False  # the leaderboard takes ids for the others


PAIR = ("sentence1", "sentence2")
QUESTIONS, PREMISE = ("question1", "question2"), ("premise", "hypothesis")
MRPC_TEXTS, WITH_F1 = ("#1_string", "#2_string"), ("accuracy", "f1")
ENTAILMENT, NLI = ("entailment", "not_entailment"), ("entailment", "neutral", "contradiction")
COLA_COLUMNS = ("source", "label", "author_mark", "sentence")  # its train and dev files have no header

TASKS = {
    "cola": GlueTask("CoLA", ("sentence",), ("unacceptable", "acceptable"), ("matthews_correlation",)),
    "sst2": GlueTask("SST-2", ("sentence",), ("negative", "positive")),
    "mrpc": GlueTask("MRPC", PAIR, ("not_equivalent", "equivalent"), WITH_F1, MRPC_TEXTS, "quality"),
    "stsb": GlueTask("STS-B", PAIR, None, ("pearson", "spearmanr"), tsv_label="score"),
    "qqp": GlueTask("QQP", QUESTIONS, ("not_duplicate", "duplicate"), WITH_F1, tsv_label="is_duplicate"),
    "mnli": GlueTask("MNLI", PREMISE, NLI, tsv_texts=PAIR, tsv_label="gold_label", submits_names=True),
    "qnli": GlueTask("QNLI", ("question", "sentence"), ENTAILMENT, submits_names=True),
    "rte": GlueTask("RTE", PAIR, ENTAILMENT, submits_names=True),
    "wnli": GlueTask("WNLI", PAIR, ("not_entailment", "entailment")),
}
