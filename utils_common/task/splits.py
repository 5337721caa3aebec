"""Which rows a run uses: those held out for validation, the first few, and those that two splits share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np
from datasets import Dataset, Features

from ..arguments import TrainingArguments
from ..cache import Cache
from ..console import log, tell
from ..data import rows, sources
from ..data.splits import in_phase
from ..display import CAVEAT
from ..errors import UserError
from ..flags import DataArguments, ModelArguments

Tables = dict[str, Dataset]  # by split
EachRow = Callable[[Dataset], Sequence[Hashable]]


def read_tables(
    read: Callable[..., Iterator[dict]],
    columns: Features,
    data_args: DataArguments,
    model_args: ModelArguments,
    args: TrainingArguments,
    cache: Cache,
    **settings: object,
) -> Tables:
    """Read each split that the run needs, as the cached table of what `read` yields for its source.

    `read` gets the cache's notes, `source`, `split`, `skip`, the `limit` of used rows, and `settings`.
    """
    dataset = sources.open_dataset(data_args, model_args) if data_args.dataset_name else {}
    found = sources.find_sources(data_args, args, dataset, sources.may_be_held_out(data_args, args))
    sources.name_unused(data_args, dataset, found)
    tables = {}
    for split, source in found.items():
        limit = None if split == "train" and holds_out(found, args) else sources.row_limit(split, data_args)
        options = {"source": source, "split": split, "skip": data_args.skip_bad_rows, "limit": limit}
        tables[split] = cache.rows(read, columns, **options, **settings)
        if not len(tables[split]):
            raise UserError(f"{source.name} has no good rows.")
        log.info(f"{split}: {len(tables[split]):,} rows in {source.name}")
    return tables


def holds_out(found: Iterable[str], args: TrainingArguments) -> bool:
    return args.do_eval and not in_phase(found, "eval")


def each(column: str, function: Callable) -> EachRow:
    return lambda table: list(map(function, table[column][:]))


def choose_rows(
    tables: Tables,
    keys: EachRow,
    strata: EachRow,
    data_args: DataArguments,
    args: TrainingArguments,
    groups: EachRow | None = None,
) -> Tables:
    """Hold out validation rows if there are none, apply --max_*_samples, and count the overlap.

    Rows with one key are copies. A group, by default a row and its copies, is never split.
    """
    if holds_out(tables, args):
        whole, percentage = tables["train"], data_args.validation_split_percentage
        parts = hold_out((groups or keys)(whole), strata(whole), percentage, args.seed_for_data)
        kept, held = (whole.select(part, keep_in_memory=True) for part in parts)
        tables, args.provenance.held_out = tables | {"train": kept, "validation": held}, held["id"][:]
        count = f"{len(held):,} rows are held out ({percentage:g}%)"
        log.info(f"validation: {count}; train_held_out_ids.json lists them")
    limits = {split: sources.row_limit(split, data_args) for split in tables}
    tables = tables | {split: rows.head(tables[split], limit) for split, limit in limits.items() if limit}
    if args.do_train and args.do_eval:
        trained = set(keys(tables["train"]))
        for split in in_phase(tables, "eval"):
            note_overlap(split, sum(key in trained for key in keys(tables[split])), len(tables[split]), args)
    return tables


def hold_out(groups: Sequence, strata: Sequence, percentage: float, seed: int) -> tuple[list[int], list[int]]:
    """The rows to train on and those held out. A group stays whole, and each stratum gives its share."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for number, name in enumerate(groups):
        members[name].append(number)
    shuffled = list(members.values())
    np.random.default_rng(seed).shuffle(shuffled)
    shuffled.sort(key=lambda group: str(strata[group[0]]))
    left, held, seen = Counter(strata), list[int](), 0
    for group in shuffled:
        seen += len(group)
        taken = Counter(strata[number] for number in group)
        is_due = len(held) + len(group) / 2 <= seen * percentage / 100
        leaves_each_a_row = all(left[stratum] > count for stratum, count in taken.items())
        if is_due and leaves_each_a_row:
            held += group
            left -= taken
    if not held:
        raise UserError(
            f"There are too few different rows to hold out {percentage:g}%. Give --validation_file, or raise "
            "--validation_split_percentage."
        )
    return sorted(set(range(len(groups))).difference(held)), sorted(held)


def note_overlap(split: str, shared: int, rows: int, args: TrainingArguments) -> None:
    args.provenance.overlap[split] = shared
    if shared:
        tell(
            f"{CAVEAT}{shared:,} of the {rows:,} {split} rows are also training rows, which flatters scores."
        )


def labelled_or_not(table: Dataset, *labels: str) -> Dataset:
    """Drop a test table's label columns unless every row has a label."""
    if None not in (cells := table[labels[0]][:]):
        return table
    if any(cells):
        log.warning("Some test rows have no label, so there will be predictions but no scores.")
    return table.remove_columns(list(labels))
