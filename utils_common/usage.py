"""The long --help, and what to say of a flag that does not exist."""

import argparse
import dataclasses
import difflib
import re
from collections.abc import Collection, Iterable, Sequence

import transformers

from .arguments import REFUSED
from .flags import DataArguments, MetricArguments, ModelArguments
from .quick_help import COMMON_FLAGS, USAGE

GROUP_TITLES = {DataArguments: "Data", ModelArguments: "Model", MetricArguments: "Evaluation"}
# transformers' own flags go to the first section whose pattern their name holds.
TOPICS = {
    "Hub": "hub",
    "Checkpoints": "save_|resume|restore|best|greater|early_stop|sigterm",
    "Evaluation": "eval|metrics$|prediction|label_names",
    "Logging": "log|report|tqdm|run_name|project|trackio|tokens_seen|debug",
    "Processes and speed": "ddp|fsdp|rank|compile|f16|p16|tf32|cpu|loader|checkpointing|kernel|cache|accel",
    "Training": "",
}
SECTIONS = ("This script's own", "Data", "Model", *reversed(TOPICS))

FORMER_FLAGS = {
    "evaluation_strategy": "Use --eval_strategy.",
    "warmup_ratio": "Give the fraction to --warmup_steps.",
    "logging_dir": "TensorBoard files go to <output_dir>/runs, or to $TENSORBOARD_LOGGING_DIR.",
    "group_by_length": "Each step is already split by length.",
    "save_safetensors": "Leave it out: models are always saved as safetensors.",
    "torch_dtype": "Use --bf16, --pure_bf16 or --save_dtype. In run_clm.py, use --dtype.",
    "use_auth_token": "Use --token, or set $HF_TOKEN.",
    "no_cuda": "Use --use_cpu.",
}


def is_harmless(word: str) -> bool:
    """Whether a word may be repeated in a message. A token is long or of mixed case, or starts with hf_."""
    return bool(re.fullmatch(r"([a-z]{1,16}\d{0,3}([_-]|$)){1,8}|[-+.\de]{1,12}", word)) and "hf_" not in word


def describe_unknown(word: str, noun: str, known: Collection[str]) -> str:
    """`noun` is `flag --` or `setting `. Only what can be a name is repeated, never what follows it."""
    name = re.split(r"[^\w-]", word)[0].replace("-", "_")
    if not is_harmless(name):
        return f"no {noun.rstrip(' -')} has one of the names given. It is not shown, in case it is a token."
    if name in known:
        return f"the {noun}{name} has run together with what follows it."
    close = difflib.get_close_matches(name, list(known), n=1)
    advice = FORMER_FLAGS.get(name) or (f"Did you mean --{close[0]}?" if close else "See --help all.")
    return f"there is no {noun}{name}. {advice}"


class _Formatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        value = "" if action.nargs in (0, "?") else " VALUE ..." if action.nargs == "+" else " VALUE"
        choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else value
        return action.option_strings[0] + choices  # each also works with hyphens


def format_help(parser: argparse.ArgumentParser, actions: Sequence[argparse.Action], groups: Iterable) -> str:
    homes = {field.name: group for group in groups for field in dataclasses.fields(group)}
    shown = [action for action in actions if action.dest in homes and action.dest not in REFUSED]
    titles = {name: _section(name, group) for name, group in homes.items()}
    formatter = _Formatter(parser.prog)
    formatter.add_usage(USAGE, [], [])
    formatter.add_text(parser.description)
    formatter.add_text(COMMON_FLAGS)
    for title in SECTIONS:
        formatter.start_section(title)
        formatter.add_arguments([action for action in shown if titles[action.dest] == title])
        formatter.end_section()
    return formatter.format_help()


def _section(name: str, group: type) -> str:
    if issubclass(group, transformers.TrainingArguments):
        return next(title for title, pattern in TOPICS.items() if re.search(pattern, name))
    return next((title for base, title in GROUP_TITLES.items() if issubclass(group, base)), SECTIONS[0])
