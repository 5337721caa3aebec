"""A JSON or YAML file that stands for flags."""

import argparse
import json
from collections import Counter
from pathlib import Path

import yaml
from transformers.hf_argparser import string_to_bool

from .errors import UserError
from .usage import describe_unknown, is_harmless

MAX_BYTES, MAX_NESTING, MAX_ALIASES = 1_000_000, 10, 20
TOO_LARGE = f"it may hold {MAX_BYTES:,} bytes, also with its aliases written out."
TOO_DEEP = f"it may be nested {MAX_NESTING} levels deep."


def read_settings(path: Path, actions: dict[str, argparse.Action]) -> dict[str, object]:
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise UserError("The first word must be a flag, or a .json or .yaml file of settings.")
    try:
        settings = _parse(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    except yaml.YAMLError as error:  # its message quotes the line, which may hold a token
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{place}: this is not valid YAML.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must map flag names to values.")
    if unknown := [str(name) for name in settings if name not in actions]:
        raise UserError("\n".join(f"{path}: {describe_unknown(one, 'setting ', actions)}" for one in unknown))
    for name, value in settings.items():
        try:
            settings[name] = _as_flag_value(actions[name], value)
        except (ValueError, TypeError, argparse.ArgumentTypeError):
            shown = repr(value) if is_harmless(str(value)) else "what is given"
            raise UserError(f"{path}: {shown} is not a value that {name} takes.") from None
    return settings


def _parse(path: Path) -> object:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UserError(TOO_LARGE)
    if path.suffix.lower() == ".json":
        try:
            settings = json.loads(data, object_pairs_hook=_without_repeats)
        except RecursionError:
            raise UserError(TOO_DEEP) from None
    else:
        _check_yaml(data)
        settings = yaml.safe_load(data)
        if isinstance(top := yaml.compose(data, yaml.SafeLoader), yaml.MappingNode):
            _without_repeats([(str(key.value), None) for key, _ in top.value])
    _written_size(settings, depth=0)
    return settings


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for name, times in Counter(name for name, _ in pairs).items():
        if times > 1:
            raise UserError(f"it gives {name if is_harmless(name) else 'a setting'} {times} times.")
    return dict(pairs)


def _check_yaml(data: bytes) -> None:
    """Before it is built, because merged aliases multiply while it is."""
    depth = aliases = 0
    for event in yaml.parse(data):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_NESTING or aliases > MAX_ALIASES:
            raise UserError(TOO_DEEP if depth > MAX_NESTING else f"it may have {MAX_ALIASES} aliases.")


def _written_size(value: object, depth: int) -> int:
    if not isinstance(value, dict | list):
        return len(str(value)) + 1
    if depth >= MAX_NESTING:
        raise UserError(TOO_DEEP)
    size = 1
    for part in value.values() if isinstance(value, dict) else value:
        if (size := size + _written_size(part, depth + 1)) > MAX_BYTES:
            raise UserError(TOO_LARGE)
    return size


def _as_flag_value(action: argparse.Action, value: object) -> object:
    """Read a setting as its flag would be read. YAML takes 2e-5 for text, and `no` for False."""
    if value is None and action.default is not None:
        raise ValueError(value)
    if value is None or isinstance(value, dict):
        return value
    if action.type is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if action.nargs == "+":
        return [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if isinstance(value, bool) and action.type is not string_to_bool:
        if not action.choices and action.default != "no":
            return value
        value = "yes" if value else "no"
    if isinstance(value, list):
        return value
    value = action.type(str(value)) if callable(action.type) else str(value)
    if action.choices and value not in action.choices:
        raise ValueError(value)
    return value
