"""A split's conversations as a data set: a cached table, or a stream that gives the same rows."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import datasets
from transformers import PreTrainedConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Cache, TrainingArguments, UserError, anatomy, lengths
from utils_common.batching.streams import ResumableStream, Work
from utils_common.collate import IGNORE
from utils_common.console import log, tell
from utils_common.data.cells import Row, as_number, parsed
from utils_common.data.rows import NOTE, Rows, digest
from utils_common.data.text_files import BadRow, BadRows
from utils_common.display import CAVEAT, first_few
from utils_common.task.rows import COUNT, TEXT

from ..blocks import shuffle_seed, token_features
from ..configs import choose_block_size
from ..flags import ClmDataArguments
from ..packing import UNIT
from .layouts import OPTIONS, Conversations, answer_places
from .targets import NEEDS_TEMPLATE, Chat, choose_template

LONGEST_BY_DEFAULT = 4096
QUESTION = f"{NOTE}what to generate from"  # as JSON, with a conversation's first sequence
NUMBERS = f"{NOTE}the numbers in its row"  # as JSON, for a loss that takes one of them


def make_chat(
    corpora: Mapping[str, object], tokenizer: Tokenizer, data_args: ClmDataArguments, args: TrainingArguments
) -> Chat | None:
    """None if the run has only plain text."""
    chats = {split: corpus for split, corpus in corpora.items() if isinstance(corpus, Conversations)}
    choose_template(tokenizer, data_args.chat_template, will_train="train" in chats)
    if "train" in chats:  # by its content, wherever it came from
        args.provenance.task["chat template"] = digest(tokenizer.chat_template)
    if not chats:
        return None
    if not tokenizer.chat_template and any(corpus.layout.prompt is None for corpus in chats.values()):
        raise UserError(NEEDS_TEMPLATE)
    if not tokenizer.chat_template:
        log.info("With no chat template, a row is its prompt, its completion and end-of-text.")
    if not isinstance(options := parsed(data_args.chat_template_kwargs or {}), dict):
        raise UserError("--chat_template_kwargs takes a JSON object, such as '{\"enable_thinking\": false}'.")
    if idle := _unknown_to(tokenizer, options):
        raise UserError(
            f"--chat_template_kwargs would do nothing: the chat template has no {first_few(idle)}."
        )
    for corpus in chats.values():
        if idle := _unknown_to(tokenizer, corpus.template_keys):
            log.info(
                f"{corpus.source.name}: keys that the chat template does not use: {first_few(idle, 100)}"
            )
    return Chat(tokenizer, bool(tokenizer.chat_template), data_args.train_on_inputs, options)


def _unknown_to(tokenizer: Tokenizer, names: Iterable[str]) -> list[str]:
    """The names that no expression of the chat template has."""
    sources = tokenizer.chat_template or ""
    source = "".join(sources.values()) if isinstance(sources, dict) else sources
    words = set(re.findall(r"\w+", " ".join(re.findall(r"\{[{%].*?[%}]\}", source, re.DOTALL))))
    return [name for name in names if name not in words]


def make_chat_rows(
    split: str,
    corpus: Conversations,
    edit: Callable[[dict], dict],
    chat: Chat,
    config: PreTrainedConfig,
    data_args: ClmDataArguments,
    args: TrainingArguments,
    cache: Cache,
) -> Rows:
    """`edit` gets each row before it is rendered."""
    size = choose_block_size(data_args, config, usual=LONGEST_BY_DEFAULT)
    if split != "test":
        lengths.note(chat.tokenizer, block_size=size)
    generates = split == "test" or (split != "train" and data_args.predict_with_generate)
    encoder = _Encoder(
        corpus, edit, chat, size, anatomy.position_limit(config), generates, data_args.answer_pattern
    )
    if data_args.streaming and split != "test":
        return ResumableStream(encoder.logged, shuffle_seed(split, args))
    notes = {UNIT: COUNT, NUMBERS: TEXT} | ({QUESTION: TEXT} if generates else {})
    features = datasets.Features(token_features(chat.tokenizer) | {"rows": COUNT} | notes)
    table = cache.rows(_encoded, features, encoder=encoder)
    if not len(table):
        raise UserError(f"The {split} part of {corpus.source.name} has no good rows.")
    if split != "test":
        log.info(f"{split}: {len(table):,} sequences of up to {size} tokens")
    return table


def _encoded(notes: list[str], encoder: "_Encoder") -> Iterator[dict]:
    return (row for work in encoder.works(notes) for row in work())


@dataclass
class _Encoder:
    corpus: Conversations
    edit: Callable[[dict], dict]
    chat: Chat
    size: int
    positions: int | None
    generates: bool
    pattern: str | None

    def logged(self) -> Iterator[Work]:
        """A stream tells what it has lost when it stops, as it may never be read to its end."""
        notes: list[str] = []
        try:
            yield from self.works(notes)
        finally:
            for note in notes:
                tell(note)

    def works(self, notes: list[str]) -> Iterator[Work]:
        bad_rows, lost = BadRows(self.corpus.skip_bad_rows), Counter[str]()

        def encode(row: Row) -> list[dict]:
            with bad_rows:
                return self._sequences(row, lost)
            return []

        try:
            yield from (partial(encode, row) for row in self.corpus.rows(BadRows(self.corpus.skip_bad_rows)))
        finally:
            notes += bad_rows.summary()
            if lost["rows"]:
                notes.append(
                    f"{CAVEAT}{self.corpus.source.name}: {lost['rows']:,} rows are cut to {self.size} tokens "
                    f"(--block_size), and lose {lost['targets']:,} targets."
                )

    def _sequences(self, row: Row, lost: Counter[str]) -> list[dict]:
        cells = self.edit(row.cells)
        chat = self.chat.with_options(cells.get(OPTIONS))
        try:
            question = (
                self._question(cells, chat) | {"kept": row.kept, "number": row.number}
                if self.generates
                else None
            )
            if question and self.corpus.is_test:
                return [{"input_ids": question["ids"], QUESTION: json.dumps(question)}]
            whole = chat.encode(cells["messages"], cells["tools"])
        except BadRow as error:
            raise BadRow(f"{row.place}: {error}") from None
        kept: list[dict] = [{name: values[: self.size] for name, values in one.items()} for one in whole]
        kept = [sequence for sequence in kept if _targets(sequence)]
        if not kept:
            raise row.bad(f"no answer is left within its first {self.size} tokens (--block_size)")
        if missing := sum(len(_targets(one)) for one in whole) - sum(len(_targets(one)) for one in kept):
            lost.update(rows=1, targets=missing)
        numbers = {name: as_number(one) for name, one in cells.items() if isinstance(one, str | int | float)}
        note = json.dumps({name: number for name, number in numbers.items() if number is not None})
        for sequence in kept:
            sequence |= {"rows": int(sequence is kept[0]), UNIT: row.number, NUMBERS: note}
            sequence |= {QUESTION: json.dumps(question) if sequence is kept[0] else ""} if question else {}
        return kept

    def _question(self, cells: dict, chat: Chat) -> dict:
        """The conversation up to its last answer, which is the reference."""
        messages, tools, reference = cells["messages"], cells["tools"], None
        answers = answer_places(messages)
        if answers and (answers[-1] == len(messages) - 1 or not self.corpus.is_test):
            messages, answer = messages[: answers[-1]], messages[answers[-1]]
            reference = answer["content"] if answer["content"].strip() else None
            if "tool_calls" in answer and chat.template:
                reference = chat.as_generated(chat.template.turn([*messages, answer], tools)[1])
        if (
            self.pattern
            and reference is not None
            and matched(self.pattern, chat.answer_in(reference)) is None
        ):
            raise BadRow(f"its answer, which ends in {reference[-40:]!r}, does not match --answer_pattern.")
        ids = chat.prompt_ids(messages, tools)
        if self.positions and len(ids) >= self.positions:
            raise BadRow(f"the prompt has {len(ids):,} tokens, and fills all {self.positions:,} positions.")
        prompt = messages[0]["content"] if len(messages) == 1 else messages
        return {"id": cells["id"], "prompt": prompt, "reference": reference, "ids": ids}


def matched(pattern: str | None, text: str) -> str | None:
    """The pattern's last match, or that match's group. With no pattern, the whole text."""
    if not pattern:
        return text
    found = [match for match in re.finditer(pattern, text) if match[0]]
    answer = next((group for group in found[-1].groups() if group is not None), found[-1][0]) if found else ""
    return answer.strip() or None


def _targets(sequence: dict) -> list[int]:
    return [label for label in sequence["labels"][1:] if label != IGNORE]


def with_numbers(row: dict, names: Collection[str]) -> dict:
    """Give each token of a conversation those of its row's numbers that are named and not there yet."""
    row = dict(row)
    numbers = json.loads(row.pop(NUMBERS))
    for name in set(names) - row.keys():
        if name not in numbers:
            raise UserError(f"The loss takes {name!r}, and conversation {row[UNIT] + 1} has no number there.")
        row[name] = [numbers[name]] * len(row["input_ids"])
    return row
