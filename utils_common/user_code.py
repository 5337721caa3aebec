"""The user's own Python files: their script, and the modules that it imports but has not installed."""

import ast
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

OUR_PACKAGES = ("utils_common", "utils_qa", "utils_glue", "utils_clm")
# People install these from a clone too. They are large, and are known by their version.
LIBRARIES = ("torch", "transformers", "tokenizers", "datasets", "accelerate", "peft", "evaluate")
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def modules_behind(names: Iterable[str]) -> dict[str, str]:
    """The code of each of these modules that is the user's, and of those that they import in turn.

    It is the syntax tree, so comments, docstrings and layout do not count.
    """
    found: dict[str, str] = {}
    waiting, seen = list(names), set()
    while waiting:
        name = waiting.pop()
        if name not in seen and _users_file(name.partition(".")[0]) and (path := _users_file(name)):
            with suppress(OSError, SyntaxError, ValueError):
                tree = ast.parse(path.read_bytes()) if path.is_file() else ast.Module([], [])
                found[name] = ast.dump(_without_docstrings(tree))
                waiting += _imports(tree, name if path.stem == "__init__" else name.rpartition(".")[0])
        seen.add(name)
    return dict(sorted(found.items()))


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))  # either may be a module


def _users_file(name: str) -> Path | None:
    """A package with no __init__.py has only a folder."""
    if name in (*OUR_PACKAGES, *LIBRARIES):
        return None
    place = getattr(sys.modules.get(name), "__file__", None)
    if place is None:
        with suppress(ImportError, ValueError, AttributeError):
            spec = importlib.util.find_spec(name)
            place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    if not place or not (path := Path(place)).exists() or path.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    if name == "__main__":  # installed or not, as a copy of the script may take its place
        return path
    folder = path.parents[name.count(".") + (path.stem == "__init__")]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or path in _put_by_pip(
        folder
    )
    return None if is_installed else path


@functools.cache
def _put_by_pip(folder: Path) -> set[Path]:
    """The files that `pip install --target` has put into a folder."""
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text().splitlines())
    return {folder / line.partition(",")[0] for line in lines}
