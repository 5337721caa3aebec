"""Which output of the model each label is. They are matched by name or by id, and never guessed."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedConfig

from utils_common import UserError
from utils_common.console import log, tell
from utils_common.data.cells import as_number
from utils_common.data.text_files import BadRow, BadRows
from utils_common.display import first_few, printable
from utils_common.flags import split_commas
from utils_common.task.splits import labelled_or_not

from . import tags
from .examples import MULTI_LABEL, Examples, place_of
from .flags import GlueDataArguments, GlueModelArguments
from .holdout import choose_rows

MISSING = {"na", "n/a", "nan", "null", "none", "-", "?"}
THRESHOLDS = "label_thresholds"  # in the config
UNLABELLED = -1  # how the hub marks the rows of a test set


@lru_cache(maxsize=4096)  # a file's labels repeat
def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def _as_id(label: str, count: int) -> int | None:
    return int(label) if label.isdecimal() and len(label) < 10 and int(label) < count else None


@dataclass
class Labels:
    names: tuple[str, ...] | None  # in the order of the model's outputs; None for regression
    aliases: dict[str, int] = field(default_factory=dict)  # what else the data calls them
    are_tags: bool = False  # a row may have several, or none
    thresholds: list[float] | None = None  # for tags, while tuned ones are in use

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {_key(name): number for number, name in enumerate(self.names or ())} | self.aliases

    def number(self, label: str) -> int | float | None:
        """The class id or the score that one label stands for, if any."""
        return as_number(label) if self.names is None else self._ids.get(_key(label))

    def value(self, label: str | list[str]) -> Any:
        """What the loss takes: a class id, a score or, for tags, 0.0 or 1.0 for each."""
        if isinstance(label, str):
            return self.number(label)
        marks = [0.0] * len(self.names or ())
        for number in {self._ids.get(_key(tag)) for tag in label} - {None}:
            marks[number] = 1.0  # type: ignore[index]
        return marks

    def with_ids(self, declared: list[str] | None) -> "Labels":
        """Let whole numbers stand for the `declared` names, or else for classes that are no numbers."""
        if declared:
            known = {number: self.number(name) for number, name in enumerate(declared)}
            return replace(self, aliases={str(n): int(one) for n, one in known.items() if one is not None})
        numbered = any(name.lstrip("-").isdecimal() for name in self.names or ())
        return replace(self, aliases={} if numbered else {str(n): n for n in range(len(self.names or ()))})

    @contextmanager
    def deciding_at(self, thresholds: list[float] | None) -> Iterator[None]:
        """Inside the block, `decide` uses these thresholds, also in a script's `compute_metrics`."""
        self.thresholds = thresholds
        try:
            yield
        finally:
            self.thresholds = None

    def configure(self, config: PreTrainedConfig) -> None:
        names = self.names or ("score",)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self.names else "regression"
        if self.are_tags:
            config.problem_type = MULTI_LABEL


def choose_labels(
    examples: Examples, config: PreTrainedConfig, data_args: GlueDataArguments, model_args: GlueModelArguments
) -> tuple[Labels, dict[str, Dataset]]:
    """The labels, and each split's rows, checked against them and cut to --max_*_samples."""
    has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    head = [str(name) for _, name in sorted((config.id2label or {}).items())] if has_head else []
    if model_args.ignore_mismatched_sizes and "train" in examples.tables and not _fits(examples, head):
        head = []
    task = data_args.task
    if examples.has_tags:
        _refuse_other_heads(examples, head, config, data_args)
    if data_args.do_regression or (task.labels is None if task else len(head) == 1):
        labels = Labels(None)
    else:
        labels = replace(_classes(examples, head, data_args), are_tags=examples.has_tags)
        names = labels.names or ()
        log.info(f"{len(names)} labels{', any number a row' if labels.are_tags else ''}: {first_few(names)}")
    if head and len(head) != len(labels.names or "1") and not model_args.ignore_mismatched_sizes:
        raise UserError(
            f"The model has {len(head)} outputs ({first_few(head)}), and this data needs "
            f"{len(labels.names or '1')}. To train a new head, add --ignore_mismatched_sizes."
        )
    checked = {split: _check(table, split, labels, data_args) for split, table in examples.tables.items()}
    if "train" in checked and hasattr(config, THRESHOLDS):
        delattr(config, THRESHOLDS)  # they were tuned for the weights that training is about to change
    return labels, choose_rows(checked, labels.number, data_args, examples.args)


def _refuse_other_heads(examples: Examples, head: list, config: Any, data_args: GlueDataArguments) -> None:
    if data_args.do_regression or data_args.task or len(head) == 1:
        raise UserError("This data has several labels a row, which does not go with scores or a GLUE task.")
    if head and config.problem_type == "single_label_classification" and "train" not in examples.tables:
        raise UserError("This data has several labels a row, and the model was trained to pick exactly one.")


def _main_table(examples: Examples) -> Dataset:
    return next((table for split, table in examples.tables.items() if not split.startswith("test")), None)


def _distinct(table: Dataset) -> list:
    """Its labels or tags, once each."""
    column = table.select_columns("label").with_format("arrow")[:]["label"]
    return pc.unique(pc.list_flatten(column) if pa.types.is_list(column.type) else column).to_pylist()


def _each(label: str | list[str]) -> list[str]:
    return label if isinstance(label, list) else [label]


def _seen(examples: Examples) -> list[str]:
    """The labels of the training data, or else of the data to evaluate, once each."""
    table = _main_table(examples)
    labels = [] if table is None else _distinct(table)
    return list({_key(label): label for label in sorted(labels, reverse=True)}.values())


def _fits(examples: Examples, head: list[str]) -> bool:
    return {_key(name) for name in examples.class_names or _seen(examples)} == {_key(name) for name in head}


def _classes(examples: Examples, head: list[str], data_args: GlueDataArguments) -> Labels:
    declared, seen, given = examples.class_names, _seen(examples), split_commas(data_args.labels)
    named = [] if all(re.fullmatch(r"LABEL_\d+", name) for name in head) else head
    if given and len({_key(name) for name in given}) < len(given):
        raise UserError("--labels names a label twice.")
    if given and named and sorted(map(_key, given)) == sorted(map(_key, named)) and not _same(given, named):
        raise UserError(f"--labels contradicts the model, whose order is {printable(','.join(named))}.")
    if not (given or declared or examples.has_tags):
        _refuse_too_few_ids(examples, head)
    names = given or named or declared or _from_data(examples, seen, len(head))
    if not names:
        raise UserError("No row has a label. Name the classes with --labels.")
    if len(names) < 2:
        raise UserError(f"The data has one label, {names[0]!r}. Name all the classes with --labels.")

    ids = {_key(name): number for number, name in enumerate(names)}
    if declared and all(_key(name) in ids for name in declared):  # the data set's ids go by its own order
        return Labels(tuple(names)).with_ids(declared)
    if declared and any(ids.get(_key(name), number) != number for number, name in enumerate(declared)):
        raise UserError(
            f"The data's labels ({first_few(declared)}) match the model's ({first_few(names)}) only in part. "
            "Give the data's labels in the order of the model's outputs, with --labels."
        )
    if declared and len(declared) != len(names) and not given:
        return Labels(tuple(declared), {str(number): number for number in range(len(declared))})
    return Labels(tuple(names)).with_ids(None)


def _refuse_too_few_ids(examples: Examples, head: list[str]) -> None:
    """A file's 1 for `positive` would pass for the `neutral` of a model with three classes."""
    found = {label for table in examples.tables.values() for label in _distinct(table)} - {
        None,
        str(UNLABELLED),
    }
    is_a_count = any(found == set(map(str, range(first, first + len(found)))) for first in (0, 1))
    if is_a_count and 1 < len(found) < len(head) and not found <= set(head):
        raise UserError(
            f"The data has the labels {first_few(sorted(found, key=int))}, and the model {len(head)} classes "
            f"({first_few(head)}), so they may count in another way. Give --labels with a name for each of "
            "the model's classes, in its order: its own names if the numbers are its ids, or else your "
            "numbers, as in 0,unused,1. To train a new head, add --ignore_mismatched_sizes."
        )


def _same(first: list[str], second: list[str]) -> bool:
    return list(map(_key, first)) == list(map(_key, second))


def _from_data(examples: Examples, seen: list[str], outputs: int) -> list[str]:
    """For a model whose outputs have no names. It has `outputs` of them, or no head at all."""
    if outputs and all(_as_id(label, outputs) is not None for label in seen):
        return [str(number) for number in range(outputs)]
    if outputs and all(_as_id(label.upper().removeprefix("LABEL_"), outputs) is not None for label in seen):
        return [f"LABEL_{number}" for number in range(outputs)]
    numbers = [as_number(label) for label in seen]
    if not examples.has_tags and None in numbers and (found := tags.joined(seen)):
        raise UserError(
            f"{_place_of(_main_table(examples), found[0])}: the label {found[0]!r} looks like several tags. "
            f"Add --label_separator {found[1]!r} or, if it is one class, name all the classes with --labels."
        )
    if seen and None not in numbers and any((number or 0) % 1 for number in numbers):
        raise UserError(
            "The labels look like scores. Add --do_regression or, if they are classes, --labels. For ids "
            "that are joined by commas, add --label_separator."
        )
    if "train" not in examples.tables and (outputs or not seen):
        raise UserError(
            "The model's outputs have no names to match with the data's labels "
            f"({first_few(sorted(seen))}). Give their order with --labels."
        )
    _refuse_slips(examples, seen)
    return sorted(seen, key=_key if None in numbers else lambda label: as_number(label) or 0)


def _refuse_slips(examples: Examples, seen: list[str]) -> None:
    """A stray full stop, or a mark for a missing value, must not become a class of its own."""
    keys = set(map(_key, seen))
    among_numbers = all(as_number(label) is not None or _key(label) in MISSING for label in seen)
    for label in seen:
        key = _key(label)
        is_error = re.fullmatch(r"#(n/a|[a-z/0]+[!?])", key)  # a spreadsheet's, such as #DIV/0!
        if is_error or (among_numbers and key in MISSING) or (key[-1] in ".,;" and key[:-1] in keys):
            raise UserError(
                f"{_place_of(_main_table(examples), label)}: the label {label!r} looks like a slip. "
                "Mend it or, if it is a class, name all the classes with --labels."
            )


def _place_of(table: Dataset, label: str) -> str:
    return place_of(table, next(number for number, cell in enumerate(table["label"]) if label in _each(cell)))


def _check(table: Dataset, split: str, labels: Labels, data_args: GlueDataArguments) -> Dataset:
    found = _distinct(table)
    if split.startswith("test"):
        if all(as_number(label) == UNLABELLED for label in found):
            return table.remove_columns("label")
        if "label" not in (table := labelled_or_not(table, "label")).column_names:
            return table
    if labels.are_tags and (bare := table["label"][:].count([])):
        log.info(f"{split}: {bare:,} of {len(table):,} rows have no tag, and count as having none")
    if labels.names is None:
        _refuse_ambiguous_commas(table, found)
    unknown = {label for label in found if labels.number(label) is None}
    if not unknown:
        return table
    bad_rows, good = BadRows(data_args.skip_bad_rows), []
    for number, cell in enumerate(table["label"][:]):
        if (label := next((label for label in _each(cell) if label in unknown), None)) is None:
            good.append(number)
        else:
            bad_rows.report(BadRow(f"{place_of(table, number)}: {_why_unknown(label, labels)}."))
    tell(bad_rows.summary()[0])
    if not good:
        raise UserError(f"No {split} row has a label that the model knows.")
    return table.select(good, keep_in_memory=True)


def _why_unknown(label: str, labels: Labels) -> str:
    if labels.names is None:
        return f"the label {label!r} is not a number, such as 1234.5"
    if set(label) & set(tags.SEPARATORS):
        hint = "--label_separator splits tags"
    elif "." in label:
        hint = "--do_regression takes scores"
    else:
        hint = "--labels gives other names and their order"
    return f"the label {label!r} is not among {first_few(labels.names)} ({hint})"


def _refuse_ambiguous_commas(table: Dataset, found: list[str]) -> None:
    """1,250 is a little over 1 only if some other score shows the comma to be a decimal one."""
    with_commas = [label for label in found if "," in label and as_number(label) is not None]
    if with_commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label) for label in with_commas):
        place = _place_of(table, with_commas[0])
        raise UserError(
            f"{place}: the comma in {with_commas[0]} may mark decimals or thousands. Write 1.25 or 1250."
        )
