"""A JSON or YAML file that stands for flags."""

import argparse
import json
from pathlib import Path

import yaml
from transformers.hf_argparser import string_to_bool

from .errors import UserError
from .usage import suggest


def read_settings(path: Path, actions: dict[str, argparse.Action]) -> dict[str, object]:
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise UserError("The first word must be a flag, or a .json or .yaml file of settings.")
    try:
        data = path.read_bytes()
        settings = json.loads(data) if path.suffix.lower() == ".json" else yaml.safe_load(data)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    except yaml.YAMLError as error:  # its message quotes the line, which may hold a token
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: this is not valid YAML."
        ) from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must map flag names to values.")
    if unknown := [str(name) for name in settings if name not in actions]:
        raise UserError(
            "\n".join(f"{path}: there is no setting {name}. {suggest(name, actions)}" for name in unknown)
        )
    for name, value in settings.items():
        try:
            settings[name] = _as_flag_value(actions[name], value)
        except (ValueError, TypeError, argparse.ArgumentTypeError):
            raise UserError(f"{path}: {value!r} is not a value that {name} takes.") from None
    return settings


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
