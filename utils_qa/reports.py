"""The final evaluation and prediction: the answers' files, the intervals and the worst mistakes."""

from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common.data.splits import named, row_key
from utils_common.reporting.evidence import Evidence
from utils_common.task.report import MISTAKES_SHOWN, Outcome, report
from utils_common.task.rows import LINE, with_kept_columns
from utils_common.task.splits import Tables

from .lengths import count_long_answers
from .questions import ARTICLE, row_keys
from .scores import match, measures
from .trainer import QaTrainer

FEWEST_ARTICLES = 10  # with fewer, a context is the unit that counts as independent


def answer(trainer: QaTrainer, phase: str, questions: Tables, windows: Tables) -> None:
    """Answer the questions of `eval` or `predict`, and write the answers, their scores and the intervals."""

    def outcome_of(split: str, output: PredictionOutput) -> Outcome:
        if windows[split] is not trainer.eval_dataset:
            count_long_answers(split, windows[split], trainer.data_args)
        negatives = trainer.data_args.version_2_with_negative
        return _outcome(split, questions[split].with_format(None), output, negatives)

    report(trainer, phase, windows, outcome_of)


def _outcome(split: str, questions: Dataset, output: PredictionOutput, negatives: bool) -> Outcome:
    answers = output.predictions
    records = (one.as_record(line) for one, line in zip(answers, questions[LINE][:], strict=True))
    outcome = Outcome(with_kept_columns(records, questions))
    by_id = {
        "predictions": {one.id: one.text for one in answers},
        "nbest_predictions": {one.id: one.n_best() for one in answers},
        **({"null_odds": {one.id: one.null_odds for one in answers}} if negatives else {}),
    }
    outcome.files = {f"{named(split, name)}.json": content for name, content in by_id.items()}
    if output.label_ids is None:
        return outcome

    if negatives:
        outcome.remarks["best_exact, best_f1"] = (
            "their thresholds are chosen on these same rows, which flatters them"
        )
    said = [one.text for one in answers]
    golds = [reference["answers"]["text"] for reference in output.label_ids]  # as `tokenize` left them
    f1 = [match(*pair, negatives)[1] for pair in zip(said, golds, strict=True)]
    keys = [row_key(key, sorted(gold)) for key, gold in zip(row_keys(questions), golds, strict=True)]
    articles = questions[ARTICLE][:]
    by = "article" if None not in articles and len(set(articles)) >= FEWEST_ARTICLES else "context"
    clusters = list(map(row_key, articles if by == "article" else questions["context"]))
    rows = {"key": keys, "id": questions["id"][:], "score": f1, "output": said}
    outcome.evidence = Evidence("qa", rows, "F1", measures(said, golds, negatives, clusters, by))

    # The worst are the most wrong and, among those, the most sure of themselves.
    wrong = sorted((mark, -sum(answers[n].candidates[0][1:]), n) for n, mark in enumerate(f1) if mark < 1)
    lines = [("id", "question", "answer", "prediction", "F1")]
    for mark, _, n in wrong[:MISTAKES_SHOWN]:
        texts = questions[n]["question"][:500], (golds[n] or ["(none)"])[0], said[n] or "(none)"
        lines.append((answers[n].id, *texts, f"{mark:.2f}"))
    outcome.tables["worst_mistakes"] = lines
    return outcome
