"""A corpus as a data set of blocks: a cached table, or a stream that gives the same blocks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch

from utils_common import TrainingArguments, UserError
from utils_common.batching.batches import chunks
from utils_common.cache import Cache
from utils_common.console import log

from .corpus import PIECE_CHARACTERS, Corpus, Piece
from .flags import ClmDataArguments
from .packing import pack

SHUFFLE_BLOCKS = 1000
TOKENS, COUNT, FLAG = datasets.List(datasets.Value("int32")), datasets.Value("int64"), datasets.Value("bool")
PIECES = datasets.Features(text=datasets.Value("string"), rows=COUNT, first=FLAG, last=FLAG)
BLOCKS = datasets.Features(input_ids=TOKENS, labels=TOKENS, bytes=COUNT, rows=COUNT)


def make_blocks(
    split: str,
    corpus: Corpus,
    tokenize: Callable[..., dict[str, list]],
    tokenizer: Any,
    size: int,
    data_args: ClmDataArguments,
    args: TrainingArguments,
    cache: Cache,
) -> Any:
    stride = size if split == "train" else data_args.eval_stride or size
    settings = {"tokenizer": tokenizer, "rows_are_documents": corpus.column is not None}
    if data_args.streaming:
        shuffles = split == "train" and args.train_sampling_strategy == "random"
        seed = (args.seed if args.data_seed is None else args.data_seed) if shuffles else None
        return BlockStream(corpus, tokenize, settings, size, stride, seed)
    tokens = cache.map(tokenize, cache.rows(_pieces, PIECES, corpus=corpus), **settings)
    blocks = cache.rows(_blocks, BLOCKS, tokens=tokens, size=size, stride=stride)
    if not len(blocks) or len(blocks[0]["input_ids"]) < 2:
        raise UserError(f"The {split} part of {corpus.source.name} has fewer than two tokens.")
    log.info(f"{split}: {len(blocks):,} blocks of up to {size} tokens")
    return blocks


def _pieces(notes: list[str], corpus: Corpus) -> Iterator[dict[str, Any]]:
    return (piece._asdict() for piece in corpus.pieces())


def _blocks(notes: list[str], tokens: datasets.Dataset, size: int, stride: int) -> Iterator[dict[str, Any]]:
    return pack((row for batch in tokens.iter(batch_size=16) for row in _as_rows(batch)), size, stride)


def _as_rows(batch: dict[str, list]) -> Iterator[dict[str, Any]]:
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


@dataclass
class BlockStream(torch.utils.data.IterableDataset):
    corpus: Corpus
    tokenize: Callable[..., dict[str, list]]
    settings: dict[str, Any]
    size: int
    stride: int
    seed: int | None  # None keeps the blocks in order
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = (self.tokenize(batch, **self.settings) for batch in _batches(self.corpus.pieces()))
        blocks = pack((row for batch in batches for row in _as_rows(batch)), self.size, self.stride)
        if self.seed is None:
            return blocks
        random = np.random.default_rng([self.seed, self.epoch])
        return (group[n] for group in chunks(blocks, SHUFFLE_BLOCKS) for n in random.permutation(len(group)))


def _batches(pieces: Iterable[Piece]) -> Iterator[dict[str, list]]:
    """Many short documents or one long piece at a time, so that memory stays flat."""
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + 1
        if characters >= PIECE_CHARACTERS // 2:
            yield _as_columns(batch)
            batch, characters = [], 0
    if batch:
        yield _as_columns(batch)


def _as_columns(pieces: list[Piece]) -> dict[str, list]:
    return {name: [getattr(piece, name) for piece in pieces] for name in Piece._fields}
