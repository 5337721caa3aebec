"""Writes that happen whole or not at all, and the list of the files that everyrank wrote."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import UserError

PARTIAL = ".partial-"
MANIFEST = ".everyrank_files"


def to_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n"


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Give a failed write, which libraries report in many ways, one clear message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass the system's error on as text.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        existing = next(path for path in target.absolute().parents if path.exists())
        raise UserError(
            f"Could not write {target}: {error}. That disk has {shutil.disk_usage(existing).free >> 20:,} MB "
            "free. What was saved before is intact: mend this, then run the same command again."
        ) from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, from which a rename is atomic."""
    stage = folder / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    stage.mkdir(parents=True)
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def sync(*paths: Path) -> None:
    """Without this, a power cut can keep a rename and lose the data."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def new_files(folder: Path, name: str) -> Iterator[Path]:
    """Yield an empty folder, and move what the block writes there into `folder`."""
    with writing(folder / name), staging(folder) as stage:
        yield stage
        # A model folder loads once its config is there, so the config goes last.
        staged = sorted(files_in(stage), key=lambda path: path.name.endswith("config.json"))
        sync(*staged)
        for path in staged:
            target = folder / path.relative_to(stage)
            claim(folder, target)
            path.replace(target)


def write_text(folder: Path, name: str, text: str) -> None:
    with new_files(folder, name) as stage:
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).write_text(text, encoding="utf-8")


def remove_folder(path: Path) -> None:
    """Rename first, so that a half-deleted folder never goes by its real name."""
    with staging(path.parent) as stage, suppress(FileNotFoundError):
        path.rename(stage / "old")


def claim(folder: Path, path: Path) -> None:
    """Make room for `path`, and list it as a file that --overwrite_output_dir may remove."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_relative_to(folder) and path not in claimed(folder):
        with (folder / MANIFEST).open("a", encoding="utf-8") as manifest:
            manifest.write(f"{path.relative_to(folder)}\n")


def claimed(folder: Path) -> list[Path]:
    manifest = folder / MANIFEST
    names = manifest.read_text(encoding="utf-8").splitlines() if manifest.exists() else []
    # The folder may have come from someone else, so its list gets no say outside it.
    return [
        folder / name for name in names if (folder / name).parent.resolve().is_relative_to(folder.resolve())
    ]
