"""Preprocessed tables on disk, found again by what went into them: content, settings and code."""

import dataclasses
import inspect
import json
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import datasets
import pyarrow as pa
import tokenizers
import transformers
from datasets.fingerprint import Hasher
from datasets.table import MemoryMappedTable, concat_tables

from . import private
from .batching import batches
from .console import log
from .data import rows, user_columns
from .data.sources import Source
from .distributed import ranks
from .flags import DataArguments, ModelArguments
from .storage import files

ROWS_A_BATCH = 256


class Cache:
    """Use it inside `rank_zero_first()`. Then each table is made once for each disk."""

    def __init__(self, model_args: ModelArguments, data_args: DataArguments) -> None:
        self.folder = (
            Path(model_args.cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser() / "everyrank"
        )
        self.overwrite = data_args.overwrite_cache
        self.workers = data_args.preprocessing_num_workers or 1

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
        closure = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        versions = [transformers.__version__, tokenizers.__version__]
        key = Hasher.hash(json.dumps([_code(function), closure, inputs, versions], default=_describe))
        entry = self.folder / key
        about = entry / "about.json"
        # With --overwrite_cache, only an entry that this very job made is good enough.
        if entry.exists() and (
            not about.exists() or self.overwrite and files.read_json(about)["job"] != ranks.job_id()
        ):
            files.remove_folder(entry)
        if not entry.exists():
            with files.writing(entry), files.staging(self.folder) as stage:
                notes: list[str] = []
                build(stage, notes)
                (stage / about.name).write_text(
                    files.to_json({"job": ranks.job_id(), "notes": notes}), "utf-8"
                )
                files.sync(*files.files_in(stage))
                with suppress(OSError):  # another job on this disk got there first
                    stage.rename(entry)
        for note in files.read_json(about)["notes"]:
            log.info(note)
        parts = [MemoryMappedTable.from_file(str(path)) for path in sorted(entry.glob("*.arrow"))]
        return datasets.Dataset(concat_tables(parts), fingerprint=key)


def _code(function: Callable) -> list[str]:
    """Digests of our packages, of the function's file, and of the user's modules that it may call."""
    home = Path(inspect.getfile(function))
    root = Path(__file__).parent.parent
    paths = {
        home,
        *(path for name in ("common", "qa", "glue", "clm") for path in root.glob(f"utils_{name}/**/*.py")),
    }
    if home.parent.parent != root or not home.parent.name.startswith("utils_"):
        installed = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if file.startswith(f"{home.absolute().parent}/") and not file.startswith(installed):
                paths.add(Path(file))
    return [function.__qualname__, *sorted({rows.file_digest(path) for path in paths if path.is_file()})]


def _describe(value: object) -> object:
    if isinstance(value, Source):
        return [value.name, value.digest, value.layout]
    if inspect.isfunction(value):
        return [_code(value), [cell.cell_contents for cell in value.__closure__ or ()]]
    if isinstance(value, datasets.Dataset):
        return private.fingerprint(value)
    if hasattr(value, "backend_tokenizer"):
        # Each call leaves its truncation and padding behind, so a used tokenizer would look new.
        backend = json.loads(value.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        options = ("model_input_names", "truncation_side", "special_tokens_map", "split_special_tokens")
        return [backend, *(str(getattr(value, option)) for option in options)]
    if dataclasses.is_dataclass(value):
        return [
            type(value).__name__,
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
        ]
    return Hasher.hash(value)
