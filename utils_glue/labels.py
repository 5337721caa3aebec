"""Which output of the model each label is. They are matched by name or by id, and never guessed."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property

from datasets import Dataset
from transformers import PreTrainedConfig

from utils_common import UserError
from utils_common.console import first_few, log, printable
from utils_common.data.cells import as_number
from utils_common.data.sources import first_rows
from utils_common.data.text_files import BadRow, BadRows
from utils_common.flags import split_commas

from .examples import NUMBER, PLACE, Examples
from .flags import GlueDataArguments, GlueModelArguments

MISSING = {"na", "n/a", "nan", "null", "none", "-", "?"}
UNLABELLED = -1  # how the hub marks the rows of a test set


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def _as_id(label: str, count: int) -> int | None:
    return int(label) if label.isdecimal() and len(label) < 10 and int(label) < count else None


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...] | None  # in the order of the model's outputs; None for regression
    aliases: dict[str, int] = field(default_factory=dict)  # what else the data calls them

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {_key(name): number for number, name in enumerate(self.names or ())} | self.aliases

    def value(self, label: str) -> int | float | None:
        """The class id or the score that a label stands for, if any."""
        return as_number(label) if self.names is None else self._ids.get(_key(label))

    def configure(self, config: PreTrainedConfig) -> None:
        names = self.names or ("score",)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self.names else "regression"


def choose_labels(
    examples: Examples, config: PreTrainedConfig, data_args: GlueDataArguments, model_args: GlueModelArguments
) -> tuple[Labels, dict[str, Dataset]]:
    """The labels, and each split's rows, checked against them and cut to --max_*_samples."""
    has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    head = [str(name) for _, name in sorted((config.id2label or {}).items())] if has_head else []
    if model_args.ignore_mismatched_sizes and "train" in examples.tables and not _fits(examples, head):
        head = []
    task = data_args.task
    if data_args.do_regression or (task.labels is None if task else len(head) == 1):
        labels = Labels(None)
    else:
        labels = _classes(examples, head, data_args)
        names = labels.names or ()
        log.info(f"{len(names)} labels: {first_few(names)}")
    if head and len(head) != len(labels.names or "1") and not model_args.ignore_mismatched_sizes:
        raise UserError(
            f"The model has {len(head)} outputs ({first_few(head)}), and this data needs "
            f"{len(labels.names or '1')}. To train a new head, add --ignore_mismatched_sizes."
        )
    checked = {split: _check(table, split, labels, data_args) for split, table in examples.tables.items()}
    used = data_args.rows_used = {
        split: first_rows(table, split, data_args) for split, table in checked.items()
    }
    if labels.names and "train" in used:
        left, before = (
            {labels.value(label) for label in rows["train"].unique("label")} for rows in (used, checked)
        )
        if left != before:
            log.warning(
                f"The first {len(used['train']):,} training rows hold only {len(left)} of the {len(before)} "
                "classes. If the file is sorted by label, shuffle it before you use --max_train_samples."
            )
    return labels, {split: table.remove_columns([PLACE, NUMBER]) for split, table in used.items()}


def _main_table(examples: Examples) -> Dataset:
    return examples.tables.get("train", examples.tables.get("validation"))


def _seen(examples: Examples) -> list[str]:
    """The labels of the training data, or else of the data to evaluate, once each."""
    table = _main_table(examples)
    labels = [] if table is None else table.unique("label")
    return list({_key(label): label for label in sorted(labels, reverse=True)}.values())


def _fits(examples: Examples, head: list[str]) -> bool:
    return {_key(name) for name in examples.class_names or _seen(examples)} == {_key(name) for name in head}


def _classes(examples: Examples, head: list[str], data_args: GlueDataArguments) -> Labels:
    declared, seen, given = examples.class_names, _seen(examples), split_commas(data_args.labels)
    named = [] if all(re.fullmatch(r"LABEL_\d+", name) for name in head) else head
    if given and len({_key(name) for name in given}) < len(given):
        raise UserError("--labels names a label twice.")
    if given and named and sorted(map(_key, given)) == sorted(map(_key, named)) and not _same(given, named):
        raise UserError(
            f"--labels contradicts the model, whose order is {printable(','.join(named))}. Leave it out."
        )
    names = given or named or declared or _from_data(examples, seen, len(head))
    if len(names) < 2:
        raise UserError(f"The data has one label, {names[0]!r}. Name all the classes with --labels.")

    ids = {_key(name): number for number, name in enumerate(names)}
    if declared and all(_key(name) in ids for name in declared):  # the data set's ids go by its own order
        return Labels(tuple(names), {str(number): ids[_key(name)] for number, name in enumerate(declared)})
    if declared and any(ids.get(_key(name), number) != number for number, name in enumerate(declared)):
        raise UserError(
            f"The data's labels ({first_few(declared)}) match the model's ({first_few(names)}) only in part. "
            "Give the data's labels in the order of the model's outputs, with --labels."
        )
    if declared and len(declared) != len(names) and not given:
        return Labels(tuple(declared), {str(number): number for number in range(len(declared))})
    # Whole numbers are class ids, unless numbers are what the classes are called.
    numbered = any(name.lstrip("-").isdecimal() for name in names)
    return Labels(tuple(names), {} if numbered else {str(number): number for number in range(len(names))})


def _same(first: list[str], second: list[str]) -> bool:
    return list(map(_key, first)) == list(map(_key, second))


def _from_data(examples: Examples, seen: list[str], outputs: int) -> list[str]:
    """For a model whose outputs have no names. It has `outputs` of them, or no head at all."""
    if outputs and all(_as_id(label, outputs) is not None for label in seen):
        return [str(number) for number in range(outputs)]
    if outputs and all(_as_id(label.upper().removeprefix("LABEL_"), outputs) is not None for label in seen):
        return [f"LABEL_{number}" for number in range(outputs)]
    numbers = [as_number(label) for label in seen]
    if seen and None not in numbers and any((number or 0) % 1 for number in numbers):
        raise UserError("The labels look like scores. Add --do_regression or, if they are classes, --labels.")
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
    return table[PLACE][table["label"][:].index(label)]


def _check(table: Dataset, split: str, labels: Labels, data_args: GlueDataArguments) -> Dataset:
    found = table.unique("label")
    if split.startswith("test") and (None in found or all(as_number(label) == UNLABELLED for label in found)):
        if len(found) > 1:
            log.warning(f"Some {split} rows have no label, so there will be predictions but no scores.")
        return table.remove_columns("label")
    if labels.names is None:
        _refuse_ambiguous_commas(table, found)
    unknown = {label for label in found if labels.value(label) is None}
    if not unknown:
        return table
    bad_rows, good = BadRows(data_args.skip_bad_rows), []
    for number, (label, place) in enumerate(zip(table["label"][:], table[PLACE][:], strict=True)):
        if label not in unknown:
            good.append(number)
        elif labels.names is None:
            bad_rows.report(BadRow(f"{place}: the label {label!r} is not a number, such as 1234.5."))
        else:
            hint = (
                "--do_regression takes scores"
                if "." in label
                else "--labels gives other names and their order"
            )
            bad_rows.report(
                BadRow(f"{place}: the label {label!r} is not among {first_few(labels.names)} ({hint}).")
            )
    log.info(bad_rows.summary()[0])
    if not good:
        raise UserError(f"No {split} row has a label that the model knows.")
    return table.select(good, keep_in_memory=True)


def _refuse_ambiguous_commas(table: Dataset, found: list[str]) -> None:
    """1,250 is a little over 1 only if some other score shows the comma to be a decimal one."""
    with_commas = [label for label in found if "," in label and as_number(label) is not None]
    if with_commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label) for label in with_commas):
        place = _place_of(table, with_commas[0])
        raise UserError(
            f"{place}: the comma in {with_commas[0]} may mark decimals or thousands. Write 1.25 or 1250."
        )
