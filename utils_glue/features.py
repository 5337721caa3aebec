"""Running a script's `tokenize` over each split, and saying how many rows it cut short."""

from collections.abc import Callable, Mapping

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from utils_common import Batch, Cache
from utils_common.console import log

from .labels import Labels


def make_features(
    tokenize: Callable[..., Mapping],
    tables: dict[str, Dataset],
    cache: Cache,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    labels: Labels,
    **settings: object,
) -> dict[str, Dataset]:
    """`tokenize` gets each batch and then, by name, the arguments that follow `cache`."""
    settings |= {"tokenizer": tokenizer, "max_length": max_length, "labels": labels}
    features = {}
    for split, table in tables.items():
        made = cache.map(_marking_truncation, table, tokenize=tokenize, settings=settings)
        truncated = sum(made["truncated"][:])
        log.info(f"{split}: using {len(table):,} rows, {truncated:,} truncated to {max_length} tokens")
        features[split] = made.remove_columns("truncated")
    return features


def _marking_truncation(batch: Batch, tokenize: Callable[..., Mapping], settings: dict) -> dict[str, list]:
    features = tokenize(batch, **settings)
    if encodings := getattr(features, "encodings", None):
        truncated = [bool(encoding.overflowing) for encoding in encodings]
    else:  # only a fast tokenizer's own result tells a cut row from one that just fits
        truncated = [len(ids) >= settings["max_length"] for ids in features["input_ids"]]
    return {**features, "truncated": truncated}
