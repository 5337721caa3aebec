"""A corpus as a data set of blocks: a cached table, or a stream that gives the same blocks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from utils_common import Batch, TrainingArguments, UserError, lengths
from utils_common.batching.streams import ResumableStream
from utils_common.cache import Cache, token_type
from utils_common.console import log
from utils_common.data import user_columns
from utils_common.data.rows import Rows
from utils_common.data.rows import lengths as lengths_of
from utils_common.task.rows import COUNT, TEXT

from .corpus import PIECE_CHARACTERS, Corpus, Piece
from .flags import ClmDataArguments
from .packing import DOCUMENT, TOKEN_BYTES, UNIT, added_columns, pack

FEWEST_DOCUMENTS = 10
TOKENS, NUMBERS = datasets.List(datasets.Value("int32")), datasets.List(datasets.Value("float32"))
FLAG = datasets.Value("bool")
PIECES = datasets.Features(
    text=TEXT, rows=COUNT, first=FLAG, last=FLAG, **{user_columns.PACKED: TEXT, DOCUMENT: COUNT}
)


def make_blocks(
    split: str,
    corpus: Corpus,
    tokenize: Callable[..., dict[str, list]],
    tokenizer: PreTrainedTokenizerBase,
    size: int,
    data_args: ClmDataArguments,
    args: TrainingArguments,
    cache: Cache,
) -> Rows:
    lengths.note(tokenizer, block_size=size)
    stride = size if split == "train" else data_args.eval_stride or size
    settings = {"tokenizer": tokenizer, "rows_are_documents": corpus.rows_are_documents}
    by = None if split == "train" else unit_of(corpus, data_args.packing)
    shape = {"size": size, "stride": stride, "by": by, "apart": not data_args.packing}
    if data_args.streaming and not data_args.packing:  # as with conversations, each work gives whole rows
        return ResumableStream(
            lambda: (partial(_apart, tokenize, one, settings, shape) for one in _batches(corpus, True)),
            shuffle_seed(split, args),
        )
    if data_args.streaming:
        return ResumableStream(
            lambda: (partial(_tokenized, tokenize, batch, settings) for batch in _batches(corpus)),
            shuffle_seed(split, args),
            assemble=lambda pieces, skip: pack(pieces, size, stride, by, skip),
            size_of=lambda piece: len(piece["ids"]),
            row_size=stride,
        )
    blocks = cache.last_of(_stored, corpus=corpus, tokenize=tokenize, settings=settings, shape=shape)
    if not len(blocks) or lengths_of(blocks).max() < 2:
        raise UserError(f"The {split} part of {corpus.source.name} has fewer than two tokens.")
    log.info(f"{split}: {len(blocks):,} blocks of up to {size} tokens")
    return blocks


def unit_of(corpus: Corpus, is_packed: bool) -> str:
    """What may count as independent. A few long documents are cut into runs, like one text."""
    has_many = not is_packed or not corpus.size or corpus.size >= FEWEST_DOCUMENTS
    return "document" if corpus.rows_are_documents and has_many else "run"


def _stored(cache: Cache, corpus: Corpus, tokenize: Callable, settings: dict, shape: dict) -> Rows:
    tokens = cache.map(tokenize, cache.rows(_pieces, PIECES, corpus=corpus), **settings)
    features = token_features(settings["tokenizer"]) | {"bytes": COUNT, "rows": COUNT}
    features |= dict.fromkeys(added_columns(tokens.column_names), NUMBERS)
    features |= dict.fromkeys((UNIT, DOCUMENT, TOKEN_BYTES) if shape["by"] else (), TOKENS)
    return cache.rows(_blocks, datasets.Features(features), tokens=tokens, **shape)


def token_features(tokenizer: PreTrainedTokenizerBase) -> dict:
    ids = datasets.List(datasets.Value(token_type(tokenizer)))
    return {"input_ids": ids, "labels": TOKENS}


def _pieces(notes: list[str], corpus: Corpus) -> Iterator[dict]:
    return (piece.as_row() for piece in corpus.pieces())


def _blocks(notes: list[str], tokens: Rows, **shape: Any) -> Iterator[dict]:
    pieces = (row for batch in tokens.with_format("numpy").iter(batch_size=16) for row in _as_rows(batch))
    return pack(pieces, **shape)


def _as_rows(batch: dict[str, list]) -> Iterator[dict]:
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def shuffle_seed(split: str, args: TrainingArguments) -> int | None:
    if split != "train" or args.train_sampling_strategy != "random":
        return None
    return args.seed_for_data


def _tokenized(tokenize: Callable, batch: Batch, settings: dict) -> list[dict]:
    return list(_as_rows(tokenize(batch, **settings)))


def _apart(tokenize: Callable, batch: Batch, settings: dict, shape: dict) -> list[dict]:
    return list(pack(_tokenized(tokenize, batch, settings), **shape))


def _batches(corpus: Corpus, whole_documents: bool = False) -> Iterator[Batch]:
    """Many short documents or one long piece at a time, so that memory stays flat."""
    batch: list[Piece] = []
    characters = 0
    for piece in corpus.pieces():
        if characters >= PIECE_CHARACTERS // 2 and (not whole_documents or (piece.first and piece.text)):
            yield _as_columns(batch, corpus)
            batch, characters = [], 0
        batch.append(piece)
        characters += len(piece.text) + 1
    if batch:
        yield _as_columns(batch, corpus)


def _as_columns(pieces: list[Piece], corpus: Corpus) -> Batch:
    rows = [piece.as_row() for piece in pieces]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    names = corpus.other_columns or user_columns.names_in(piece.others for piece in pieces)
    return user_columns.unpack(columns, names)
