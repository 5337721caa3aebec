"""Overlapping windows over a long text. Each repeats the special tokens, and a short text beside it."""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase as Tokenizer

from .. import lengths
from ..errors import UserError


@dataclass(frozen=True)
class Windowing:
    length: int
    stride: int  # the tokens of the long text that neighbours share
    max_question: int  # the tokens that are kept of the short one

    @classmethod
    def fit(cls, tokenizer: Tokenizer, length: int, stride: int) -> "Windowing":
        if not tokenizer.is_fast:
            raise UserError("Windows need a fast tokenizer, because only those map tokens back to the text.")
        free = length - tokenizer.num_special_tokens_to_add(pair=True) - stride
        if free < 2:
            raise UserError(
                f"Windows of {length} tokens cannot share {stride} and still hold new text. "
                f"Lower --doc_stride (to {length // 3}, say) or raise --max_seq_length."
            )
        lengths.note(tokenizer, doc_stride=stride)
        # Even after the longest question, each window must reach well into new text.
        return cls(length, stride, max_question=free * 3 // 4)

    def positions(self, sides: list[int | None], long_side: int = 1) -> list[list[int]]:
        """For each window, the positions that it keeps. `sides` are the tokenizer's `sequence_ids`."""
        short = [position for position, side in enumerate(sides) if side == 1 - long_side]
        long = [position for position, side in enumerate(sides) if side == long_side]
        special = [position for position, side in enumerate(sides) if side is None]
        frame = special + short[: self.max_question]
        room = self.length - len(frame)
        starts = range(0, max(len(long) - self.stride, 1), room - self.stride)
        return [sorted(frame + long[start : start + room]) for start in starts]
