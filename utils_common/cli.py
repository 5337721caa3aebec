"""The command line of a script: flags or a settings file in, one short message out on a mistake."""

import argparse
import json
import os
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, cast

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from . import console, memory, remembered, usage
from .arguments import TrainingArguments, require_same_settings
from .display import printable_lines
from .distributed import ranks
from .distributed.signals import exit_code
from .errors import UserError
from .roles import Role, roles_in
from .settings import read_settings
from .storage import files, lock


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes the word that it could not read, which may be a stray token.
        if found := re.match(r"argument (--\w+)\S*: (invalid|Truthy|ignored)", message):
            raise UserError(f"{found[1]} does not take the word that follows it. See --help all.")
        raise UserError(message)

    def format_help(self) -> str:
        return usage.format_help(self, self._actions, self.dataclass_types)


def parse_flags(doc: str | None, *groups: type) -> tuple[Any, ...]:
    """Read the command line into one instance of each dataclass. The last must be TrainingArguments."""
    roles = roles_in(*groups)
    parser = _Parser(cast(Any, groups), description=doc, allow_abbrev=False)
    defaults = {name: parser.get_default(name) for name in roles}
    values, given = _read_command_line(parser, roles)
    saved = _saved_flags(values, roles)
    taken = set() if values["do_train"] else saved.keys() - given  # a model is scored as it was trained
    values |= {name: saved[name] for name in taken}
    settings = json.loads(files.to_json({name: values[name] for name in values if not roles[name].secret}))
    values["hub_token"] = values.get("hub_token") or values.get("token")
    try:
        parsed = [kind(**{f.name: values[f.name] for f in fields(kind) if f.init}) for kind in groups]
    except ValueError as error:  # how transformers reports flags that do not go together
        raise UserError(str(error)) from error

    args: TrainingArguments = parsed[-1]
    if not (args.do_train or args.do_eval or args.do_predict):
        raise UserError("There is nothing to do. Add --do_train, --do_eval or --do_predict, or see --help.")
    if args.do_train:
        args.try_scheduler()
    args.provenance.settings, args.provenance.given = settings, given
    args.provenance.taken = taken
    changed = (name for name, role in roles.items() if role.saved and values[name] != defaults[name])
    args.provenance.saved = {name: settings[name] for name in changed}
    args.provenance.measuring = {name: settings[name] for name in settings if roles[name].measures}
    args.provenance.reading = {name: settings[name] for name in settings if roles[name].saved}
    own, settled = roles_in(*groups[:-1]).keys() & settings.keys(), settings | vars(args)
    args.provenance.task = {name: settings[name] for name in sorted(own) if roles[name].decides_in(settled)}
    console.quieten_libraries(args)
    require_same_settings(settings, roles)
    with ranks.disk_by_disk():
        if ranks.local_rank() == 0 and not args.dry_run:
            lock.refuse_if_taken(args.output_path)
    console.log.info(f"Devices: {console.describe_devices(args)}")
    _log_saved(saved, taken, values)
    return tuple(parsed)


def _read_command_line(parser: _Parser, roles: dict[str, Role]) -> tuple[dict[str, Any], set[str]]:
    """Read each flag's value, and which of them the user has set."""
    for action in parser._actions:
        if action.type is string_to_bool:  # so that each of them works with no value
            action.nargs, action.const = "?", True
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest != "help"}
    words = [word for word in sys.argv[1:] if not word.startswith(("--local-rank=", "--local_rank="))]
    settings = read_settings(Path(words.pop(0)), actions) if words and not words[0].startswith("-") else {}
    # A run's own settings file lists every flag, so there a default counts only against a saved value.
    given = {
        name
        for name, one in settings.items()
        if one is not None and (roles[name].saved or one != parser.get_default(name))
    }
    parser.set_defaults(**settings)
    _refuse_repeats(words, actions)
    namespace, unknown = parser.parse_known_args(words)
    if unknown:
        # Values are not repeated, since one may be a token.
        flags = [word.lstrip("-") for word in unknown if word.startswith("--")]
        if not flags:
            raise UserError("A value on the command line has no flag. A settings file must come first.")
        faults = dict.fromkeys(usage.describe_unknown(word, "flag --", actions) for word in flags)
        raise UserError("\n".join(fault[0].upper() + fault[1:] for fault in faults))
    named = {word.partition("=")[0] for word in words}
    given |= {action.dest for action in parser._actions if named.intersection(action.option_strings)}
    return vars(namespace), given


def _saved_flags(values: dict[str, Any], roles: dict[str, Role]) -> dict[str, Any]:
    options = {name: values.get(name) for name in ("cache_dir", "token")}
    options["revision"] = values.get("model_revision")
    saved = remembered.flags_of(values.get("model_name_or_path"), **options)
    return {name: saved[name] for name in saved if name in roles and roles[name].saved}


def _log_saved(saved: dict[str, Any], taken: set[str], values: dict[str, Any]) -> None:
    if taken:
        shown = ", ".join(f"--{name} {saved[name]}" for name in sorted(taken))
        console.log.info(f"From the model's folder, unless you give another value: {shown}")
    for name in (name for name in saved if values[name] != saved[name]):
        console.log.warning(
            f"The model was trained with --{name} {saved[name]}. This run has {values[name]}."
        )


def _refuse_repeats(words: list[str], actions: dict[str, argparse.Action]) -> None:
    """A later value may override an earlier one, but where flags name data, both may be meant."""
    given = Counter(word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
    for name, times in given.items():
        if times > 1 and name in actions and name.endswith(("_file", "dataset_name")):
            several = ", followed by all the files" if actions[name].nargs == "+" else ""
            raise UserError(f"--{name} is given {times} times. Give it once{several}.")


def run(main: Callable[[], None]) -> None:
    """Call `main`, and show a user's mistake once, with no traceback."""
    try:
        with memory.explained("outside a training pass"):
            main()
    except UserError as error:
        ranks.note_failure()
        if ranks.local_rank() != 0 and "TORCHELASTIC_RUN_ID" in os.environ:
            time.sleep(8)  # if the node's first rank has the same message, torchrun ends us before then
        print(f"Error: {printable_lines(str(error))}", file=sys.stderr, flush=True)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(exit_code(signal.SIGINT))
