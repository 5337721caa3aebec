"""What a chat template makes of a turn: the prompt that the model is served, and what it must write."""

import inspect
import re
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, partial
from itertools import count
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import UserError
from utils_common.data.text_files import BadRow

from .messages import REASONING, Message

DATE = datetime(2025, 1, 1)  # for templates that insert today's, which would change scores overnight
MARK = "Zq{}qZ"  # text that no template holds or changes
ASKED: list[Message] = [{"role": "user", "content": "Hello."}]
NO_THOUGHT = "<think>\n\n</think>\n\n"
RESERVED = {*inspect.signature(Tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
TAG = re.compile(r"\s*(<[^<>\s]+>|\[/?[A-Z_]+\])")


@dataclass
class Template:
    """The tokenizer's own. A fault that lies in one conversation is a `BadRow`, with no place yet."""

    tokenizer: Tokenizer
    options: dict = field(default_factory=dict)  # its own variables
    opening: str = field(init=False)  # of each answer, if the generation prompt opens a thought
    lead: str = field(init=False)  # between the generation prompt and an answer's text
    end: str = field(init=False)  # the token that ends a turn
    trailer: str | None = field(init=False)  # what follows that; None if the template has no such token

    def __post_init__(self) -> None:
        self._checked: set[str] = set()
        if taken := RESERVED.intersection(self.options):
            raise UserError(
                f"chat_template_kwargs cannot set {min(taken)}, which is no variable of a template."
            )
        try:
            prompt = self.prompt(ASKED, None)
            self.opening = NO_THOUGHT if prompt.rstrip().endswith("<think>") else ""
            whole = self.render([*ASKED, _answer(self.opening + MARK)], None)
        except BadRow as error:
            raise UserError(f"Even for a single question, {error} Give another --chat_template.") from None
        if not whole.startswith(prompt) or MARK not in whole:
            raise UserError(
                "This chat template does not write an answer after its own generation prompt, so there is "
                "nothing to learn from it. Give another with --chat_template."
            )
        self.lead, _, after = whole[len(prompt) :].partition(MARK)
        added = sorted(self.tokenizer.added_tokens_encoder, key=len, reverse=True)
        tag = TAG.match(after)
        ends = (token for token in added if token.strip() and after.lstrip().startswith(token))
        end = next(ends, tag and tag[1])
        if not (end or self.tokenizer.eos_token):
            raise UserError("Neither the chat template nor the tokenizer has a token to end an answer with.")
        self.end, self.trailer = (end, after.partition(end)[2]) if end else (self.tokenizer.eos_token, None)

    def render(self, messages: list[Message], tools: list | None, **options: Any) -> Any:
        try:
            source = _dated(self.tokenizer.get_chat_template(tools=tools))
            options = {"tokenize": False, "chat_template": source, "strftime_now": None, **options}
            options = self.options | options
            return self.tokenizer.apply_chat_template(messages, tools, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template fails: {str(error).rstrip('.')}.") from None

    def prompt(self, messages: list[Message], tools: list | None) -> str:
        return self.render(messages, tools, add_generation_prompt=True)

    def prompt_ids(self, messages: list[Message], tools: list | None) -> list[int]:
        options = {"tokenize": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        return self.render(messages, tools, add_generation_prompt=True, **options)

    def turn(self, messages: list[Message], tools: list | None) -> tuple[str, str]:
        """The last message's prompt, and its own text up to and including the token that ends it."""
        prompt, whole = self.prompt(messages[:-1], tools), self.render(messages, tools)
        before = prompt
        if not whole.startswith(before):  # Mistral's moves the system message to whichever turn is last
            before = self.render([*messages[:-1], _answer(MARK)], tools).rpartition(self.lead + MARK)[0]
        if not before or not whole.startswith(before):
            hint = ", which ends in <think>, so an answer must start with its thinking" * bool(self.opening)
            raise BadRow(f"the chat template does not write this answer after its generation prompt{hint}.")
        text = whole[len(before) :]
        return prompt, text + self.end if self.trailer is None else text.removesuffix(self.trailer)

    def ends(self) -> set[str]:
        """What a turn may end with. Some templates end a tool call with a token of its own."""
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        with suppress(BadRow):
            _, text = self.turn([*ASKED, _answer(self.opening) | {"tool_calls": [call]}], None)
            return {self.end, *(one for one in self.tokenizer.added_tokens_encoder if text.endswith(one))}
        return {self.end}

    def require_whole(self, messages: list[Message], tools: list | None) -> None:
        """Each part must show in the last text or, as old reasoning may be left out, in its own turn's."""
        parts: dict[str, tuple[int, str]] = {}
        marks = (MARK.format(number) for number in count())

        def mark(place: int, what: str) -> str:
            parts[made := next(marks)] = place, what
            return made

        marked = [_marked(message, partial(mark, place)) for place, message in enumerate(messages)]
        named = [one | {"function": one["function"] | {"name": mark(0, "the tools")}} for one in tools or ()]
        if (shape := str([message["role"] for message in messages]) + str(parts)) in self._checked:
            return
        answers = [place for place, one in enumerate(messages) if place and one["role"] == "assistant"]
        ends = answers if messages[-1]["role"] == "assistant" else [*answers, len(messages)]

        @cache
        def marks_up_to(end: int) -> set[str]:
            is_prompt, tools = end == len(messages), named or None
            text = self.prompt(marked, tools) if is_prompt else "".join(self.turn(marked[: end + 1], tools))
            return set(re.findall(MARK.format(r"\d+"), text))

        # The last text nearly always has them all, which spares a rendering for each turn.
        lacking = (made for made in parts if ends and made not in marks_up_to(ends[-1]))
        dropped = [
            parts[made][1]
            for made in lacking
            if made not in marks_up_to(ends[bisect_left(ends, parts[made][0])])
        ]
        if dropped:
            raise BadRow(
                f"the chat template drops {' and '.join(dict.fromkeys(dropped))}. "
                "Give one that keeps every part, with --chat_template."
            )
        self._checked.add(shape)


@cache
def _dated(source: str) -> str:
    """transformers lets no function into a template, so its calls for the date are replaced in its text."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(DATE.strftime(found[2])), source)


def _answer(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _marked(message: Message, mark: Callable[[str], str]) -> Message:
    """The message with a mark in the place of each of its parts."""
    role, content = message["role"], message["content"]
    made = message | {key: mark("the reasoning") for key in REASONING if message.get(key)}
    if content.strip():
        thinks = role == "assistant" and "</think>" in content
        thought = f"<think>\n{mark('the reasoning')}</think>" if thinks else ""
        made["content"] = thought + mark(f"the text of a message from the {role}")
    if "tool_calls" in message:
        made["tool_calls"] = [
            call | {"function": {"name": mark("a tool call"), "arguments": {"key": mark("a tool call")}}}
            for call in message["tool_calls"]
        ]
    return made
