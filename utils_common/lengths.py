"""The lengths that a run cuts its rows to. They travel with the tokenizer, and are saved with it."""

from transformers import PreTrainedTokenizerBase as Tokenizer

KEY = "everyrank_lengths"  # in tokenizer_config.json


def of(tokenizer: object) -> dict[str, int]:
    return getattr(tokenizer, "init_kwargs", {}).get(KEY, {})


def note(tokenizer: Tokenizer, **lengths: int) -> None:
    tokenizer.init_kwargs[KEY] = of(tokenizer) | lengths
