"""Uploads to the Hub. Only what is put into a parcel is sent, never a folder of the user's."""

import json
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from transformers.utils.hub import hf_api

from ..console import log
from ..errors import UserError
from ..storage import files, owned

PATH_KEYS = ("name_or_path", "_file", "_path", "_dir", "_folder")


def is_local(name: str) -> bool:
    return os.path.exists(name) or name.startswith(("/", ".", "~"))


def _without_paths(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _without_paths(part, name) for name, part in value.items()}
    return None if isinstance(value, str) and key.endswith(PATH_KEYS) and is_local(value) else value


def pack(parcel: Path, folder: Path, names: Iterable[str]) -> None:
    """Hard links keep the files as they are now, whatever training does to the folder meanwhile."""
    for name in names:
        if name.endswith("config.json"):
            (parcel / name).parent.mkdir(parents=True, exist_ok=True)
            (parcel / name).write_text(
                files.to_json(_without_paths(json.loads((folder / name).read_bytes()))), "utf-8"
            )
        else:
            owned.link(folder / name, parcel / name)


class Uploader:
    """Sends parcels in the background, one after the other."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(max_workers=1)
        self.last: Future | None = None

    @property
    def is_busy(self) -> bool:
        return self.last is not None and not self.last.done()

    def send(self, parcel: Path, **where: str | None) -> Future:
        """`parcel` is deleted once it has been tried."""

        def upload() -> object:
            try:
                return hf_api().upload_folder(folder_path=parcel, **where)  # type: ignore[call-overload]
            except Exception as error:
                log.warning(f"An upload to {where['repo_id']} failed: {error}")
                raise
            finally:
                shutil.rmtree(parcel, ignore_errors=True)

        self.last = self.thread.submit(upload)
        return self.last

    def wait(self) -> object:
        """Only the last upload has to succeed, as it replaces the others."""
        last, self.last = self.last, None
        if last is not None and (error := last.exception()):
            raise UserError(
                f"The upload failed: {error}. The model and all results are saved in the output folder. "
                "Run the same command to try again."
            )
        return last and last.result()
