"""What the model writes for each prompt, and the files and scores that tell of it."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from utils_common import Trainer
from utils_common.data.account import with_kept
from utils_common.data.rows import Rows, column
from utils_common.reporting.board import tag_of
from utils_common.task.report import Outcome, write
from utils_common.training.generation import Generator
from utils_common.training.probes import generates_with_padding

from .rows import QUESTION
from .targets import Chat

ANSWERS_SHOWN = 10


class Answer(NamedTuple):
    id: str
    prompt: str | list[dict]
    generation: str
    reference: str | None
    cut_off: bool
    kept: str | None = None  # the columns of --keep_columns


def exact_match(generations: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The share of answers that equal their reference, outer spaces aside."""
    pairs = zip(generations, references, strict=True)
    return {"exact_match": sum(ours.strip() == theirs.strip() for ours, theirs in pairs) / len(references)}


class Answerer:
    def __init__(self, trainer: Trainer, chat: Chat, max_new_tokens: int) -> None:
        self.trainer, self.chat, self.latest = trainer, chat, list[Answer]()
        with trainer.probing():  # before the model is sharded or trained
            pads = generates_with_padding(trainer.model)
        end = chat.template.end if chat.template else None
        limits = max_new_tokens, end, pads, trainer.is_fsdp_enabled
        self.generator = Generator(trainer.args, chat.tokenizer, *limits)

    def answer(self, rows: Rows) -> list[Answer]:
        notes = column(rows, QUESTION) or (row[QUESTION] for row in rows)
        questions = [json.loads(note) for note in notes if note]
        prompts, trainer = [question["ids"] for question in questions], self.trainer
        # A compiler would make a graph for each length of the cache. A LoRA model's `generate` passes by the
        # outer `forward`, which has accelerate's autocast.
        eager, autocast = torch.compiler.set_stance("force_eager"), trainer.accelerator.autocast()
        with eager, trainer.evaluating(prompts, "prompts"), autocast:
            written = self.generator.run(trainer.model, prompts, trainer.stop)
        self.latest = [
            Answer(question["id"], question["prompt"], text, question["reference"], cut_off, question["kept"])
            for question, (text, cut_off) in zip(questions, written, strict=True)
        ]
        return self.latest

    def texts_to_score(self) -> tuple[list[str], list[str]]:
        """The latest generations, and their references."""
        generations = [self.chat.answer_in(answer.generation) for answer in self.latest]
        return generations, [self.chat.answer_in(answer.reference or "") for answer in self.latest]

    def show(self, phase: str) -> None:
        """Put the first of the latest answers into TensorBoard."""
        lines = [
            (one.id, _last_words(one.prompt)[-500:], one.generation[:500], (one.reference or "")[:500])
            for one in self.latest[:ANSWERS_SHOWN]
        ]
        header, step = ("id", "prompt", "generation", "reference"), self.trainer.state.global_step
        self.trainer.board.add_table(tag_of(f"{phase}_generations"), header, lines, step)

    def lines(self) -> list[dict]:
        fields = ((one._replace(kept=None)._asdict().items(), one.kept) for one in self.latest)
        return [with_kept({key: part for key, part in own if part is not None}, kept) for own, kept in fields]

    def predict(self, rows: Rows, score: Callable[[list[str], list[str]], dict[str, float]]) -> None:
        """Write the answers to the test data and, if each row has a reference, their scores."""
        answers = self.answer(rows)
        write(self.trainer, "test", Outcome(self.lines()), {})
        self.show("predict")
        metrics: dict[str, float] = {"samples": len(answers)}
        if all(answer.reference is not None for answer in answers):
            metrics |= score(*self.texts_to_score())
        metrics = {f"predict_{name}": value for name, value in metrics.items()}
        self.trainer.log(dict(metrics))
        self.trainer.save_metrics("predict", metrics)


def _last_words(prompt: str | list[dict]) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]
