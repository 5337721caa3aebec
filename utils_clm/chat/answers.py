"""What the model writes for each prompt, and the files and scores that tell of it."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import datasets

from utils_common import Trainer
from utils_common.data.rows import Rows, column
from utils_common.reporting.board import tag_of
from utils_common.training.generation import Generator

from .rows import QUESTION
from .targets import Chat

ANSWERS_SHOWN = 10


class Answer(NamedTuple):
    id: str
    prompt: str | list[dict]
    generation: str
    reference: str | None
    cut_off: bool


def exact_match(generations: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The share of answers that equal their reference, outer spaces aside."""
    pairs = zip(generations, references, strict=True)
    return {"exact_match": sum(ours.strip() == theirs.strip() for ours, theirs in pairs) / len(references)}


class Answerer:
    def __init__(self, trainer: Trainer, chat: Chat, max_new_tokens: int) -> None:
        self.trainer, self.chat, self.max_new_tokens = trainer, chat, max_new_tokens
        self.generator = Generator(trainer)
        self.latest: list[Answer] = []

    def answer(self, rows: Rows) -> list[Answer]:
        notes = (
            column(rows, QUESTION) if isinstance(rows, datasets.Dataset) else (row[QUESTION] for row in rows)
        )
        questions = [json.loads(note) for note in notes if note]
        end = self.chat.template.end if self.chat.template else None
        written = self.generator.run([question["ids"] for question in questions], self.max_new_tokens, end)
        self.latest = [
            Answer(question["id"], question["prompt"], text, question["reference"], cut_off)
            for question, (text, cut_off) in zip(questions, written, strict=True)
        ]
        return self.latest

    def texts_to_score(self) -> tuple[list[str], list[str]]:
        """The latest generations, and their references."""
        generations = [self.chat.answer_in(answer.generation) for answer in self.latest]
        return generations, [self.chat.answer_in(answer.reference or "") for answer in self.latest]

    def show(self, phase: str) -> None:
        lines = [
            (
                answer.id,
                _last_words(answer.prompt)[-500:],
                answer.generation[:500],
                (answer.reference or "")[:500],
            )
            for answer in self.latest[:ANSWERS_SHOWN]
        ]
        header = ("id", "prompt", "generation", "reference")
        self.trainer.board.add_table(
            tag_of(f"{phase}_generations"), header, lines, self.trainer.state.global_step
        )

    def write(self, phase: str) -> None:
        rows = (
            {key: value for key, value in one._asdict().items() if value is not None} for one in self.latest
        )
        self.trainer.output.write_lines(f"{phase}_predictions.jsonl", rows)

    def predict(self, rows: Rows, score: Callable[[list[str], list[str]], dict[str, float]]) -> None:
        """Write the answers to the test data and, if each row has a reference, their scores."""
        answers = self.answer(rows)
        self.write("predict")
        self.show("predict")
        metrics: dict[str, float] = {"samples": len(answers)}
        if all(answer.reference is not None for answer in answers):
            metrics |= score(*self.texts_to_score())
        metrics = {f"predict_{name}": value for name, value in metrics.items()}
        self.trainer.log(dict(metrics))
        self.trainer.save_metrics("predict", metrics)


def _last_words(prompt: str | list[dict]) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]
