"""Writes that happen whole or not at all, and checksums that notice later damage."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from ..errors import UserError

PARTIAL = ".partial-"


def to_json(value: object) -> str:
    return valid_json(json.dumps(value, indent=2, ensure_ascii=False, default=str)) + "\n"


def valid_json(text: str) -> str:
    """Replace what Python writes and JSON lacks: NaN by null, and Infinity by a number that reads as it."""
    words = {"NaN": "null", "Infinity": "1e999"}
    if not any(word in text for word in words):
        return text
    return re.sub(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity', lambda found: words.get(found[0], found[0]), text)


def read_json(path: Path, required: Collection[str] = ()) -> dict:
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        value = None
    if not isinstance(value, dict) or not all(name in value for name in required):
        raise UserError(f"{path} is damaged. Put a good copy back, or move it away.")
    return value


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
def staging(folder: Path, name: str = "") -> Iterator[Path]:
    """A hidden folder on the same disk, from which a rename is atomic."""
    stage = folder / f"{PARTIAL}{name or uuid.uuid4().hex[:8]}"
    stage.mkdir(parents=True)
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def require_renaming(folder: Path) -> None:
    """Refuse a disk that cannot rename a folder or replace a file, as every save here does."""
    with staging(folder) as stage:
        (stage / "folder").mkdir()
        for name in ("old", "new"):
            (stage / "folder" / name).touch()
        try:
            (stage / "folder/new").replace(stage / "folder/old")
            (stage / "folder").rename(stage / "renamed")
        except OSError as error:
            raise UserError(
                f"The disk of {folder} cannot rename ({error.strerror}), so no save there is safe. "
                "Is it a mounted bucket? Put --output_dir on an ordinary disk, and copy it to the bucket "
                "afterwards."
            ) from None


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


def remove_folder(path: Path) -> None:
    """Rename first, so that a half-deleted folder never goes by its real name."""
    with staging(path.parent) as stage, suppress(FileNotFoundError):
        path.rename(stage / "old")


def checksums(folder: Path) -> dict[str, str]:
    """They guard against damage, not against forgery, so speed decides the hash."""
    return {str(path.relative_to(folder)): _checksum(path) for path in files_in(folder)}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def write_index(path: Path, index: dict) -> None:
    """Write a folder's index last: it gets a checksum of each file beside it, and one of itself."""
    index = json.loads(to_json(index | {"checksums": checksums(path.parent)}))
    path.write_text(to_json(index | {"checksum": _own_checksum(index)}), encoding="utf-8")


def _own_checksum(index: dict) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps({k: v for k, v in index.items() if k != "checksum"}).encode())


def is_intact(path: Path) -> bool:
    """Whether an index and its files are as they were written. Each check applies where it has the sum."""
    try:
        index = read_json(path)
        if "checksum" in index and index["checksum"] != _own_checksum(index):
            return False
        return all(_checksum(path.parent / name) == one for name, one in index.get("checksums", {}).items())
    except (OSError, UserError):
        return False
