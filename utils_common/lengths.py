"""The lengths that a run cuts its rows to. They travel with the tokenizer, and are saved with it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import cached_file

KEY = "everyrank_lengths"  # in tokenizer_config.json


def of(tokenizer: object) -> dict[str, int]:
    return getattr(tokenizer, "init_kwargs", {}).get(KEY, {})


def note(tokenizer: Tokenizer, **lengths: int) -> None:
    tokenizer.init_kwargs[KEY] = of(tokenizer) | lengths


@contextmanager
def as_served(tokenizer: Any) -> Iterator[None]:
    """Save a tokenizer in here, and `truncation=True` will cut a text as this run did."""
    if "max_seq_length" not in of(tokenizer):
        yield
        return
    note(tokenizer, model_max_length=(limit := tokenizer.model_max_length))
    tokenizer.model_max_length = of(tokenizer)["max_seq_length"]
    try:
        yield
    finally:
        tokenizer.model_max_length = limit


def forget(tokenizer: Tokenizer) -> None:
    """Give a loaded tokenizer its own limit back, so that a run can ask for longer rows than the last."""
    saved = tokenizer.init_kwargs.pop(KEY, {})
    tokenizer.model_max_length = saved.get("model_max_length", tokenizer.model_max_length)


def saved_with(flags: Mapping[str, Any]) -> dict[str, int]:
    """The flags' values that the model was trained with. A name that cannot be loaded is reported later."""
    name = flags.get("model_name_or_path")
    options = {key: flags.get(key) for key in ("cache_dir", "token")}
    options["revision"] = flags.get("model_revision")
    with suppress(OSError, ValueError):
        if name and (path := cached_file(name, "tokenizer_config.json", **options)):
            return json.loads(Path(path).read_bytes()).get(KEY, {})
    return {}
