"""Which files of an output folder everyrank wrote, and replacing files without losing any."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ..console import log
from ..data.folders import MANIFEST
from ..display import first_few
from ..remembered import PROCESSOR_FILES
from . import files

EARLIER, MERGED = "earlier", "merged"
REPLACED = ".replaced"  # in a folder under earlier/: what may go once a new model is saved

# What `from_pretrained` may read. One left over from another model would be loaded with, or for, ours.
MODEL_FILES = (
    *("config.json", "generation_config.json", "task_config.json", "training_args.bin"),
    *("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*", "adapter_config.json"),
    *("adapter_model.*", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model"),
    *("vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "threshold_rows.json", *PROCESSOR_FILES),
)


def model_files(folder: Path) -> list[Path]:
    merged = {path for path in claimed(folder) if path.is_relative_to(folder / MERGED)}
    found = {path for pattern in MODEL_FILES for path in folder.glob(pattern) if path.is_file()}
    return sorted(found | merged)


def claimed(folder: Path) -> list[Path]:
    return _listed(folder / MANIFEST)


def _listed(listing: Path) -> list[Path]:
    names = listing.read_text("utf-8", "replace").replace("\0", "").splitlines() if listing.exists() else []
    # The folder may have come from someone else, so its list gets no say outside it.
    paths, home = [listing.parent / name for name in dict.fromkeys(names)], os.path.realpath(listing.parent)
    return [path for path in paths if os.path.exists(path) and os.path.realpath(path).startswith(f"{home}/")]


def _write_list(listing: Path, paths: Collection[Path], folder: Path) -> None:
    listing.write_text("".join(f"{path.relative_to(folder)}\n" for path in paths), "utf-8")


def claim(folder: Path, path: Path) -> None:
    """Make room for `path`, and list it as ours."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_relative_to(folder) and path not in claimed(folder):
        with (folder / MANIFEST).open("a", encoding="utf-8") as manifest:
            manifest.write(f"{path.relative_to(folder)}\n")


@contextmanager
def new_files(folder: Path, name: str, in_the_way: Collection[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder, and move what the block writes there into `folder`.

    A file of someone else's that this would replace is set aside. So is each of `in_the_way`.
    """
    with files.writing(folder / name), files.staging(folder) as stage:
        yield stage
        # A model folder loads once its config is there, so the config goes last.
        staged = sorted(files.files_in(stage), key=lambda path: path.name.endswith("config.json"))
        files.sync(*staged)
        targets, ours = [folder / path.relative_to(stage) for path in staged], claimed(folder)
        at_risk = {*in_the_way, *(path for path in targets if path.exists())}
        kept = sorted(path for path in at_risk if path not in ours or path not in targets)
        set_aside(folder, kept, "in the way")
        for path, target in zip(staged, targets, strict=True):
            claim(folder, target)
            path.replace(target)


def write_text(folder: Path, name: str, text: str) -> None:
    with new_files(folder, name) as stage:
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).write_text(text, "utf-8", "backslashreplace")  # half of an escape pair stays one


def set_aside(
    folder: Path, paths: list[Path], why: str, copies: Collection[Path] = (), replaced: Collection[Path] = ()
) -> None:
    """Move `paths` to earlier/<time>/, with a copy of each of `copies`. `drop_replaced` deletes `replaced`.

    They are all there before the first one goes from here, so a kill never leaves half a model.
    """
    if not paths:
        return
    names = (time.strftime("%Y%m%d-%H%M%S") + (f"-{number}" if number else "") for number in count())
    place = next(path for name in names if not (path := folder / EARLIER / name).exists())
    with files.writing(place):
        with files.staging(folder) as stage:
            for path in dict.fromkeys([*paths, *filter(Path.exists, copies)]):
                for file in files.files_in(path) if path.is_dir() else [path]:
                    link(file, stage / file.relative_to(folder))
            if replaced:
                _write_list(stage / REPLACED, replaced, folder)
            place.parent.mkdir(exist_ok=True)
            stage.rename(place)
        files.sync(place, place.parent)
        for path in paths:
            _remove(path, folder)
        # From now on, a file that someone else puts under one of these names is theirs.
        with files.staging(folder) as stage:
            _write_list(stage / MANIFEST, claimed(folder), folder)
            (stage / MANIFEST).replace(folder / MANIFEST)
    moved = [path.name for path in dict.fromkeys([*replaced, *paths])]
    log.info(f"Moved {first_few(moved, 6)} to {place}: {why}.")


def kept_for_now(folder: Path) -> list[Path]:
    """The folders under earlier/ whose model goes once a new one is saved."""
    return [listing.parent for listing in (folder / EARLIER).glob(f"*/{REPLACED}")]


def drop_replaced(folder: Path) -> None:
    """Delete the models and checkpoints that were kept until a new model was saved. Their results stay."""
    for place in kept_for_now(folder):
        for path in _listed(place / REPLACED):
            _remove(path, place)
        (place / REPLACED).unlink()
        log.info(f"The new model is saved, so the one that it replaces is deleted from {place}.")


def link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # some network disks have no hard links
        shutil.copy2(source, target)
        files.sync(target)


def _remove(path: Path, folder: Path) -> None:
    if path.is_dir():
        files.remove_folder(path)
    else:
        path.unlink(missing_ok=True)
    with suppress(OSError):  # it fails at the first folder that is not empty
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()
