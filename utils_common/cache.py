"""Preprocessed tables on disk, found again by what went into them: content, settings and code."""

import copy
import gc
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from operator import length_hint
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features
from datasets.fingerprint import get_temporary_cache_files_directory
from datasets.table import MemoryMappedTable, concat_tables
from filelock import BaseFileLock

from .console import log, tell
from .data import user_columns
from .data.cache_keys import AS_CACHED, key_of
from .data.user_columns import PACKED
from .distributed import ranks
from .errors import UserError
from .flags import DataArguments, ModelArguments
from .storage import files, lock

ROWS_A_BATCH = 1000
BYTES_A_BATCH = 200_000  # a tokenizer takes some hundred times its text while it works
ABOUT = "about.json"


class Cache:
    """Use it inside `rank_zero_first()`. Then each table is made once for each disk."""

    def __init__(self, model_args: ModelArguments, data_args: DataArguments) -> None:
        home = model_args.cache_dir or datasets.config.HF_DATASETS_CACHE
        self.folder = Path(home).expanduser() / "everyrank"
        self.overwrite = data_args.overwrite_cache
        self.workers = data_args.preprocessing_num_workers or 1
        self._clear_abandoned()

    def rows(self, read: Callable[..., Iterable[dict]], features: Features, **settings: object) -> Dataset:
        """The table that `read(notes, **settings)` yields. Lines added to `notes` are logged on each use."""

        def build(folder: Path, notes: list[str]) -> None:
            path, schema = str(folder / "rows.arrow"), features.arrow_schema
            with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
                for chunk in _chunks(read(notes, **settings)):
                    writer.write_table(pa.Table.from_pylist(chunk, schema))

        return self._entry(build, read, settings)

    def map(self, function: Callable, table: Dataset, **settings: object) -> Dataset:
        """The table of what `function(batch, **settings)` returns for the batches of `table`."""

        def build(folder: Path, notes: list[str]) -> None:
            packed = table.data[PACKED].chunks if PACKED in table.column_names else ()
            names = user_columns.names_in(cell for part in packed for cell in part.unique().to_pylist())
            spans = Dataset.from_list(_spans(table))
            workers = min(self.workers, len(spans))

            def convert(span: dict) -> object:
                batch = user_columns.unpack(table[span["start"][0] : span["stop"][0]], names)
                batch.start = span["start"][0]
                return function(batch, **settings)

            spans.map(
                convert,
                batched=True,
                batch_size=1,
                remove_columns=spans.column_names,
                num_proc=workers if workers > 1 else None,
                cache_file_name=str(folder / "rows.arrow"),
                new_fingerprint="unused",
                desc="Tokenising",
            )

        return self._entry(build, function, [table, settings])

    def last_of(self, make: Callable[..., Dataset], **settings: object) -> Dataset:
        """The table that `make(cache, **settings)` returns. Those that it makes on the way are not kept."""

        def build(folder: Path, notes: list[str]) -> None:
            with files.staging(folder) as scratch:
                passing = copy.copy(self)
                passing.folder = scratch
                for part in make(passing, **settings).cache_files:
                    path = Path(part["filename"]).resolve()
                    path.rename(folder / path.name)

        return self._entry(build, make, settings)

    def _entry(self, build: Callable[[Path, list[str]], None], function: Callable, inputs: object) -> Dataset:
        key = key_of(function, inputs)
        entry = self.folder / key
        if not self._is_usable(entry):
            with files.writing(entry), self._lock(key):  # a second job waits here, and then finds it made
                self._clear_abandoned(key)
                if not self._is_usable(entry):
                    if entry.exists() and not self.overwrite:
                        log.warning(f"The cache entry {entry} is damaged, and is made again.")
                    self._build(entry, build)
        for note in files.read_json(entry / ABOUT)["notes"]:
            tell(note)
        return _opened(entry)

    def _is_usable(self, entry: Path) -> bool:
        try:
            about = files.read_json(entry / ABOUT, ("job", "notes", "checksum"))
        except (OSError, UserError):
            return False
        if self.overwrite and about["job"] != ranks.job_id():
            return False
        return ranks.local_rank() != 0 or files.is_intact(entry / ABOUT)  # a node's first rank comes first

    def _build(self, entry: Path, build: Callable[[Path, list[str]], None]) -> None:
        with files.staging(self.folder, entry.name) as stage:
            notes: list[str] = []
            with _quick_garbage_collection():
                build(stage, notes)
            files.write_index(stage / ABOUT, {"job": ranks.job_id(), "notes": notes})
            files.sync(*files.files_in(stage))
            files.remove_folder(entry)
            stage.rename(entry)

    def _lock(self, key: str) -> BaseFileLock:
        return lock.lock_at(self.folder / "locks" / key)

    def _clear_abandoned(self, own_key: str = "") -> None:
        """A half-made entry whose lock is free was left by a job that died."""
        for stage in self.folder.glob(f"{files.PARTIAL}*"):
            key = stage.name.removeprefix(files.PARTIAL)
            with suppress(OSError), nullcontext() if key == own_key else self._lock(key).acquire(timeout=0):
                shutil.rmtree(stage)


@contextmanager
def _quick_garbage_collection() -> Iterator[None]:
    """Put off full collections. Rows set off many, and each goes through all the libraries' objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _opened(entry: Path) -> Dataset:
    """Through links in a folder of this process's own.

    `datasets` stores what a script maps, filters or shuffles beside a table's files, and would reuse it
    after the script's helpers have changed.
    """
    view = Path(tempfile.mkdtemp(dir=get_temporary_cache_files_directory()))
    parts = []
    for path in sorted(entry.glob("*.arrow")):
        (view / path.name).symlink_to(path.resolve())
        parts.append(MemoryMappedTable.from_file(str(view / path.name)))
    return Dataset(concat_tables(parts), fingerprint=AS_CACHED + entry.name)


def _chunks(rows: Iterable[dict]) -> Iterator[list[dict]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(map(length_hint, row.values()))
        if len(chunk) == ROWS_A_BATCH or size > BYTES_A_BATCH:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _spans(table: Dataset) -> list[dict[str, int]]:
    """Cut the rows into batches that are bounded by their text too."""
    sizes = [np.zeros(0, dtype=int)]
    for part in table.with_format("arrow").iter(ROWS_A_BATCH):
        texts = (column for column in part.columns if column.type in (pa.string(), pa.large_string()))
        lengths = (pc.binary_length(text).fill_null(0).to_numpy() for text in texts)
        sizes.append(sum(lengths, np.zeros(len(part), int)))
    ends, spans, start = np.concatenate(sizes).cumsum(), [], 0
    while start < len(ends):
        fitting = int(ends.searchsorted((ends[start - 1] if start else 0) + BYTES_A_BATCH, side="right"))
        stop = min(max(fitting, start + 1), start + ROWS_A_BATCH)
        spans.append({"start": start, "stop": stop})
        start = stop
    return spans


def token_type(tokenizer: Sized) -> str:
    return "uint16" if len(tokenizer) <= 2**16 else "int32"
