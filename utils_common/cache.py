"""Preprocessed tables on disk, found again by what went into them: content, settings and code."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import MemoryMappedTable, concat_tables
from filelock import FileLock

from .batching import batches
from .console import log
from .data import user_columns
from .data.cache_keys import key_of
from .distributed import ranks
from .errors import UserError
from .flags import DataArguments, ModelArguments
from .storage import files

ROWS_A_BATCH = 256
ABOUT = "about.json"


class Cache:
    """Use it inside `rank_zero_first()`. Then each table is made once for each disk."""

    def __init__(self, model_args: ModelArguments, data_args: DataArguments) -> None:
        self.folder = (
            Path(model_args.cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser() / "everyrank"
        )
        self.overwrite = data_args.overwrite_cache
        self.workers = data_args.preprocessing_num_workers or 1
        self._clear_abandoned()

    def rows(
        self, read: Callable[..., Iterable[dict]], features: datasets.Features, **settings: object
    ) -> datasets.Dataset:
        """The table that `read(notes, **settings)` yields. Lines added to `notes` are logged on each use."""

        def build(folder: Path, notes: list[str]) -> None:
            schema = features.arrow_schema
            with (
                pa.OSFile(str(folder / "rows.arrow"), "wb") as file,
                pa.ipc.new_stream(file, schema) as writer,
            ):
                for chunk in batches.chunks(read(notes, **settings), ROWS_A_BATCH):
                    writer.write_table(pa.Table.from_pylist(chunk, schema))

        return self._entry(build, read, settings)

    def map(self, function: Callable, table: datasets.Dataset, **settings: object) -> datasets.Dataset:
        """The table of what `function(batch, **settings)` returns for the batches of `table`."""

        def build(folder: Path, notes: list[str]) -> None:
            packed = table[user_columns.PACKED] if user_columns.PACKED in table.column_names else ()
            names = user_columns.names_in(packed)
            table.map(
                lambda batch: function(user_columns.unpack(batch, names), **settings),
                batched=True,
                batch_size=ROWS_A_BATCH,
                remove_columns=table.column_names,
                num_proc=min(self.workers, len(table)) if min(self.workers, len(table)) > 1 else None,
                cache_file_name=str(folder / "rows.arrow"),
                new_fingerprint="unused",
                desc="Tokenising",
            )

        return self._entry(build, function, [table, settings])

    def _entry(
        self, build: Callable[[Path, list[str]], None], function: Callable, inputs: object
    ) -> datasets.Dataset:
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
            log.info(note)
        parts = [MemoryMappedTable.from_file(str(path)) for path in sorted(entry.glob("*.arrow"))]
        return datasets.Dataset(concat_tables(parts), fingerprint=key)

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
            build(stage, notes)
            files.write_index(stage / ABOUT, {"job": ranks.job_id(), "notes": notes})
            files.sync(*files.files_in(stage))
            files.remove_folder(entry)
            stage.rename(entry)

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.folder / "locks" / key)

    def _clear_abandoned(self, own_key: str = "") -> None:
        """A half-made entry whose lock is free was left by a job that died."""
        for stage in self.folder.glob(f"{files.PARTIAL}*"):
            key = stage.name.removeprefix(files.PARTIAL)
            with suppress(OSError), nullcontext() if key == own_key else self._lock(key).acquire(timeout=0):
                shutil.rmtree(stage)
