"""Prediction files, and what the log and TensorBoard say of the questions."""

from datasets import Dataset
from transformers.trainer_utils import PredictionOutput

from utils_common.console import log

from .lengths import count_long_answers
from .scores import match
from .trainer import QaTrainer
from .windows import Windowing

MISTAKES_SHOWN = 20


def log_windows(split: str, questions: Dataset, windows: Dataset, windowing: Windowing) -> None:
    cut = sum(windows["question_cut"][:])
    line = f"{split}: using {len(questions):,} questions, in {len(windows):,} windows"
    log.info(f"{line}; {cut:,} long questions were cut to {windowing.max_question} tokens" if cut else line)


def answer(trainer: QaTrainer, phase: str, questions: Dataset, windows: Dataset) -> None:
    """Answer the questions, and write the answers and their scores. `phase` is `eval` or `predict`."""
    if windows is not trainer.eval_dataset:
        count_long_answers("test", windows, trainer.data_args)
    output = trainer.predict(windows, metric_key_prefix=phase)
    write_predictions(trainer, phase, questions, output)
    trainer.save_metrics(phase, output.metrics or {})


def write_predictions(trainer: QaTrainer, phase: str, questions: Dataset, output: PredictionOutput) -> None:
    predictions, negatives = output.predictions, trainer.data_args.version_2_with_negative
    if predictions is None:
        return
    trainer.output.write_json(f"{phase}_predictions.json", {p.id: p.text for p in predictions})
    trainer.output.write_json(f"{phase}_nbest_predictions.json", {p.id: p.n_best() for p in predictions})
    if negatives:
        trainer.output.write_json(f"{phase}_null_odds.json", {p.id: p.null_odds for p in predictions})
    if output.label_ids is None:
        return

    golds = [reference["answers"]["text"] for reference in output.label_ids]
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
    trainer.board.add_table(f"{phase}/worst_mistakes", header, lines, trainer.state.global_step)
