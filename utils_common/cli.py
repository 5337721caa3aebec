"""The command line of a script: flags or a settings file in, one short message out on a mistake."""

import argparse
import dataclasses
import difflib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from . import console
from .arguments import TrainingArguments
from .distributed import ranks
from .errors import UserError

NEVER_SAVED = {"token", "hub_token", "local_rank"}

# A script's flags that leave the trained model alone. Files are known by their content, not their path.
NOT_DECISIVE = {
    *("token", "cache_dir", "trust_remote_code", "overwrite_cache", "preprocessing_num_workers", "metric"),
    *("train_file", "validation_file", "test_file", "data_dir", "dataset_name"),
    *("test_split_name", "max_predict_samples", "pad_to_max_length"),
}
FORMER_FLAGS = {
    "evaluation_strategy": "Use --eval_strategy.",
    "warmup_ratio": "Give the fraction to --warmup_steps.",
    "logging_dir": "TensorBoard files go to <output_dir>/runs, or to $TENSORBOARD_LOGGING_DIR.",
    "group_by_length": "Each step is already split by length.",
}


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def _add_dataclass_arguments(self, dtype: Any) -> None:
        first = len(self._actions)
        super()._add_dataclass_arguments(dtype)
        for action in self._actions[first:]:
            if action.type is string_to_bool:  # so that each of them works with no value
                action.nargs, action.const = "?", True


def parse_flags(doc: str | None, *groups: type) -> tuple[Any, ...]:
    """One instance of each dataclass. The last must be TrainingArguments."""
    usage = "%(prog)s [SETTINGS.json | SETTINGS.yaml] [--flag value ...]"
    parser = _Parser(groups, description=doc, usage=usage, allow_abbrev=False, formatter_class=_HelpFormatter)
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest != "help"}
    words = [word for word in sys.argv[1:] if not word.startswith(("--local-rank=", "--local_rank="))]
    if words and not words[0].startswith("-"):
        parser.set_defaults(**_read_settings(Path(words.pop(0)), actions))
    namespace, unknown = parser.parse_known_args(words)
    if unknown:
        # Values are not repeated, since one may be a token.
        flags = [word.partition("=")[0].lstrip("-") for word in unknown if word.startswith("--")]
        if not flags:
            raise UserError("A value on the command line has no flag. A settings file must come first.")
        raise UserError(f"There is no flag --{flags[0]}. {_suggest(flags[0], actions)}")

    values = vars(namespace)
    settings = json.loads(json.dumps({k: v for k, v in values.items() if k not in NEVER_SAVED}, default=str))
    try:
        parsed = [
            group(**{f.name: values[f.name] for f in dataclasses.fields(group) if f.init}) for group in groups
        ]
    except ValueError as error:  # how transformers reports flags that do not go together
        raise UserError(str(error)) from error

    args: TrainingArguments = parsed[-1]
    if not (args.do_train or args.do_eval or args.do_predict):
        raise UserError("There is nothing to do. Add --do_train, --do_eval or --do_predict, or see --help.")
    own = {field.name for group in groups[:-1] for field in dataclasses.fields(group)}
    args.provenance["settings"] = settings
    args.provenance["task"] = {name: settings[name] for name in sorted(own - NOT_DECISIVE)}
    console.quieten_libraries(args)
    console.log.info(f"Devices: {console.describe_devices(args)}")
    return tuple(parsed)


class _HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        value = "" if action.nargs in (0, "?") else " VALUE ..." if action.nargs == "+" else " VALUE"
        choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else value
        return action.option_strings[0] + choices  # each also works with hyphens


def _suggest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return FORMER_FLAGS.get(name) or (f"Did you mean --{close[0]}?" if close else "See --help.")


def _read_settings(path: Path, actions: dict[str, argparse.Action]) -> dict[str, Any]:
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
    for name, value in settings.items():
        if name not in actions:
            raise UserError(f"{path}: there is no setting {name}. {_suggest(str(name), actions)}")
        try:
            settings[name] = _as_flag_value(actions[name], value)
        except (ValueError, TypeError, argparse.ArgumentTypeError):
            raise UserError(f"{path}: {value!r} is not a value that {name} takes.") from None
    return settings


def _as_flag_value(action: Any, value: Any) -> Any:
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
    value = (action.type or str)(str(value))
    if action.choices and value not in action.choices:
        raise ValueError(value)
    return value


def run(main: Callable[[], None]) -> None:
    """Call `main`, and show a user's mistake once, with no traceback."""
    try:
        main()
    except UserError as error:
        if ranks.local_rank() != 0 and "TORCHELASTIC_RUN_ID" in os.environ:
            time.sleep(8)  # if the node's first rank has the same message, torchrun ends us before then
        print(f"Error: {error}", file=sys.stderr, flush=True)
        sys.exit(1)
