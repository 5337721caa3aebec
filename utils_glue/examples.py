"""Each split as a table of id, text, text_pair and label. Labels are still as the user wrote them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Final

import datasets
from transformers import PreTrainedConfig

from utils_common import TrainingArguments, UserError, models
from utils_common.cache import Cache
from utils_common.console import log
from utils_common.data import sources, splits, user_columns
from utils_common.data.account import Account
from utils_common.data.cells import Row, as_name, as_number, column_key, is_blank, unformatted
from utils_common.data.rows import NOTE
from utils_common.data.sources import Source
from utils_common.data.text_files import BadRows
from utils_common.flags import ModelArguments, split_commas
from utils_common.task.rows import COMMON_COLUMNS, COUNT, KEPT, LINE, TEXT
from utils_common.task.splits import holds_out

from . import tags
from .columns import Columns, known_names, pick_as_trained, pick_columns
from .flags import GlueDataArguments
from .tasks import COLA_COLUMNS

PLACE = f"{NOTE}place in the file"  # for messages
NUMBER = f"{NOTE}number in the file"  # from 0, whatever was skipped
KEY = f"{NOTE}key of its texts"
FEATURES = dict.fromkeys(("text", "text_pair", "label", PLACE, KEY), TEXT) | {NUMBER: COUNT} | COMMON_COLUMNS
MULTI_LABEL: Final = "multi_label_classification"
ROWS_THAT_DECIDE = 100  # whether a row's label is a list


@dataclass
class Examples:
    tables: dict[str, datasets.Dataset]  # by split; a row's `label` is a list if `has_tags`
    class_names: list[str] | None  # what class ids stand for, where the task or the data set says
    args: TrainingArguments  # of the run, whose record learns what is held out
    has_tags: bool = False


@dataclass(frozen=True)
class Reading:
    columns: Columns
    known: list[str]
    has_tags: bool
    separator: str | None
    delimiter: str | None
    is_test: bool
    skip: bool
    has_scores: bool
    limit: int | None  # past so many rows, only those with a label not yet seen are kept
    weight: str | None = None  # its column


def read_examples(
    data_args: GlueDataArguments, model_args: ModelArguments, args: TrainingArguments, cache: Cache
) -> Examples:
    task, known, skip = data_args.task, sorted(known_names(data_args)), data_args.skip_bad_rows
    examples = Examples({}, list(task.labels) if task and task.labels else None, args)
    first: Columns | None = None
    has_scores = data_args.do_regression or (
        task.labels is None if task else _stays(model_args, args, _is_for_scores)
    )
    weight = column_key(args.provenance.settings.get("weight_column_name") or "")
    found = _find_sources(data_args, model_args, args)
    needs_all = skip or holds_out(found, args)  # skipped rows leave gaps to fill
    for split, source in found.items():
        top = list(islice(source.rows(known, BadRows(skip=True)), ROWS_THAT_DECIDE))
        if not top:
            next(source.rows(known, BadRows(skip)), None)  # a bad row tells more
            raise UserError(f"{source.name} has no rows.")
        is_test = split.startswith("test")
        names, taken = list(top[0].cells), args.provenance.taken
        if first is None or "text_column_names" in taken:
            columns = pick_as_trained(source.name, names, data_args, taken, needs_label=not is_test)
        else:
            columns = pick_columns(source.name, names, data_args, first, needs_label=not is_test)
        if first is None:
            in_lists = any(tags.is_list(row.cells.get(str(columns.label))) for row in top)
            examples.has_tags = bool(columns.tags or data_args.label_separator or in_lists)
            examples.has_tags |= _stays(model_args, args, lambda config: config.problem_type == MULTI_LABEL)
        first = first or columns
        if args.do_train:
            args.provenance.saved["text_column_names"] = args.provenance.columns = list(first.texts)
        declared = source.class_names(columns.label) if columns.label else None
        declared = split_commas([str(data_args.label_column_name)]) if columns.tags else declared
        if declared and examples.class_names and declared != examples.class_names and not task:
            raise UserError(f"{source.name} numbers its classes in another way than the other splits do.")
        examples.class_names = examples.class_names or declared
        limit = None if needs_all else sources.row_limit(split, data_args)
        marks = data_args.label_separator, data_args.text_column_delimiter
        kind = is_test, skip, has_scores
        reading = Reading(columns, known, examples.has_tags, *marks, *kind, limit, weight)
        features = datasets.Features(FEATURES | ({"label": datasets.List(TEXT)} if examples.has_tags else {}))
        table = examples.tables[split] = cache.rows(read_rows, features, source=source, reading=reading)
        table.info.description = source.name
        if not len(table):
            raise UserError(f"{source.name} has no good rows.")
        if examples.has_tags and not columns.tags and tags.are_one_hot(table["label"]):
            raise UserError(f"{source.name}: {columns.label!r} {tags.LIKE_ONE_HOT}.")
        label = columns.label or ", ".join(columns.tags) or "none"
        size = f"the first {limit:,}" if limit and len(table) > limit else f"{len(table):,}"
        log.info(f"{split}: {size} rows in {source.name} (text: {' + '.join(columns.texts)}; label: {label})")
    return examples


def _is_for_scores(config: PreTrainedConfig) -> bool:
    return config.num_labels == 1 and any("Classification" in name for name in config.architectures or ())


def _stays(model_args: ModelArguments, args: TrainingArguments, is_of_a_kind: Callable) -> bool:
    """Whether the model has a head of this kind, and keeps it."""
    gets_new_head = args.do_train and getattr(model_args, "ignore_mismatched_sizes", False)
    return not gets_new_head and is_of_a_kind(models.load_config(model_args))


def read_rows(notes: list[str], source: Source, reading: Reading) -> Iterator[dict[str, object]]:
    bad_rows, columns = BadRows(reading.skip), reading.columns
    prefix = f"{source.name},"
    is_pair = len(columns.texts) == 2 and reading.delimiter is None
    ours = {"id": columns.id, "label": columns.label, "text_pair": columns.texts[1] if is_pair else None}
    ours["text"] = columns.texts[0] if is_pair or len(columns.texts) == 1 else None
    account = Account(source, bad_rows, reading.is_test)
    used = [*columns.texts, *columns.tags, columns.label, columns.id, reading.weight]
    rows = account.rows(source.rows(reading.known, bad_rows), used)
    for row in _needed(_without_totals(rows, columns, bad_rows), reading):
        with bad_rows:
            for name in (reading.weight, reading.has_scores and columns.label):
                if name in row.cells:
                    row.cells[name] = unformatted(row.cells[name])
            # Real pairs, as in QQP, have an empty half now and then. A test row always gets a prediction.
            may_be_blank = reading.is_test or len(columns.texts) > 1
            texts = [row.text(name, may_be_blank).strip() for name in columns.texts]
            if not is_pair:
                texts = [(" " if reading.delimiter is None else reading.delimiter).join(filter(None, texts))]
            yield {
                "id": row.id_in(columns.id),
                "text": texts[0],
                "text_pair": texts[1] if is_pair else None,
                "label": _label(row, reading),
                PLACE: row.place.removeprefix(source.name) if row.place.startswith(prefix) else row.place,
                LINE: row.line_or_place,
                NUMBER: row.number,
                KEY: splits.row_key(*texts),
                user_columns.PACKED: user_columns.pack(row, ours),
                KEPT: row.kept,
            }
    notes += account.summary()
    if reading.is_test and bad_rows.empty:
        notes.append(f"{source.name}: {bad_rows.empty:,} empty rows get no prediction, but keep their index.")


def _without_totals(rows: Iterator[Row], columns: Columns, bad_rows: BadRows) -> Iterator[Row]:
    total = 0.0
    for row in rows:
        value = _number(str(row.cells.get(columns.label or ""))[:100]) or 0
        is_the_sum = value and math.isclose(value, total)
        if is_the_sum and str(row.cells.get(columns.texts[0])).strip().lower() in ("total", "sum"):
            bad_rows.report(row.bad("this looks like a spreadsheet's row of totals"))
        else:
            total += value
            yield row


def _needed(rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    """The labels must not depend on the size of a sample, so the rest of the file is looked through."""
    yield from islice(rows, reading.limit)
    seen, column = set(), str(reading.columns.label)
    for row in () if reading.has_scores else rows:
        if (label := str(row.cells.get(column))) not in seen:
            seen.add(label)
            yield row


def _label(row: Row, reading: Reading) -> str | list[str] | None:
    """None for a test row that has no label."""
    column, marks = reading.columns.label, reading.columns.tags
    if marks and not (reading.is_test and all(is_blank(row.cells.get(name)) for name in marks)):
        return tags.read_marks(row, marks)
    if column is None or (reading.is_test and row.cells.get(column) is None):
        return None
    if reading.has_tags:
        return tags.read_tags(row, column, reading.separator)
    if type(cell := row.cells.get(column)) is str and (name := _plain_name(cell)):
        return name
    if is_blank(cell) and reading.is_test:
        return None
    if (is_blank(cell) and column in row.cells) or tags.is_list(cell):
        cause = "is empty" if is_blank(cell) else "is a list"
        raise row.bad(
            f"{column!r} {cause} (if a row may have several labels or none, give --label_separator)"
        )
    return as_name(row.text(column))


# A file's labels repeat, so each is looked at once.
_number = lru_cache(maxsize=4096)(as_number)


@lru_cache(maxsize=4096)
def _plain_name(cell: str) -> str | None:
    return as_name(cell) if cell.isprintable() and not tags.is_list(cell) else None


def place_of(table: datasets.Dataset, number: int) -> str:
    """The file's name is kept once, and not with each row."""
    place = table[PLACE][number]
    return table.info.description + place if place.startswith(",") else place


def _find_sources(
    data_args: GlueDataArguments, model_args: ModelArguments, args: TrainingArguments
) -> dict[str, Source]:
    wanted = sources.wanted_splits(args)
    missing = [split for split in wanted if not getattr(data_args, f"{split}_file")]
    dataset: dict[str, Source] = {}
    if data_args.data_dir:
        dataset = _original_files(data_args)
    elif missing and (data_args.dataset_name or data_args.task_name):
        name, config = data_args.dataset_name or "nyu-mll/glue", data_args.dataset_config_name
        config = data_args.task_name if name in ("glue", "nyu-mll/glue") else config
        named = replace(data_args, dataset_name=name, dataset_config_name=config)
        dataset = sources.open_dataset(named, model_args)
    # MNLI has two sets of each kind. The matched one takes the usual place.
    dataset = {split.removesuffix("_matched"): source for split, source in dataset.items()}
    found = sources.find_sources(data_args, args, dataset, sources.may_be_held_out(data_args, args))
    for split in missing:
        if other := dataset.get(f"{split}_mismatched"):
            found[f"{split}_mm"], args.provenance.data[f"{split}_mm"] = other, other.digest
    sources.name_unused(data_args, dataset, found)
    return found


def _original_files(data_args: GlueDataArguments) -> dict[str, Source]:
    assert data_args.task is not None
    folder = Path(str(data_args.data_dir)).expanduser()
    if (folder / data_args.task.folder).is_dir():  # the folder of all tasks
        folder /= data_args.task.folder
    found = {}
    for path in sorted(folder.glob("*.tsv")):
        headerless = data_args.task_name == "cola" and path.stem != "test"
        names = COLA_COLUMNS if headerless else None
        layout = replace(sources.layout_of(data_args), delimiter="\t", column_names=names, quotechar="")
        found[path.stem.replace("dev", "validation")] = sources.file_source(path, layout)
    if not found:
        raise UserError(f"--data_dir: there are no .tsv files in {folder}.")
    return found
