"""From a conversation to tokens, with labels on what the model must write."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import UserError
from utils_common.collate import IGNORE
from utils_common.console import log
from utils_common.data.text_files import BadRow, open_text
from utils_common.training.generation import decode_answer

from ..packing import special_tokens
from .layouts import answer_places
from .messages import Message
from .templates import ASKED, Template

MOST_KEPT = 64  # of the chats for other options
FEWEST_TO_APPEND = 4  # turns; with fewer, whole prompts cost no more
LEARNT_END = 0.01  # a chat model ends a finished answer far more surely, and a base model far less


@dataclass
class Chat:
    """With no template, a row is a prompt, a completion and end-of-text."""

    tokenizer: Tokenizer
    has_template: bool
    train_on_inputs: bool
    options: dict = field(default_factory=dict)  # for the template

    def __post_init__(self) -> None:
        self.template = Template(self.tokenizer, self.options) if self.has_template else None
        if self.template is None and self.tokenizer.eos_token is None:
            raise UserError("The tokenizer has no end-of-text token to end a completion with.")
        self.opening = special_tokens(self.tokenizer, rows_are_documents=False)[0]
        self._others: dict[str, Chat] = {}

    def with_options(self, options: dict | None) -> "Chat":
        """The chat for a row that has template options of its own. They come before the flag's."""
        if not options:
            return self
        if (key := json.dumps(options, default=str)) not in self._others:
            self._others = dict(list(self._others.items())[-MOST_KEPT:])
            self._others[key] = replace(self, options=self.options | options)
        return self._others[key]

    def encode(self, messages: list[Message], tools: list | None = None) -> list[dict[str, list]]:
        """`input_ids` and `labels`: one sequence, or more if the template rewrites earlier turns."""
        if self.template is not None:
            self.template.require_whole(messages, tools)
            with suppress(BadRow):  # a template may object to a part of a conversation that it takes whole
                if sequence := self._appended(messages, tools):
                    return [sequence]
        sequences: list[dict[str, list]] = []
        for prompt, answer in self._turns(messages, tools):
            ids, labels = prompt + answer, [IGNORE] * len(prompt) + answer
            known = sequences[-1]["input_ids"] if sequences else []
            shared = len(os.path.commonprefix([known, prompt]))
            if self.train_on_inputs:
                labels[shared:] = ids[shared:]
            # A turn that only extends the last sequence takes its place.
            if sequences and shared == len(known):
                labels[:shared] = sequences.pop()["labels"]
            sequences.append({"input_ids": ids, "labels": labels})
        return sequences

    def _turns(self, messages: list[Message], tools: list | None) -> Iterator[tuple[list[int], list[int]]]:
        places = answer_places(messages)
        if self.template is None:
            ids = self._plain_prompt(messages, tools)
            text, end = messages[0]["content"], self.tokenizer.eos_token
            for place in places:
                yield ids, self._continuation(text, messages[place]["content"].removesuffix(end) + end)
            return
        for place in places:
            yield self._turn(messages[: place + 1], tools, is_last=place == len(messages) - 1)

    def _turn(
        self, messages: list[Message], tools: list | None, is_last: bool
    ) -> tuple[list[int], list[int]]:
        """The ids of the last message's prompt, and its own."""
        assert self.template is not None
        prompt, answer = self.template.turn(messages, tools)
        if self.train_on_inputs and is_last:
            answer += self.template.trailer or ""
        return self.template.prompt_ids(messages[:-1], tools), self._continuation(prompt, answer)

    def _appended(self, messages: list[Message], tools: list | None) -> dict[str, list] | None:
        """A long conversation's one sequence, in a time that grows only as its length does.

        Each exchange is rendered after the first one alone. None unless that adds up to the real last turn.
        """
        if len(places := answer_places(messages)) < FEWEST_TO_APPEND:
            return None
        start = messages[: places[0] + 1]
        prompt, answer = self._turn(start, tools, is_last=False)
        first, ids, labels = prompt + answer, prompt + answer, [IGNORE] * len(prompt) + answer
        for before, place in pairwise(places):
            is_last = place == len(messages) - 1
            prompt, answer = self._turn(start + messages[before + 1 : place + 1], tools, is_last)
            if prompt[: len(first)] != first:
                return None
            ids += prompt[len(first) :] + answer
            labels += [IGNORE] * (len(prompt) - len(first)) + answer
        prompt, real = self._turn(messages[: places[-1] + 1], tools, is_last)
        if real != answer or prompt + real != ids:
            return None
        return {"input_ids": ids, "labels": list(ids) if self.train_on_inputs else labels}

    def prompt_ids(self, messages: list[Message], tools: list | None) -> list[int]:
        if self.template is None:
            return self._plain_prompt(messages, tools)
        self.template.require_whole(messages, tools)
        return self.template.prompt_ids(messages, tools)

    def _plain_prompt(self, messages: list[Message], tools: list | None) -> list[int]:
        roles = [message["role"] for message in messages]
        if tools or roles not in (["user"], ["user", "assistant"]) or "tool_calls" in messages[-1]:
            raise UserError(NEEDS_TEMPLATE)
        ids = self._ids(messages[0]["content"])
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _continuation(self, prompt: str, answer: str) -> list[int]:
        """The prompt keeps the tokens that it is served with. A token that straddles its end is split."""
        # After a special token, so that a tokenizer puts no space in front, as it does at a text's start.
        for before in (prompt, self.tokenizer.eos_token or "", ""):
            start, whole = self._ids(before), self._ids(before + answer)
            if whole[: len(start)] == start:
                break
        return whole[len(start) :]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def as_text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def as_generated(self, text: str) -> str:
        """A turn's text, as it would come out of generation."""
        return decode_answer(self.tokenizer, self._ids(text), self.stop_ids)[0]

    def answer_in(self, text: str) -> str:
        """What is scored of a text: neither its thinking, nor what the template puts first."""
        lead = self.as_generated(self.template.lead) if self.template else ""
        return text.rpartition("</think>")[2].lstrip("\n") if "</think>" in text else text.removeprefix(lead)

    @cached_property
    def stop_ids(self) -> list[int]:
        ends = self.template.ends() if self.template else {self.tokenizer.eos_token}
        return sorted(ids[0] for end in ends if len(ids := self._ids(end)) == 1)

    @torch.no_grad()
    def unlearnt_tokens(self, model: PreTrainedModel) -> list[int]:
        """The template's tokens, unless the model already ends a turn as the template does."""
        if self.template is None:
            return []
        answer = {"role": "assistant", "content": f"{self.template.opening}Hello! How can I help you today?"}
        prompt, text = self.template.turn([*ASKED, answer], None)
        *ids, end = self._ids(prompt + text)
        logits = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, -1]
        if logits.softmax(-1)[end] > LEARNT_END:
            return []
        used = str(self.tokenizer.chat_template) + prompt + text
        added = self.tokenizer.added_tokens_encoder
        return [number for token, number in added.items() if token.strip() and token in used]


NEEDS_TEMPLATE = (
    "Conversations, system messages and tools need a chat template, and this run has none. Give an "
    "instruct model, a tokenizer that has one (--tokenizer_name), or a Jinja file (--chat_template)."
)


def choose_template(tokenizer: Tokenizer, choice: str | None, will_train: bool) -> None:
    """Give the tokenizer the template of --chat_template. It is saved with the model."""
    if choice in ("none", "None"):
        tokenizer.chat_template = None
    elif choice is not None:
        with open_text(Path(choice).expanduser(), "utf-8-sig") as file:
            tokenizer.chat_template = file.read()
    if tokenizer.chat_template and will_train:
        end = Template(tokenizer).end
        if len(tokenizer.encode(end, add_special_tokens=False)) > 1:  # a model can only stop at a whole token
            tokenizer.add_tokens([end], special_tokens=True)
            log.info(f"The template ends a turn with {end}, which is added to the tokenizer.")
