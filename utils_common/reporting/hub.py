"""Uploads to the Hub. Only what is put into a parcel is sent, never a folder of the user's."""

import atexit
import json
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from transformers.utils.hub import hf_api

from ..arguments import TrainingArguments
from ..errors import UserError
from ..storage import files, owned

PATH_KEYS = ("name_or_path", "_file", "_path", "_dir", "_folder")


def is_local(name: str) -> bool:
    return os.path.exists(name) or name.startswith(("/", ".", "~"))


def open_repository(args: TrainingArguments, token: str | None, private: bool | None) -> str:
    """Make the run's repository if it is new, and return its id. Refuse now what an upload would later."""
    name, token = args.hub_model_id or args.output_path.resolve().name, token or args.hub_token
    private = args.hub_private_repo if private is None else private
    try:
        # It passes over a refusal if the repository exists.
        name = hf_api().create_repo(name, token=token, private=private, exist_ok=True).repo_id
        hf_api().auth_check(name, token=token, write=True)
        has_revision = not args.hub_revision or hf_api().revision_exists(name, args.hub_revision, token=token)
    except Exception as error:  # each HTTP library has errors of its own
        raise UserError(
            f"--push_to_hub cannot write to {name}: {error}\nGive a token that may, as $HF_TOKEN or --token, "
            "or another --hub_model_id. With no network, leave --push_to_hub out and upload later."
        ) from None
    if not has_revision:
        raise UserError(f"--hub_revision: {name} has no branch {args.hub_revision}. Make it first.")
    return name


def _without_paths(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _without_paths(part, name) for name, part in value.items()}
    return None if isinstance(value, str) and key.endswith(PATH_KEYS) and is_local(value) else value


def pack(parcel: Path, folder: Path, names: Iterable[str]) -> None:
    """Hard links keep the files as they are now, whatever training does to the folder meanwhile."""
    for name in names:
        if name.endswith("config.json"):
            (parcel / name).parent.mkdir(parents=True, exist_ok=True)
            config = json.loads((folder / name).read_bytes())
            (parcel / name).write_text(files.to_json(_without_paths(config)), "utf-8")
        else:
            owned.link(folder / name, parcel / name)


class Uploader:
    """Sends parcels in the background, one after the other."""

    def __init__(self) -> None:
        self.uploads: list[tuple[Future, bool]] = []  # each with whether a later one makes up for it
        self.threads: list[threading.Thread] = []
        atexit.register(self._finish)

    def send(self, parcel: Path, is_replaceable: bool, **where: str | None) -> Future:
        """`parcel` is deleted once it has been tried."""
        before, upload = self.threads[-1:], Future[object]()
        for waiting in (future for future, replaceable in self.uploads if replaceable):
            waiting.cancel()
        self.uploads.append((upload, is_replaceable))

        def work() -> None:
            for thread in before:
                thread.join()
            try:
                if upload.set_running_or_notify_cancel():
                    upload.set_result(hf_api().upload_folder(folder_path=parcel, **where))  # type: ignore[call-overload]
            except Exception as error:
                upload.set_exception(error)
            shutil.rmtree(parcel, ignore_errors=True)

        self.threads.append(threading.Thread(target=work, daemon=True))  # a job that fails must not wait
        self.threads[-1].start()
        return upload

    def wait(self) -> object:
        """The last upload's result. One that a later one makes up for may have failed."""
        uploads, self.uploads = self.uploads, []
        if uploads:
            self.threads[-1].join()
        needed = [future for future, replaceable in uploads if not replaceable or future is uploads[-1][0]]
        if error := next(filter(None, (future.exception() for future in needed)), None):
            raise UserError(
                f"An upload failed: {error}. The model and all results are saved in the output folder. "
                "Run the same command to try again: it goes on from the last checkpoint or, with none, "
                "trains anew."
            )
        return needed[-1].result() if needed else None

    @contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.uploads = []
            raise

    def _finish(self) -> None:
        """For a script that ends with no `job()` to wait in."""
        try:
            if not hasattr(sys, "last_value"):  # which an uncaught exception leaves
                self.wait()
        except UserError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # at exit, nothing else changes the exit code
