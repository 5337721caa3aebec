"""Which files a flag or a folder stands for. In a folder `datasets` decides, and none may get lost."""

import glob
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import datasets

from ..console import log
from ..display import first_few
from ..errors import UserError
from .text_files import kind_of

MANIFEST = ".everyrank_files"  # lists what everyrank wrote into an output folder
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
# A folder's or a file's name that says its split and nothing else, but for the number of a shard.
SPLIT = re.compile(
    r"(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)([-_ ]?(\d+|of))*", re.IGNORECASE
)


def expand(words: Iterable[str | Path]) -> list[Path]:
    """The files that these paths and globs name, each once, in sorted order."""
    found: dict[Path, Path] = {}
    for word in words:
        path = Path(word).expanduser()
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
        if not (files := [one for one in matches if not one.is_dir()]):
            hint = " Give a folder as --dataset_name." if path.is_dir() else ""
            raise UserError(f"There is no file {path}.{hint}")
        if broken := next((one for one in files if not one.is_file()), None):  # a link to nowhere, or a pipe
            raise UserError(f"There is no file {broken}.")
        found |= {one.resolve(): one for one in files}
    return sorted(found.values())


def files_by_split(folder: Path, config: str | None, cache_dir: str | None) -> dict[str, list[Path]]:
    folder = folder.resolve()
    outputs = {path for manifest in folder.rglob(MANIFEST) for path in _written(manifest)}
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() or path.is_symlink()]
    files = [path.relative_to(folder) for path in files if outputs.isdisjoint([path, *path.parents])]
    # `runs/train/` or `eval_results.json` would pass for a split, so it sees links to the other files.
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, folder.name).resolve() if outputs else folder
        for path in files if outputs else ():
            (view / path).parent.mkdir(parents=True, exist_ok=True)
            (view / path).symlink_to(folder / path)
        builder = datasets.load_dataset_builder(str(view), config, cache_dir=cache_dir)
    found = {str(split): list(map(Path, paths)) for split, paths in builder.config.data_files.items()}
    found = {split: [path.relative_to(view) for path in paths] for split, paths in found.items()}
    _account_for(folder, files, [path for paths in found.values() for path in paths], bool(config))
    return {split: [folder / path for path in paths] for split, paths in found.items()}


def _written(manifest: Path) -> list[Path]:
    home = manifest.parent
    listed = [home / name for name in manifest.read_text("utf-8", "replace").splitlines() if name]
    return [*listed, home / "earlier", *home.glob("checkpoint-*"), manifest]


def _account_for(folder: Path, files: list[Path], taken: list[Path], is_declared: bool) -> None:
    """Name the files that are in no split. Stop if a word in another's name may have left them out."""
    seen = (path for path in set(files).difference(taken) if not any(p.startswith(".") for p in path.parts))
    left = sorted(path for path in seen if not ABOUT_THE_DATA.fullmatch(path.name))
    card = folder / "README.md"
    is_declared |= card.is_file() and b"data_files" in card.read_bytes()
    loose = [path for path in taken if not any(SPLIT.fullmatch(p.partition(".")[0]) for p in path.parts)]
    kinds = set(map(kind_of, taken))
    if loose and not is_declared and (alike := [str(path) for path in left if kind_of(path) in kinds]):
        raise UserError(
            f"In {folder}, {loose[0]} has a split's name in its own, so {first_few(alike)} would be left "
            "out. Name each split's files, by paths or globs, with --train_file and --validation_file."
        )
    if left:
        log.warning(f"{folder}: files that are in no split: {first_few(list(map(str, left)), len(left))}")
