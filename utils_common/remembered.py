"""What a saved folder keeps beside its weights: the flags that it reads by, and its base's own settings.

A run changes some settings only for its own sake, such as the side to pad on. Each save puts them back.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from . import lengths
from .anatomy import replaced

FLAGS = "everyrank_flags"  # in tokenizer_config.json
AS_LOADED = "settings_as_loaded"  # on a tokenizer or a model
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def flags_of(name: str | None, **hub_options: Any) -> dict[str, Any]:
    """The flags that a model was saved with. A name that cannot be loaded is reported later."""
    with suppress(OSError, ValueError):
        if name and (path := cached_file(name, "tokenizer_config.json", **hub_options)):
            saved = json.loads(Path(path).read_bytes())
            return saved.get(FLAGS, {}) | saved.get(lengths.KEY, {})
    return {}


def note_tokenizer(tokenizer: Any, name: str, hub_options: dict) -> None:
    """Note a new tokenizer's settings, and give it back the limit that an earlier run has lowered."""
    tokenizer.init_kwargs.pop(FLAGS, None)
    earlier = tokenizer.init_kwargs.pop(lengths.KEY, {})
    tokenizer.model_max_length = earlier.get("model_max_length", tokenizer.model_max_length)
    loaded = vars(tokenizer)[AS_LOADED] = {"padding_side": tokenizer.padding_side, "files": []}
    if tokenizer.is_fast:
        loaded |= {name: getattr(tokenizer.backend_tokenizer, name) for name in ("truncation", "padding")}
    for file in PROCESSOR_FILES:
        with suppress(OSError):
            loaded["files"] += filter(None, [cached_file(name, file, **hub_options)])


def save_tokenizer(tokenizer: Any, folder: Path, flags: Mapping[str, object]) -> None:
    """Save it so that `truncation=True` cuts a text as this run did, and with the base's processor files."""
    loaded, options = getattr(tokenizer, AS_LOADED, {}), getattr(tokenizer, "init_kwargs", {})
    with ExitStack() as undo:
        if length := lengths.of(tokenizer).get("max_seq_length"):
            lengths.note(tokenizer, model_max_length=tokenizer.model_max_length)
            undo.enter_context(replaced(tokenizer, length, "model_max_length"))
        if side := loaded.get("padding_side"):
            undo.enter_context(replaced(tokenizer, side, "padding_side"))
        if backend := getattr(
            tokenizer, "backend_tokenizer", None
        ):  # each call leaves its own settings there
            backend.no_truncation()
            backend.no_padding()
            for name in filter(loaded.get, ("truncation", "padding")):
                getattr(backend, f"enable_{name}")(**loaded[name])
        options.pop(FLAGS, None)
        options.update({FLAGS: flags} if flags else {})
        tokenizer.save_pretrained(folder)
    for path in map(Path, loaded.get("files", ())):
        shutil.copyfile(path, folder / path.name)


def serve_on_own_side(tokenizer: Any) -> None:
    """Save the side that this run pads on, for a model that would answer differently on its base's."""
    getattr(tokenizer, AS_LOADED)["padding_side"] = tokenizer.init_kwargs["padding_side"] = (
        tokenizer.padding_side
    )


def note_model(model: Any) -> None:
    """Note `use_cache`, which transformers.Trainer is about to switch off."""
    own = vars(getattr(model, "config", model))
    vars(model).setdefault(AS_LOADED, {"use_cache": own["use_cache"]} if "use_cache" in own else {})


@contextmanager
def own_settings(model: Any) -> Iterator[None]:
    """Give a model its base's `use_cache` for a while."""
    config, now = vars(model.config), dict(vars(model.config))
    with ExitStack() as undo:
        if "quantization_config" in config and not getattr(
            getattr(model, "hf_quantizer", None), "pre_quantized", True
        ):
            # It was quantized as it was loaded, and its files are not.
            undo.callback(config.update, {"quantization_config": config.pop("quantization_config")})
        if AS_LOADED in vars(model):
            config.pop("use_cache", None)
            config.update(vars(model)[AS_LOADED])
            undo.callback(config.update, {"use_cache": now.get("use_cache", False)})
        yield
