"""Which columns of a table hold its conversations, and the conversation of each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from utils_common import UserError
from utils_common.console import log
from utils_common.data import marks
from utils_common.data.account import Account
from utils_common.data.cells import Row, column_key, is_blank, parsed
from utils_common.data.sources import Source
from utils_common.data.splits import row_key
from utils_common.data.text_files import BadRows

from ..corpus import Record
from ..flags import ClmDataArguments
from .messages import (
    Message,
    TurnMarks,
    came_through_arrow,
    holds_turns,
    opens_with_answer,
    read_messages,
    read_tools,
    text_of,
    without_nulls,
)

TURN_COLUMNS = {"messages": "OpenAI's messages", "conversations": "ShareGPT's conversations"}
PAIRS = {"prompt": "completion", "instruction": "output"}
PROMPTS = (*PAIRS, *TURN_COLUMNS, "question")
COMPLETIONS = ("completion", "output", "response", "answer")
INPUTS = ("input", "context")  # what an instruction is about, in Alpaca and in Dolly
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
OPTIONS = "chat_template_kwargs"
COLUMNS = (*TURN_COLUMNS, *PAIRS, *PAIRS.values(), "input", *SYSTEM, "tools")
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
    elif {"chosen", "rejected"} <= row.cells.keys():
        is_dialogue = holds_turns(row.cells["chosen"]) or not row.cells.keys().isdisjoint(PROMPTS)
        other = " (or messages, for that column)" * ("messages" in row.cells)
        raise UserError(
            f"{_columns_of(row)}. These are pairs of a better and a worse answer, and this script does not "
            f"learn from preferences. To train on the chosen answers, add "
            f"--{'completion' if is_dialogue else 'text'}_column_name chosen{other}."
        )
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
    usual = next((name for name in PROMPTS if name != completion and name in row.cells), None)
    if (
        not prompt
        and holds_turns(cell := row.cells.get(completion))
        and not (usual and opens_with_answer(cell))
    ):
        return ChatLayout(None, completion)
    prompt = prompt or usual or "prompt"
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
    template_keys: Sequence[str] = ()  # of messages and options, which only a template may have a use for

    @property
    def size(self) -> int | None:
        return None if self.stop is None else self.stop - self.start

    def __str__(self) -> str:
        return f"rows ({self.layout})"

    def survey(self, account: Account) -> dict[str, object]:
        count, keys = 0, set[str]()
        for row in islice(self._good_rows(account), self.start, self.stop):
            count += 1
            keys.update(*row.cells["messages"], row.cells[OPTIONS])
        return {"stop": count, "template_keys": sorted(keys - {"role", "content", "weight", "tool_calls"})}

    def row_keys(self) -> Iterator[str]:
        return (str(record.key) for record in self.records())

    def records(self) -> Iterator[Record]:
        for row in self.rows(BadRows(self.skip_bad_rows)):
            key = row_key(
                *((one["role"], one["content"], one.get("tool_calls")) for one in row.cells["messages"])
            )
            yield Record(row.number, key, {"id": row.cells["id"], "line": row.line_or_place}, row.kept)

    def rows(self, bad_rows: BadRows) -> Iterator[Row]:
        return islice(self._good_rows(Account(self.source, bad_rows)), self.start, self.stop)

    @cached_property
    def _turn_marks(self) -> TurnMarks:
        return marks.known(marks.TURN, but=self.source.layout.ignored_marks)

    def _good_rows(self, account: Account) -> Iterator[Row]:
        prompt, completion = self.layout.prompt, self.layout.completion
        id_column = self.source.layout.id_key
        used = [prompt, completion, id_column, *SYSTEM, *TOOLS, OPTIONS]
        used += [*INPUTS, "history"] if prompt == "instruction" else []
        rows = self.source.rows([*COLUMNS, str(prompt), str(completion)], account.bad_rows)
        for row in account.rows(rows, used, marks.CONVERSATION):
            nested = [name for name, one in row.cells.items() if name in TOOLS or holds_turns(one)]
            cells = row.cells | {name: parsed(row.cells[name]) for name in nested}
            if self.source.is_arrow or came_through_arrow([cells[name] for name in nested]):
                row.cells = {name: without_nulls(value) for name, value in cells.items()}
                account.events[
                    "rows have nulls as Arrow adds them, and lose all their nulls"
                ] += not self.source.is_arrow
            with account.bad_rows:
                own = {"messages": self._messages(row, account), "tools": read_tools(row)}
                if not isinstance(options := parsed(row.cells.get(OPTIONS) or {}), dict):
                    raise row.bad(f"{OPTIONS!r} should be a JSON object")
                row.cells |= own | {"id": row.id_in(id_column), OPTIONS: without_nulls(options)}
                yield row

    def _messages(self, row: Row, account: Account) -> list[Message]:
        prompt, completion, watched = self.layout.prompt, self.layout.completion, self._turn_marks
        if prompt is None:
            messages = read_messages(row, str(completion), watched)
        else:
            asked, said = _prompt(row, prompt, watched), self._completion(row, completion)
            # Preference data often has the whole conversation, prompt and all, as its completion.
            is_whole = asked[-1]["content"] in (one["content"] for one in said[:-1] if one["role"] == "user")
            messages = said if is_whole else [*asked, *said]
        for name in (name for name in SYSTEM if name not in (prompt, completion) and name in row.cells):
            if not (system := text_of(row, row.cells[name], watched)).strip():
                continue
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"].strip() != system.strip():
                account.events[f"rows have another system message, so their {name!r} is not used"] += 1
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
            return read_messages(row, column, self._turn_marks)
        return [{"role": "assistant", "content": row.text(column)}]


def _prompt(row: Row, column: str, watched: TurnMarks) -> list[Message]:
    if holds_turns(row.cells.get(column)):
        return [message | {"weight": 0} for message in read_messages(row, column, watched)]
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
