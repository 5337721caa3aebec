"""Each split as a table of id, text, text_pair and label. Labels are still as the user wrote them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import datasets

from utils_common import TrainingArguments, UserError
from utils_common.cache import Cache
from utils_common.console import log
from utils_common.data import sources, user_columns
from utils_common.data.cells import as_name, as_number, is_blank
from utils_common.data.csv_files import Layout
from utils_common.data.sources import Source
from utils_common.data.text_files import BadRows
from utils_common.flags import ModelArguments

from .columns import Columns, known_names, pick_columns
from .flags import GlueDataArguments
from .tasks import COLA_COLUMNS

PLACE = "place in the file"  # for messages
NUMBER = "number in the file"  # from 0, whatever was skipped
FEATURES = datasets.Features(
    dict.fromkeys(("id", "text", "text_pair", "label", PLACE, user_columns.PACKED), datasets.Value("string"))
    | {NUMBER: datasets.Value("int64")}
)


@dataclass
class Examples:
    tables: dict[str, datasets.Dataset]  # train, validation, test and, for MNLI, validation_mm and test_mm
    class_names: list[str] | None  # what class ids stand for, where the task or the data set says


def read_examples(
    data_args: GlueDataArguments, model_args: ModelArguments, args: TrainingArguments, cache: Cache
) -> Examples:
    task, known = data_args.task, sorted(known_names(data_args))
    examples = Examples({}, list(task.labels) if task and task.labels else None)
    first: Columns | None = None
    for split, source in _find_sources(data_args, model_args, args).items():
        row = next(source.rows(known, BadRows(data_args.skip_bad_rows)), None)
        if row is None:
            raise UserError(f"{source.name} has no rows.")
        is_test = split.startswith("test")
        columns = pick_columns(source.name, list(row.cells), data_args, first, needs_label=not is_test)
        first = first or columns
        declared = source.class_names(columns.label) if columns.label else None
        if declared and examples.class_names and declared != examples.class_names and not task:
            raise UserError(f"{source.name} numbers its classes in another way than the other splits do.")
        examples.class_names = examples.class_names or declared
        settings = {"source": source, "columns": columns, "known": known, "is_test": is_test}
        table = examples.tables[split] = cache.rows(_read, FEATURES, **settings, skip=data_args.skip_bad_rows)
        if not len(table):
            raise UserError(f"{source.name} has no good rows.")
        picked = f"text: {' + '.join(columns.texts)}; label: {columns.label or 'none'}"
        log.info(f"{split}: {len(table):,} rows in {source.name} ({picked})")
    return examples


def _read(
    notes: list[str], source: Source, columns: Columns, known: list[str], is_test: bool, skip: bool
) -> Iterator[dict[str, object]]:
    bad_rows, total = BadRows(skip), 0.0
    pair = columns.texts[1] if len(columns.texts) == 2 else None
    ours = {"id": columns.id, "text": columns.texts[0], "text_pair": pair, "label": columns.label}
    for row in source.rows(known, bad_rows):
        with bad_rows:
            # Real pairs, as in QQP, have an empty half now and then. A test row always gets a prediction.
            texts = [
                row.text(name, may_be_blank=is_test or len(columns.texts) == 2) for name in columns.texts
            ]
            unlabelled = columns.label is None or (is_test and is_blank(row.cells.get(columns.label)))
            value = as_number(row.cells.get(columns.label or ""))
            if texts[0].strip().lower() in ("total", "sum") and value and math.isclose(value, total):
                raise row.bad("this looks like a spreadsheet's row of totals")
            total += value or 0
            has_id = columns.id is not None and not is_blank(row.cells.get(columns.id))
            yield {
                "id": as_name(row.text(str(columns.id))) if has_id else str(row.number),
                "text": texts[0].strip(),
                "text_pair": texts[1].strip() if len(texts) == 2 else None,
                "label": None if unlabelled else as_name(row.text(str(columns.label))),
                PLACE: row.place,
                NUMBER: row.number,
                user_columns.PACKED: user_columns.pack(row, ours),
            }
    notes += bad_rows.summary()
    if is_test and bad_rows.empty:
        notes.append(
            f"{source.name}: {bad_rows.empty:,} empty rows get no prediction. The others keep their index."
        )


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
        dataset = sources.open_dataset(
            replace(data_args, dataset_name=name, dataset_config_name=config), model_args
        )
    # MNLI has two sets of each kind. The matched one takes the usual place.
    dataset = {split.removesuffix("_matched"): source for split, source in dataset.items()}
    found = sources.find_sources(data_args, args, dataset)
    for split in missing:
        if other := dataset.get(f"{split}_mismatched"):
            found[f"{split}_mm"], args.provenance.data[f"{split}_mm"] = other, other.digest
    return found


def _original_files(data_args: GlueDataArguments) -> dict[str, Source]:
    assert data_args.task is not None
    folder = Path(str(data_args.data_dir)).expanduser()
    if (folder / data_args.task.folder).is_dir():  # the folder of all tasks
        folder /= data_args.task.folder
    found = {}
    for path in sorted(folder.glob("*.tsv")):
        headerless = data_args.task_name == "cola" and path.stem != "test"
        layout = Layout(data_args.encoding, "\t", COLA_COLUMNS if headerless else None, quotechar="")
        found[path.stem.replace("dev", "validation")] = sources.file_source(path, layout)
    if not found:
        raise UserError(f"--data_dir: there are no .tsv files in {folder}.")
    return found
