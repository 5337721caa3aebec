"""From pieces of text to one run of tokens, and from that to blocks or sliding windows."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import UserError
from utils_common.collate import IGNORE
from utils_common.data.rows import NOTE

UNIT, TOKEN_BYTES = f"{NOTE}unit of the text", f"{NOTE}bytes of each token"  # for intervals
UNKNOWN = -1  # the document of a piece whose number a script has left out
RUN_BYTES = 2048  # counted in bytes, so that any two tokenizers agree on the runs
DOCUMENT = f"{NOTE}number of the document"
OUR_COLUMNS = {
    "ids",
    "bytes",
    "rows",
    "document",
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "offset_mapping",
}


def tokenize_pieces(batch: dict, tokenizer: Tokenizer, rows_are_documents: bool, encoded: Mapping) -> dict:
    """Each piece's token ids, with its document's special tokens, and the bytes that each stands for.

    `encoded` is the tokenizer's result for the texts, with offsets and no special tokens. A column
    that you add to it, with a number for each piece or for each token, reaches the blocks.
    """
    if "labels" in encoded:
        raise UserError("Labels are made by the packing. To leave a token out, give it a weight of 0.")
    opening, closing = special_tokens(tokenizer, rows_are_documents)
    start, end = (tuple(tokenizer.convert_ids_to_tokens(ids)) for ids in (opening[:1], closing[-1:]))
    columns: dict[str, list] = {
        "ids": [],
        "bytes": [],
        "rows": batch["rows"],
        "document": batch.get(DOCUMENT) or [UNKNOWN] * len(batch["rows"]),
    }
    for number, text in enumerate(batch["text"]):
        ids = encoded["input_ids"][number]
        # A document that has its special tokens written out does not get them twice.
        before = opening if text and batch["first"][number] and not text.lstrip().startswith(start) else []
        after = closing if text and batch["last"][number] and not text.rstrip().endswith(end) else []
        if "offset_mapping" in encoded:
            ends = np.array([stop for _, stop in encoded["offset_mapping"][number]], dtype=int)
        else:  # a slow tokenizer has no offsets, so share the text out evenly
            ends = np.linspace(0, len(text), len(ids) + 1, dtype=int)[1:]
        if ends.max(initial=0) > len(text):
            raise UserError('tokenize encoded a longer text than batch["text"]. Make the change there.')
        columns["ids"].append(np.array(before + ids + after, dtype=np.int32))
        columns["bytes"].append(np.pad(_byte_counts(text, ends), (len(before), len(after))))
        for name in added_columns(encoded):
            values = np.broadcast_to(np.asarray(encoded[name][number], dtype=np.float32), len(ids))
            # Special tokens go with their neighbours.
            padded = np.pad(values, (len(before), len(after)), "edge" if ids else "constant")
            columns.setdefault(name, []).append(padded)
    return columns


def added_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in OUR_COLUMNS]


def special_tokens(tokenizer: Tokenizer, rows_are_documents: bool) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text. A table's row always ends in end-of-text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, special = probe["input_ids"], probe["special_tokens_mask"]
    opening, closing = ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]
    if rows_are_documents and tokenizer.eos_token_id not in closing:
        if tokenizer.eos_token_id is None and not closing:
            raise UserError("The tokenizer has no end-of-text token to put between documents.")
        closing += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return opening, closing


def _byte_counts(text: str, ends: np.ndarray) -> np.ndarray:
    """The UTF-8 bytes from each token's predecessor's end to its own."""
    raw = np.frombuffer(text.encode(), dtype=np.uint8)
    byte_of_character = np.append(np.flatnonzero(raw & 0xC0 != 0x80), len(raw))
    ends[-1:] = len(text)
    return np.diff(byte_of_character[np.maximum.accumulate(ends)], prepend=0).astype(np.int32)


def pack(
    pieces: Iterable, size: int, stride: int, by: str | None = None, skip: int = 0, apart: bool = False
) -> Iterator[dict]:
    """Windows of `size` tokens that move by `stride`, down to the last short one.

    `labels` leaves out the tokens that an earlier window has scored. Each window also says how many bytes
    it scores and how many of the user's rows it is the first to reach. With `by`, each token also tells its
    bytes, its document and its unit: that `document`, or its `run` of text. The first `skip` tokens are left
    out. With `apart`, no window holds two documents.
    """
    waiting: dict[str, np.ndarray] = {}  # a value for each token that is not behind us yet
    scored = rows = 0  # how many tokens at the front the last window covered
    documents = passed = 0

    def window() -> dict:
        front = {name: values[:size].copy() for name, values in waiting.items()}
        ids, sizes = front.pop("ids"), front.pop("bytes")
        labels = ids.copy()
        labels[:scored] = IGNORE
        # Nothing comes before a window's first token, so it is never scored.
        counts = {"bytes": int(sizes[max(scored, 1) :].sum()), "rows": rows}
        return {"input_ids": ids, "labels": labels, **counts, **front} | ({TOKEN_BYTES: sizes} if by else {})

    for piece in pieces:
        if apart and piece["rows"] and len(piece["ids"]) and len(waiting.get("ids", ())):
            if len(waiting["ids"]) > 1:  # a lone token has nothing to score
                yield window()
                rows = 0
            waiting, scored = {}, 0
        new = {name: np.asarray(piece[name], dtype=np.int32) for name in ("ids", "bytes")}
        new |= {name: np.asarray(piece[name], dtype=np.float32) for name in added_columns(piece)}
        if by:
            documents, ends = documents + piece["rows"], passed + new["bytes"].cumsum()
            runs = np.maximum(ends - 1, 0) // RUN_BYTES
            new[DOCUMENT] = np.full(len(ends), number := piece.get("document", UNKNOWN))
            new[UNIT] = (
                np.full(len(ends), documents - 1 if number == UNKNOWN else number)
                if by == "document"
                else runs
            )
            passed += int(new["bytes"].sum())
        waiting = {name: np.concatenate([waiting.get(name, part[:0]), part]) for name, part in new.items()}
        rows += int(piece["rows"])
        dropped = min(skip, len(waiting["ids"]))
        waiting, skip = {name: values[dropped:] for name, values in waiting.items()}, skip - dropped
        while len(waiting["ids"]) > size:
            yield window()
            waiting = {name: values[stride:] for name, values in waiting.items()}
            scored, rows = size - stride, 0
    if len(waiting.get("ids", ())) > (apart and not rows):
        yield window()
