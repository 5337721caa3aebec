"""From pieces of text to one run of tokens, and from that to blocks or sliding windows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from utils_common import UserError
from utils_common.collate import IGNORE


def tokenize_pieces(batch: dict[str, list], tokenizer: Any, rows_are_documents: bool) -> dict[str, list]:
    """Each piece's token ids and how many bytes each token stands for, with a document's special tokens."""
    opening, closing = _special_tokens(tokenizer, rows_are_documents)
    encoded = tokenizer(
        batch["text"], add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    columns: dict[str, list] = {"ids": [], "bytes": [], "rows": batch["rows"]}
    for number, (text, first, last) in enumerate(
        zip(batch["text"], batch["first"], batch["last"], strict=True)
    ):
        ids = encoded["input_ids"][number]
        before, after = opening * (first and bool(text)), closing * (last and bool(text))
        if tokenizer.is_fast:
            ends = np.array([end for _, end in encoded["offset_mapping"][number]], dtype=int)
        else:  # no offsets, so share the text out evenly
            ends = np.linspace(0, len(text), len(ids) + 1, dtype=int)[1:]
        columns["ids"].append(np.array(before + ids + after, dtype=np.int32))
        columns["bytes"].append(np.pad(_byte_counts(text, ends), (len(before), len(after))))
    return columns


def _special_tokens(tokenizer: Any, rows_are_documents: bool) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text. A table's row always ends in end-of-text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, special = probe["input_ids"], probe["special_tokens_mask"]
    opening, closing = ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]
    if rows_are_documents and tokenizer.eos_token_id not in closing:
        if tokenizer.eos_token_id is None and not closing:
            raise UserError("The tokenizer has no end-of-text token to put between documents.")
        closing += [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)
    return opening, closing


def _byte_counts(text: str, ends: np.ndarray) -> np.ndarray:
    """The UTF-8 bytes from each token's predecessor's end to its own."""
    raw = np.frombuffer(text.encode(), dtype=np.uint8)
    byte_of_character = np.append(np.flatnonzero(raw & 0xC0 != 0x80), len(raw))
    ends[-1:] = len(text)
    return np.diff(byte_of_character[np.maximum.accumulate(ends)], prepend=0).astype(np.int32)


def pack(pieces: Iterable[dict[str, Any]], size: int, stride: int) -> Iterator[dict[str, Any]]:
    """Windows of `size` tokens that move by `stride`, down to the last short one.

    `labels` leaves out the tokens that an earlier window has scored. Each window also says how
    many bytes it scores and how many of the user's rows it is the first to reach.
    """
    ids = sizes = np.zeros(0, dtype=np.int32)
    scored = rows = 0  # how many tokens at the front the last window covered

    def window() -> dict[str, Any]:
        labels = ids[:size].copy()
        labels[:scored] = IGNORE
        # Nothing comes before a window's first token, so it is never scored.
        return {
            "input_ids": ids[:size].copy(),
            "labels": labels,
            "bytes": int(sizes[max(scored, 1) : size].sum()),
            "rows": rows,
        }

    for piece in pieces:
        ids = np.concatenate([ids, np.asarray(piece["ids"], dtype=np.int32)])
        sizes = np.concatenate([sizes, np.asarray(piece["bytes"], dtype=np.int32)])
        rows += piece["rows"]
        while len(ids) > size:
            yield window()
            ids, sizes, scored, rows = ids[stride:], sizes[stride:], size - stride, 0
    if len(ids):
        yield window()
