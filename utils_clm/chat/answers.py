"""What the model writes for each prompt, and the files and scores that tell of it."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from utils_common import Trainer, anatomy
from utils_common.console import tell
from utils_common.data.account import with_kept
from utils_common.data.rows import Rows, column
from utils_common.data.splits import row_key
from utils_common.display import CAVEAT
from utils_common.reporting.board import tag_of
from utils_common.reporting.evidence import Evidence
from utils_common.reporting.intervals import Share
from utils_common.storage.weights import core
from utils_common.task.report import Outcome, write
from utils_common.training.generation import Generator
from utils_common.training.probes import ways_to_generate

from ..flags import ClmDataArguments
from .rows import QUESTION, matched
from .targets import Chat

ANSWERS_SHOWN = 10


class Answer(NamedTuple):
    number: int  # of its row
    id: str
    prompt: str | list[dict]
    generation: str
    reference: str | None
    cut_off: bool
    said: str | None  # what is scored of the generation; None if --answer_pattern finds nothing
    wanted: str  # and of the reference
    kept: str | None  # the columns of --keep_columns

    @property
    def is_right(self) -> bool:
        return (self.said or "").strip() == self.wanted.strip()

    def as_line(self, has_pattern: bool) -> dict:
        known = {} if self.reference is None else {"reference": self.reference}
        line: dict = {"id": self.id, "prompt": self.prompt, "generation": self.generation, **known}
        line["cut_off"] = self.cut_off
        if has_pattern:
            line |= {"answer": self.said} | ({"right": self.is_right} if known else {})
        return line


def exact_match(generations: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The share of answers that equal their reference, outer spaces aside."""
    pairs = zip(generations, references, strict=True)
    return {"exact_match": sum(ours.strip() == theirs.strip() for ours, theirs in pairs) / len(references)}


class Answerer:
    def __init__(self, trainer: Trainer, chat: Chat, flags: ClmDataArguments) -> None:
        self.trainer, self.chat, self.pattern = trainer, chat, flags.answer_pattern
        self.latest, passes = list[Answer](), trainer.passes
        with trainer.probing():  # before the model is sharded or trained
            ways = ways_to_generate(trainer.model, passes.least_saving if passes.shares_prefixes else None)
        ends = [text.replace("\\n", "\n").replace("\\t", "\t") for text in flags.stop_strings or ()]
        ends += anatomy.stop_strings(core(trainer.model))
        if chat.template and len(chat.tokenizer.encode(chat.template.end, add_special_tokens=False)) > 1:
            ends.append(chat.template.end)  # it is no token, so the model spells it out
        limits = flags.max_new_tokens, ends, ways, trainer.is_fsdp_enabled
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
        self.latest = []
        for question, (text, cut_off) in zip(questions, written, strict=True):
            number, name, prompt, reference, kept = map(
                question.get, ("number", "id", "prompt", "reference", "kept")
            )
            said, wanted = (
                matched(self.pattern, self.chat.answer_in(one)) for one in (text, reference or "")
            )
            self.latest.append(
                Answer(number, name, prompt, text, reference, cut_off, said, wanted or "", kept)
            )
        return self.latest

    def texts_to_score(self) -> tuple[list[str], list[str]]:
        """The answers in the latest generations, and in their references."""
        return [answer.said or "" for answer in self.latest], [answer.wanted for answer in self.latest]

    def count_unmatched(self, split: str) -> None:
        unmatched = sum(one.said is None for one in self.latest)
        cut_off = sum(one.cut_off for one in self.latest)
        for count, what in (
            (unmatched, "do not match --answer_pattern"),
            (cut_off, "are cut off by --max_new_tokens"),
        ):
            if count:
                tell(f"{CAVEAT}{split}: {count:,} of {len(self.latest):,} generations {what}.")

    def show(self, phase: str) -> None:
        """Put the first of the latest answers into TensorBoard."""
        lines = [
            (one.id, _last_words(one.prompt)[-500:], one.generation[:500], (one.reference or "")[:500])
            for one in self.latest[:ANSWERS_SHOWN]
        ]
        header, step = ("id", "prompt", "generation", "reference"), self.trainer.state.global_step
        self.trainer.board.add_table(tag_of(f"{phase}_generations"), header, lines, step)

    def predict(self, rows: Rows, score: Callable[[list[str], list[str]], dict[str, float]]) -> None:
        """Write the answers to the test data and, if each row has a reference, their scores."""
        answers = self.answer(rows)
        outcome = Outcome(with_kept(answer.as_line(bool(self.pattern)), answer.kept) for answer in answers)
        metrics: dict[str, float] = {"samples": len(answers)}
        if all(answer.reference is not None for answer in answers):
            metrics |= score(*self.texts_to_score())
            outcome.evidence = self._evidence()
        metrics = {f"predict_{name}": value for name, value in metrics.items()}
        write(self.trainer, "test", outcome, metrics)
        self.show("predict")
        self.count_unmatched("test")
        self.trainer.log(dict(metrics))
        self.trainer.save_metrics("predict", metrics)

    def _evidence(self) -> Evidence:
        rows: dict[str, list] = {
            "key": [row_key(one.prompt, one.reference) for one in self.latest],
            "id": [one.id for one in self.latest],
            "score": [int(one.is_right) for one in self.latest],
            "output": [(one.said or "")[:200] for one in self.latest],
        }
        measures: dict = {"exact_match": Share(np.array(rows["score"]))}
        return Evidence("clm", rows, "right", measures, flags={"answer_pattern": self.pattern})


def _last_words(prompt: str | list[dict]) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]
