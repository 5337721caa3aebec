"""Which columns of a table hold its conversations, and the conversation of each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from utils_common import UserError
from utils_common.console import log
from utils_common.data.cells import Row, column_key, is_blank, parsed
from utils_common.data.sources import Source
from utils_common.data.splits import row_key
from utils_common.data.text_files import BadRows

from ..flags import ClmDataArguments
from .messages import Message, holds_turns, read_messages, read_tools, without_nulls

TURN_COLUMNS = {"messages": "OpenAI's messages", "conversations": "ShareGPT's conversations"}
PAIRS = {"prompt": "completion", "instruction": "output"}
COMPLETIONS = ("completion", "output", "response", "answer")
INPUTS = ("input", "context")  # what an instruction is about, in Alpaca and in Dolly
MEDIA = ("image", "images", "audio", "video")
COLUMNS = (*TURN_COLUMNS, *PAIRS, *PAIRS.values(), "input", "system", "tools")
NAME_THEM = "For prompts and answers, give --prompt_column_name and --completion_column_name."


@dataclass(frozen=True)
class ChatLayout:
    prompt: str | None  # None where one column holds whole conversations
    completion: str | None  # None where there are only prompts

    def __str__(self) -> str:
        if self.prompt is None:
            return TURN_COLUMNS.get(str(self.completion), f"messages in {self.completion}")
        if self.prompt == "instruction":
            return f"Alpaca's instruction, with any input or context; completion: {self.completion or 'none'}"
        return f"prompt: {self.prompt}; completion: {self.completion or 'none'}"


def find_layout(
    row: Row, data_args: ClmDataArguments, text_column: str | None, is_test: bool
) -> ChatLayout | None:
    """None for plain text. `text_column` is the one that plain text would be taken from."""
    if data_args.prompt_column_name or data_args.completion_column_name:
        layout = _named_layout(row, data_args, is_test)
    elif data_args.text_column_name and text_column:
        layout = None
    else:
        layout = _usual_layout(row, text_column, is_test)
    if layout is None and is_test and text_column:
        layout = ChatLayout(text_column, None)
    if layout and layout.prompt not in (None, "instruction"):
        for name in set(INPUTS).intersection(row.cells) - {layout.prompt, layout.completion}:
            log.warning(f"The column {name!r} is not a part of the prompt. To join it, change edit_chat.")
    return layout


def _columns_of(row: Row) -> str:
    return f"{row.place}: the columns are {', '.join(name[:40] for name in row.cells)}"


def _named_layout(row: Row, data_args: ClmDataArguments, is_test: bool) -> ChatLayout:
    prompt = column_key(data_args.prompt_column_name or "")
    completion = column_key(data_args.completion_column_name or "")
    if not prompt and holds_turns(row.cells.get(completion)):
        return ChatLayout(None, completion)
    prompt = prompt or next((name for name in PAIRS if name in row.cells), "prompt")
    completion = completion or PAIRS.get(prompt, "completion")
    for name in [prompt] if is_test else [prompt, completion]:
        if name not in row.cells:
            raise UserError(f"{_columns_of(row)}, and none is called {name!r}. {NAME_THEM}")
    return ChatLayout(prompt, completion if completion in row.cells else None)


def _usual_layout(row: Row, text_column: str | None, is_test: bool) -> ChatLayout | None:
    cells = row.cells
    options = (name for name in cells if name in (*TURN_COLUMNS, text_column))
    turns = next((name for name in options if holds_turns(cells[name])), None)
    beside = turns or next((name for name in COMPLETIONS if name in cells), None)
    if text_column and beside and beside != text_column:
        choice = f"For the conversations, give --completion_column_name {turns}." if turns else NAME_THEM
        raise UserError(
            f"{_columns_of(row)}. {choice} For {text_column!r} as plain text, give --text_column_name."
        )
    # A bad first row must not hide the layout.
    broken = next((name for name in TURN_COLUMNS if name in cells and name != text_column), None)
    if turns or broken:
        return ChatLayout(None, turns or broken)
    for prompt, completion in PAIRS.items():
        if prompt in cells and (completion in cells or is_test):
            return ChatLayout(prompt, completion if completion in cells else None)
    return None


@dataclass(frozen=True)
class Conversations:
    """A split's rows, each with `messages`, `tools` and `id` beside the file's other columns."""

    source: Source
    layout: ChatLayout
    skip_bad_rows: bool
    is_test: bool  # then a row needs no answer
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int | None:
        return None if self.stop is None else self.stop - self.start

    def __str__(self) -> str:
        return f"rows ({self.layout})"

    def survey(self, bad_rows: BadRows) -> dict[str, object]:
        return {"stop": sum(1 for _ in self.rows(bad_rows))}

    def row_keys(self) -> Iterator[str]:
        for row in self.rows(BadRows(self.skip_bad_rows)):
            messages = row.cells["messages"]
            yield row_key(*((one["role"], one["content"], one.get("tool_calls")) for one in messages))

    def rows(self, bad_rows: BadRows) -> Iterator[Row]:
        return islice(self._good_rows(bad_rows), self.start, self.stop)

    def _good_rows(self, bad_rows: BadRows) -> Iterator[Row]:
        known = [*COLUMNS, str(self.layout.prompt), str(self.layout.completion)]
        for row in self.source.rows(known, bad_rows):
            if self.source.is_arrow:
                row.cells = {name: without_nulls(value) for name, value in row.cells.items()}
            with bad_rows:
                if media := next((name for name in MEDIA if row.cells.get(name)), None):
                    raise row.bad(f"it has an {media!r} column, and only text is supported")
                row.cells |= {"messages": self._messages(row), "tools": read_tools(row), "id": row.id_in()}
                yield row

    def _messages(self, row: Row) -> list[Message]:
        prompt, completion = self.layout.prompt, self.layout.completion
        if prompt is None:
            messages = read_messages(row, str(completion))
        else:
            asked, said = _prompt(row, prompt), self._completion(row, completion)
            # Preference data often has the whole conversation, prompt and all, as its completion.
            is_whole = asked[-1]["content"] in (one["content"] for one in said[:-1] if one["role"] == "user")
            messages = said if is_whole else [*asked, *said]
        if not is_blank(row.cells.get("system")) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": row.text("system")})
        if not self.is_test and any(one["role"] == "user" and not one["content"].strip() for one in messages):
            raise row.bad("a user's message is empty")
        answers = [messages[place] for place in answer_places(messages)]
        is_answered = answers and all(one["content"].strip() or "tool_calls" in one for one in answers)
        if not self.is_test and not is_answered:
            raise row.bad("an answer is empty" if answers else "this conversation has no answer")
        return messages

    def _completion(self, row: Row, column: str | None) -> list[Message]:
        if column is None or (self.is_test and is_blank(row.cells.get(column))):
            return []
        if holds_turns(row.cells.get(column)):
            return read_messages(row, column)
        return [{"role": "assistant", "content": row.text(column)}]


def _prompt(row: Row, column: str) -> list[Message]:
    if holds_turns(row.cells.get(column)):
        return [message | {"weight": 0} for message in read_messages(row, column)]
    text, earlier = row.text(column), []
    if column == "instruction":
        text = "\n\n".join([text, *(row.text(name) for name in INPUTS if not is_blank(row.cells.get(name)))])
        history = parsed(row.cells.get("history") or [])
        if not isinstance(history, list) or any(not isinstance(it, list) or len(it) != 2 for it in history):
            raise row.bad("'history' should be a list of pairs of an instruction and an answer")
        for question, answer in history:
            earlier.append({"role": "user", "content": str(question)})
            earlier.append({"role": "assistant", "content": str(answer)})
    return [*earlier, {"role": "user", "content": text}]


def answer_places(messages: list[Message]) -> list[int]:
    """The turns that are trained on. A greeting that opens a conversation follows no prompt."""
    return [n for n, one in enumerate(messages) if n and one["role"] == "assistant" and one.get("weight", 1)]
