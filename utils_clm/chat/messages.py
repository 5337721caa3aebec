"""A cell that holds turns or tools, in OpenAI's or ShareGPT's form, as chat templates want them."""

import json
import re

from utils_common.data.cells import Row, as_number, is_blank, parsed

Message = dict

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
WRITTEN_TURNS = re.compile(rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.S)
REASONING = ("reasoning_content", "reasoning", "thinking")


def holds_turns(value: object) -> bool:
    """Also a list that is broken, which must be a bad row and never pass for text."""
    if isinstance(value, str):
        return bool(WRITTEN_TURNS.match(value) and re.search(r"""["'](content|value)["']\s*:""", value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def without_nulls(value: object) -> object:
    """Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return [without_nulls(part) for part in value] if isinstance(value, list) else value


def read_messages(row: Row, column: str) -> list[Message]:
    turns = parsed(row.cells.get(column))
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise row.bad(f"{column!r} should be a list of messages, each with a role and a content")
    return [_message(row, turn) for turn in turns]


def _message(row: Row, turn: dict) -> Message:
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
    if "weight" in turn:
        if (weight := as_number(turn["weight"])) not in (0, 1):
            raise row.bad(f"a message's weight should be 0 or 1, not {turn['weight']!r}")
        turn["weight"] = weight
    message = {"role": ROLES[speaker], "content": _text(row, content), **turn}
    if calls := _listed(calls):
        message["tool_calls"] = [_call(row, call) for call in calls]
    return message


def _are_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _text(row: Row, content: object) -> str:
    if isinstance(content, list) and _are_parts(content):
        if other := next((part["type"] for part in content if part["type"] != "text"), None):
            raise row.bad(f"a message has a part of the type {other!r}, and only text is supported")
        content = "".join(Row(row.place, part).text("text", may_be_blank=True) for part in content)
    return Row(row.place, {"content": content}).text("content", may_be_blank=True)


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
