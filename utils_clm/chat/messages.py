"""A cell that holds turns or tools, in OpenAI's or ShareGPT's form, as chat templates want them."""

import json
import re
from collections.abc import Mapping

from utils_common.data import marks
from utils_common.data.cells import Row, is_blank, parsed

Message = dict

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
WRITTEN_TURNS = re.compile(rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.S)
REASONING = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")
TurnMarks = Mapping[str, list[marks.Mark]]


def holds_turns(value: object) -> bool:
    """Also a list that is broken, which must be a bad row and never pass for text."""
    if isinstance(value, str):
        return bool(WRITTEN_TURNS.match(value) and re.search(r"""["'](content|value)["']\s*:""", value))
    if isinstance(value, dict):  # a single turn
        return "role" in value or "from" in value
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def opens_with_answer(value: object) -> bool:
    first = next(iter(turns), None) if isinstance(turns := parsed(value), list) else turns
    return (
        isinstance(first, dict)
        and ROLES.get(str(first.get("role", first.get("from"))).lower()) == "assistant"
    )


def came_through_arrow(value: object) -> bool:
    """Whether a cell has a null that nobody writes: as a tool's parameter, or as a user's tool calls."""
    if isinstance(value, list):
        return any(map(came_through_arrow, value))
    if not isinstance(value, dict):
        return False
    if isinstance(schemas := value.get("properties"), dict) and None in schemas.values():
        return True
    if value.get("role") == "user":
        return value.get("tool_calls", ()) is None
    return any(came_through_arrow(part) for part in value.values() if isinstance(part, list | dict))


def without_nulls(value: object) -> object:
    """Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return [without_nulls(part) for part in value] if isinstance(value, list) else value


def read_messages(row: Row, column: str, watched: TurnMarks) -> list[Message]:
    """A turn that one of the `watched` marks takes out of the training gets the `weight` 0."""
    turns = parsed(row.cells.get(column))
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise row.bad(f"{column!r} should be a list of messages, each with a role and a content")
    return [_message(row, turn, watched) for turn in turns]


def _message(row: Row, turn: dict, watched: TurnMarks) -> Message:
    if turn.keys().isdisjoint(("content", "value", "tool_calls", "function_call")):
        raise row.bad(f"a message needs a `content`, and this one has {', '.join(map(str, turn))[:100]}")
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker = str(turn.pop("role", turn.pop("from", ""))).strip().lower()
    if speaker not in ROLES:
        raise row.bad(f"the role {speaker[:40]!r} is none of system, user, assistant and tool")
    content = turn.pop("content", turn.pop("value", ""))
    calls = turn.pop("tool_calls", turn.pop("function_call", []))
    if speaker == "function_call":
        content, calls = "", content
    if ROLES[speaker] == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": ROLES[speaker], "content": text_of(row, content, watched)}
    message |= {key: value for key, value in turn.items() if key not in watched and key != "weight"}
    if found := marks.find(turn, watched):
        name, mark = found
        if mark.effect == marks.REFUSE:
            raise row.bad(
                f"a message's {name} is {str(turn[name])[:20]!r}, and {mark.meaning}. If that key means "
                f"something else, add --ignore_marks {name}"
            )
        message["weight"] = 0
    if calls := _listed(calls):
        message["tool_calls"] = [_call(row, call) for call in calls]
    return message


def _are_parts(content: object) -> bool:
    """A tool's result may be any other list of objects."""
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def text_of(row: Row, content: object, watched: TurnMarks) -> str:
    """A message's content, which is a text or a list of parts."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return Row(row.place, {"content": content}).text("content", may_be_blank=True)
    texts = []
    for part in ({key: value for key, value in one.items() if value is not None} for one in content):
        if (kind := part.get("type", "text")) not in TEXT_PARTS:
            raise row.bad(f"a message has a part of the type {kind!r}, and only text is supported")
        if found := marks.find(part, watched):
            raise row.bad(f"a part of a message has its own {found[0]!r}, which is not supported")
        key = next((key for key in ("text", "value", "content") if key in part), "text")
        texts.append(Row(row.place, part).text(key, may_be_blank=True))
    return "".join(texts)


def _listed(value: object) -> list:
    value = parsed(value)
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def _function(row: Row, item: object, what: str) -> dict:
    """With or without OpenAI's wrapping."""
    wrapped = item if isinstance(item, dict) and "function" in item else {"function": item}
    if not isinstance(wrapped["function"], dict) or not isinstance(wrapped["function"].get("name"), str):
        raise row.bad(f"{what} should be an object with a name")
    return {"type": "function", **wrapped}


def _call(row: Row, call: object) -> dict:
    wrapped = _function(row, call, "a tool call")
    arguments = parsed(wrapped["function"].get("arguments") or {})
    if not isinstance(arguments, dict):
        raise row.bad("a tool call's arguments should be a JSON object")
    return wrapped | {"function": wrapped["function"] | {"arguments": arguments}}


def read_tools(row: Row) -> list[dict] | None:
    tools = _listed(row.cells.get("tools") or row.cells.get("functions"))
    return [_function(row, tool, "a tool") for tool in tools] or None
