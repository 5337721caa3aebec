"""The name of a cached table: a digest of the content, the settings and the code that went into it."""

import functools
import inspect
import io
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import FunctionType

import datasets
import tokenizers
import transformers
from datasets.fingerprint import Hasher

from .. import private
from ..distributed import ranks
from ..user_code import OUR_PACKAGES, modules_behind
from . import rows
from .sources import Source

AS_CACHED = "everyrank-"  # starts the fingerprint of a table that nothing has changed since it left the cache


def key_of(function: Callable, inputs: object) -> str:
    versions = [transformers.__version__, tokenizers.__version__, _our_code()]
    return Hasher.hash(json.dumps([function, inputs, versions], default=_describe))


@functools.cache
def _our_code() -> list[str]:
    root = Path(__file__).parents[2]
    return [rows.file_digest(path) for name in OUR_PACKAGES for path in sorted((root / name).rglob("*.py"))]


def _describe(value: object) -> object:
    if isinstance(value, Source):
        return [value.name, value.digest, value.layout, list(map(str, value.paths))]
    if isinstance(value, datasets.Dataset):
        # The fingerprint that `datasets` gives a changed table can stay the same when its rows do not.
        fingerprint = private.fingerprint(value)
        return fingerprint if fingerprint.startswith(AS_CACHED) else rows.content_digest(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if is_dataclass(value) and not callable(value):
        return [type(value).__name__, {one.name: getattr(value, one.name) for one in fields(value)}]
    modules: set[str] = set()
    digest = _hash(value, modules)
    return [digest, {name: [code, _data_of(name)] for name, code in modules_behind(modules).items()}]


def _data_of(module: str) -> dict[str, str]:
    """Pickling follows a script's function to all that it uses, but knows a module's only by its name."""
    values = {} if module == "__main__" or module not in sys.modules else vars(sys.modules[module])
    return {name: _hash(data, set()) for name, data in _held_by(values, module, depth=3)}


def _held_by(names: Mapping[str, object], module: str, depth: int) -> Iterator[tuple[str, object]]:
    """The data among `names`, and what the module's own classes and functions hold."""
    for name, value in list(names.items()):  # pickling one may add another, as a warning does
        if name.startswith(("__", "_abc_")) or inspect.ismodule(value):
            continue
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if not (inspect.isroutine(value) or inspect.isclass(value) or inspect.isdatadescriptor(value)):
            yield name, value
        elif depth and getattr(value, "__module__", None) == module:
            inner = _bound_to(value) if inspect.isfunction(value) else vars(value)
            yield from ((f"{name}.{part}", data) for part, data in _held_by(inner, module, depth - 1))


def _bound_to(function: FunctionType) -> dict[str, object]:
    defaults = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
    return defaults | dict(inspect.getclosurevars(function).nonlocals)


def _hash(value: object, modules: set[str]) -> str:
    """As `datasets` hashes it. The modules whose code it refers to are added to `modules`."""

    class Pickler(private.Pickler):
        def persistent_id(self, part: object) -> str | None:
            if inspect.ismodule(part):  # or one that is not installed would be pickled whole, state and all
                modules.add(part.__name__)
                return part.__name__
            if inspect.isfunction(part) or inspect.isclass(part):
                modules.add(part.__module__ or "builtins")
            return _tokenizer_digest(part) if isinstance(part, transformers.PreTrainedTokenizerFast) else None

    try:
        Pickler(buffer := io.BytesIO(), recurse=True).dump(value)
    except Exception:  # what cannot be pickled may have changed unseen, so no other job may reuse the table
        return ranks.job_id()
    return Hasher.hash_bytes(buffer.getvalue())


def _tokenizer_digest(tokenizer: transformers.PreTrainedTokenizerFast) -> str:
    # Each call leaves its truncation and padding behind, so a used tokenizer would look new.
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    options = ["model_input_names", "truncation_side", "chat_template"]
    options += ["special_tokens_map", "split_special_tokens"]
    return rows.digest([backend, *(str(getattr(tokenizer, option)) for option in options)])
