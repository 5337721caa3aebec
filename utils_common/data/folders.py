"""Which files of a folder make each split. `datasets` decides, but is not shown what our runs wrote."""

import tempfile
from pathlib import Path

import datasets

MANIFEST = ".everyrank_files"  # lists what everyrank wrote into an output folder


def files_by_split(folder: Path, config: str | None, cache_dir: str | None) -> dict[str, list[Path]]:
    folder = folder.resolve()
    outputs = {path for manifest in folder.rglob(MANIFEST) for path in _written(manifest)}
    if not outputs:
        return _ask(folder, config, cache_dir)
    # `runs/train/` or `eval_results.json` would pass for a split, so it sees links to the other files.
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, folder.name).resolve()
        for path in folder.rglob("*"):
            if (path.is_file() or path.is_symlink()) and outputs.isdisjoint([path, *path.parents]):
                link = view / path.relative_to(folder)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        found = _ask(view, config, cache_dir)
    return {split: [folder / path.relative_to(view) for path in paths] for split, paths in found.items()}


def _written(manifest: Path) -> list[Path]:
    home = manifest.parent
    listed = [home / name for name in manifest.read_text("utf-8", "replace").splitlines() if name]
    return [*listed, home / "earlier", *home.glob("checkpoint-*")]


def _ask(folder: Path, config: str | None, cache_dir: str | None) -> dict[str, list[Path]]:
    builder = datasets.load_dataset_builder(str(folder), config, cache_dir=cache_dir)
    return {str(split): [Path(path) for path in paths] for split, paths in builder.config.data_files.items()}
