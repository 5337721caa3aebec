"""Prediction files, and what the log and TensorBoard say of the questions."""

from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common import UserError
from utils_common.console import log
from utils_common.data import splits
from utils_common.reporting.board import tag_of

from .lengths import count_long_answers
from .margins import evidence_of, measures
from .questions import LINE
from .scores import match
from .trainer import QaTrainer
from .windows import REARRANGED, Windowing

MISTAKES_SHOWN = 20


def log_windows(split: str, questions: Dataset, windows: Dataset, windowing: Windowing) -> None:
    cut = sum(windows["question_cut"][:])
    line = f"{split}: using {len(questions):,} questions, in {len(windows):,} windows"
    log.info(f"{line}; {cut:,} long questions were cut to {windowing.max_question} tokens" if cut else line)


def answer(
    trainer: QaTrainer, phase: str, questions: dict[str, Dataset], windows: dict[str, Dataset]
) -> None:
    """Answer the questions of `eval` or `predict`, and write the answers, their scores and the intervals."""
    metrics: dict[str, float] = {}
    for split in splits.in_phase(questions, phase):
        prefix, _ = splits.affixes(split)
        if windows[split] is not trainer.eval_dataset:
            count_long_answers(split, windows[split], trainer.data_args)
        output = trainer.predict(windows[split], metric_key_prefix=prefix)
        asked = questions[split].with_format(None)
        write_predictions(trainer, prefix, asked, output)
        is_scored = output.predictions is not None and output.label_ids is not None
        if is_scored and trainer.is_world_process_zero():
            said = [prediction.text for prediction in output.predictions]
            rows = evidence_of(split, asked, said, _golds(output), trainer.data_args.version_2_with_negative)
            trainer.output.write_intervals(rows, measures(rows), output.metrics)
        metrics |= output.metrics
    trainer.save_metrics(phase, metrics)


def _golds(output: PredictionOutput) -> list[list[str]]:
    """The answers that were scored, which `tokenize` may have changed."""
    return [reference["answers"]["text"] for reference in output.label_ids]


def write_predictions(trainer: QaTrainer, phase: str, questions: Dataset, output: PredictionOutput) -> None:
    predictions, negatives = output.predictions, trainer.data_args.version_2_with_negative
    if predictions is None or not trainer.is_world_process_zero():
        return
    if [prediction.id for prediction in predictions] != questions["id"][:]:
        raise UserError(REARRANGED)
    rows = (
        {
            "id": p.id,
            "line": line,
            "prediction": p.text,
            "start": p.span[0],
            "end": p.span[1],
            "probability": p.probability,
        }
        for p, line in zip(predictions, questions[LINE][:], strict=True)
    )
    trainer.output.write_lines(f"{phase}_predictions.jsonl", rows)
    trainer.output.write_json(f"{phase}_predictions.json", {p.id: p.text for p in predictions})
    trainer.output.write_json(f"{phase}_nbest_predictions.json", {p.id: p.n_best() for p in predictions})
    if negatives:
        trainer.output.write_json(f"{phase}_null_odds.json", {p.id: p.null_odds for p in predictions})
    if output.label_ids is None:
        return

    golds = _golds(output)
    f1 = [
        match(prediction.text, gold, negatives)[1]
        for prediction, gold in zip(predictions, golds, strict=True)
    ]
    # The worst are the most wrong and, among those, the most sure of themselves.
    wrong = sorted(
        (n for n in range(len(f1)) if f1[n] < 1),
        key=lambda n: (f1[n], -sum(predictions[n].candidates[0][1:])),
    )
    lines = [
        (
            predictions[n].id,
            questions[n]["question"][:500],
            (golds[n] or ["(none)"])[0],
            predictions[n].text or "(none)",
            f"{f1[n]:.2f}",
        )
        for n in wrong[:MISTAKES_SHOWN]
    ]
    header = ("id", "question", "answer", "prediction", "F1")
    trainer.board.add_table(tag_of(f"{phase}_worst_mistakes"), header, lines, trainer.state.global_step)
