"""From the data flags to rows, whether they are in files, in a folder or on the hub."""

import copy
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq

from .. import private
from ..arguments import TrainingArguments
from ..console import log
from ..display import first_few
from ..errors import UserError
from ..flags import DataArguments, ModelArguments, split_commas
from . import rows, splits
from .cells import Row, column_key
from .csv_files import Layout, read_csv
from .excel_files import read_excel
from .fasttext_files import is_fasttext, read_fasttext
from .folders import expand, files_by_split
from .json_files import as_row, read_json
from .rows import Rows
from .text_files import BadRows, kind_of, read_lines

HUB_OWNERS = {"squad": "rajpurkar", "squad_v2": "rajpurkar", "glue": "nyu-mll", "wikitext": "Salesforce"}
TABLES = (".csv", ".tsv", ".tab")
JSON = (".json", ".jsonl", ".ndjson")
TEXT = (".txt", ".text", ".md", ".raw")
TEXT_PART_CHARACTERS = 1 << 16

T = TypeVar("T")


@dataclass
class Source:
    """One split: local files, or a data set that `datasets` has opened."""

    name: str
    paths: list[Path] = field(default_factory=list)
    layout: Layout = Layout()
    dataset: Rows = None
    commit: str | None = None  # on the hub
    _read_as: dict[Path, tuple[object, str]] = field(default_factory=dict)  # each file's stamp and digest

    @cached_property
    def digest(self) -> str:
        if self.paths:
            self._read_as = {path: (_stamp(path), rows.file_digest(path)) for path in self.paths}
            digests = [self._read_as[path][1] for path in self.paths]
            return digests[0] if len(digests) == 1 else rows.digest(digests)
        if isinstance(self.dataset, datasets.Dataset):
            return private.fingerprint(self.dataset)
        stream = self.dataset
        return rows.digest([stream.info.dataset_name, stream.config_name, str(stream.split)])

    def record(self, split: str, args: TrainingArguments) -> None:
        """Make this content a part of the run's identity and its record."""
        args.provenance.data[split] = self.digest
        if self.commit:
            args.provenance.data["dataset_commit"] = self.commit
            if split == "train":
                args.provenance.task["dataset_commit"] = self.commit

    @property
    def is_text(self) -> bool:
        return bool(self.paths) and all(kind_of(path) in TEXT for path in self.paths)

    @property
    def is_arrow(self) -> bool:
        return self.dataset is not None or any(kind_of(path) == ".parquet" for path in self.paths)

    def class_names(self, column: str) -> list[str] | None:
        """The names behind a column of class ids, where the data set declares them."""
        features = self.dataset.features if self.dataset is not None else None
        if self.paths and kind_of(self.paths[0]) == ".parquet":
            features = datasets.Features.from_arrow_schema(pq.read_schema(self.paths[0]))
        named = {column_key(name): feature for name, feature in (features or {}).items()}
        feature = named.get(column)
        return getattr(getattr(feature, "feature", feature), "names", None)  # it may be a list of classes

    def rows(self, known: Collection[str], bad_rows: BadRows) -> Iterator[Row]:
        """`known` holds the column names that the task expects. They help to find a table's header."""
        if self.dataset is not None:
            yield from _numbered(self.name, self.dataset)
        following = 0
        for path in self.paths:
            before, file = following, str(path)  # the rows of a split are numbered through all its files
            for row in self._while_unchanged(path, self._read(path, known, bad_rows)):
                row.number, row.file = row.number + before, file
                following = row.number + 1
                yield row

    def documents(self) -> Iterator[Iterator[str]]:
        """For text files: each file's lines. A very long line comes in parts."""
        for path in self.paths:
            yield self._while_unchanged(path, read_lines(path, self.layout.encoding, TEXT_PART_CHARACTERS))

    def _read(self, path: Path, known: Collection[str], bad_rows: BadRows) -> Iterator[Row]:
        if kind_of(path) in JSON:
            return read_json(path, self.layout.encoding, bad_rows)
        if kind_of(path) == ".parquet":
            return _read_parquet(path)
        if kind_of(path) == ".xlsx":
            return read_excel(path, self.layout, known, bad_rows)
        is_table = kind_of(path) == ".csv" or self.layout.delimiter or self.layout.column_names
        if not is_table and is_fasttext(path, self.layout.encoding):
            return read_fasttext(path, self.layout.encoding)
        if kind_of(path) in TABLES or self.layout.delimiter or kind_of(path) == ".txt":
            return read_csv(path, self.layout, known, bad_rows)
        raise UserError(
            f"{path}: cannot tell the format from the name. Save it as .csv, .tsv, .xlsx, .json, .jsonl "
            "or .parquet or, for run_clm.py, as .txt."
        )

    def _while_unchanged(self, path: Path, items: Iterator[T]) -> Iterator[T]:
        """The run is known by the file's digest, so nothing read from another content may get through."""
        name, checked = str(path), None
        for item in items:
            if (stamp := _stamp(name)) != checked or stamp is None:
                self._require_unchanged(path)
                checked = stamp
            yield item
        self._require_unchanged(path)

    def _require_unchanged(self, path: Path) -> None:
        if path in self._read_as and (stamp := _stamp(path)) != self._read_as[path][0]:
            digest = self._read_as[path][1]
            if stamp is None or rows.file_digest(path) != digest:
                raise UserError(f"{path} has changed since this run began. Put it back, or start anew.")
            self._read_as[path] = stamp, digest  # it was only touched


def _stamp(path: Path | str) -> object:
    try:
        facts = os.stat(path)
    except FileNotFoundError:
        return None
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _numbered(name: str, records: Iterable[object]) -> Iterator[Row]:
    return (as_row(f"{name}, row {number + 1}", record, number) for number, record in enumerate(records))


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=256)
            yield from _numbered(str(path), (record for batch in batches for record in batch.to_pylist()))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def layout_of(data_args: DataArguments) -> Layout:
    delimiter = {"\\t": "\t", "tab": "\t"}.get(data_args.delimiter or "", data_args.delimiter)
    if delimiter is not None and len(delimiter) != 1:
        raise UserError("--delimiter takes one character, or `tab`.")
    quotechar = "" if data_args.quotechar in ("none", "None") else data_args.quotechar
    if quotechar and (len(quotechar) != 1 or quotechar.isspace() or quotechar in (delimiter or ",;|")):
        raise UserError("--quotechar takes one character that is no delimiter, or `none`.")
    names = tuple(split_commas(data_args.column_names) or ()) or None
    return replace(
        Layout(data_args.encoding, delimiter, names, quotechar, data_args.sheet_name),
        id_column=data_args.id_column_name,
        kept_columns=tuple(split_commas(data_args.keep_columns) or ()),
        ignored_marks=tuple(map(column_key, split_commas(data_args.ignore_marks) or ())),
        drops_rejected=data_args.drop_rejected_rows,
    )


def file_source(given: str | Path | Sequence[str], layout: Layout) -> Source:
    """One split, from one path or glob or from several."""
    words = [Path(word).expanduser() for word in ([given] if isinstance(given, str | Path) else given)]
    if len(words) == 1 and (words[0] / "state.json").is_file():  # a folder from Dataset.save_to_disk
        return _saved_source(words[0], layout)
    paths = expand(words)
    name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    return Source(name, paths, layout)


def _saved_source(folder: Path, layout: Layout) -> Source:
    source = Source(str(folder), layout=layout, dataset=datasets.load_from_disk(folder))
    source.digest = rows.digest([rows.file_digest(path) for path in sorted(folder.glob("data-*.arrow"))])
    return source


def open_dataset(
    data_args: DataArguments, model_args: ModelArguments, streaming: bool = False
) -> dict[str, Source]:
    """Every split of --dataset_name."""
    name, config = hub_name(str(data_args.dataset_name)), data_args.dataset_config_name
    if name != data_args.dataset_name and Path(short := str(data_args.dataset_name)).is_dir():
        log.warning(f"{short} means {name} on the hub. For the folder of that name, write ./{short}.")
    folder, layout = Path(name).expanduser(), layout_of(data_args)
    if (folder / "dataset_dict.json").is_file():
        names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return {split: _saved_source(folder / split, layout) for split in names}
    if (folder / "state.json").is_file():
        return {"train": _saved_source(folder, layout)}
    try:
        if folder.is_dir():  # `datasets` says which files make a split; our reader keeps their cells as text
            found = files_by_split(folder, config, model_args.cache_dir)
            return {split: Source(f"{name} ({split})", paths, layout) for split, paths in found.items()}
        commit = _commit(name, data_args.dataset_revision, model_args.token)
        options = {"cache_dir": model_args.cache_dir, "token": model_args.token, "streaming": streaming}
        parts = datasets.load_dataset(name, config, revision=commit or data_args.dataset_revision, **options)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the data set {name}: {error}") from None
    return {split: Source(f"{name} ({split})", [], layout, parts[split], commit) for split in parts}


def hub_name(name: str) -> str:
    return f"{HUB_OWNERS[name]}/{name}" if name in HUB_OWNERS else name


def _commit(name: str, revision: str | None, token: str | None) -> str | None:
    """None where the hub does not answer. `datasets` then uses its cache, or says what is wrong."""
    with suppress(Exception):  # each HTTP library has errors of its own
        return huggingface_hub.HfApi().dataset_info(name, revision=revision, token=token, timeout=30).sha
    return None


def wanted_splits(args: TrainingArguments) -> list[str]:
    flags = {"train": args.do_train, "validation": args.do_eval, "test": args.do_predict}
    return [split for split, wanted in flags.items() if wanted]


def may_be_held_out(data_args: DataArguments, args: TrainingArguments) -> list[str]:
    return ["validation"] if args.do_train and data_args.validation_split_percentage else []


def find_source(split: str, data_args: DataArguments, dataset: dict[str, Source]) -> Source | None:
    """A file named for the split comes before the data set's own."""
    if words := data_args.files[split]:
        return file_source(words, layout_of(data_args))
    name = getattr(data_args, f"{split}_split_name")
    if name and name not in dataset:
        raise UserError(f"--{split}_split_name: there is no split {name} (there is: {', '.join(dataset)}).")
    return dataset.get(name or split)


def find_sources(
    data_args: DataArguments, args: TrainingArguments, dataset: dict[str, Source], may_lack: Collection[str]
) -> dict[str, Source]:
    """The source of each split that this run needs, and of no other."""
    sources: dict[str, Source] = {}
    for split in wanted_splits(args):
        if split == "validation" and len(data_args.files[split]) > 1:
            named = splits.name_each(data_args.files[split])
            sources |= {name: file_source(path, layout_of(data_args)) for name, path in named.items()}
        elif source := find_source(split, data_args, dataset):
            sources[split] = source
        elif split not in may_lack:
            other = f"--{split}_split_name (there is: {', '.join(dataset)})" if dataset else "--dataset_name"
            raise UserError(f"This run needs {split} data. Give --{split}_file, or {other}.")
    for split, source in sources.items():
        source.record(split, args)
    return sources


def name_unused(data_args: DataArguments, dataset: dict[str, Source], used: dict[str, Source]) -> None:
    """Log the files and splits that were given, and that this run has no use for."""
    phases, read = set(map(splits.phase_of, used)), {path for one in used.values() for path in one.paths}
    for split, words in data_args.files.items():
        if words and splits.phase_of(split) not in phases and not read.issuperset(map(Path, words)):
            log.info(f"Not used without --do_{splits.phase_of(split)}: {first_few(words, len(words))}")
    for split, source in dataset.items():
        if not any(source is one for one in used.values()):
            log.info(f"Not used: the split {split}" + "".join(f", {path}" for path in source.paths))


def row_limit(split: str, data_args: DataArguments) -> int | None:
    """--max_train_samples, --max_eval_samples or --max_predict_samples."""
    return getattr(data_args, f"max_{splits.phase_of(split)}_samples")


def without_absent(data_args: T, taken: Collection[str], columns: Collection[str]) -> T:
    """Copy the flags, but for the columns that a model was saved with and that this file does not have."""
    fitted = copy.copy(data_args)
    for name in (name for name in taken if name.endswith("_column_name")):
        if not set(map(column_key, getattr(fitted, name).split(","))) <= set(columns):
            setattr(fitted, name, None)
    return fitted
