"""Tokenising with truncation, at a cost that does not grow with the length of a text."""

from itertools import chain

from transformers import BatchEncoding, PreTrainedTokenizerBase

CHARACTERS_A_TOKEN = 6  # or fewer, in most texts


def truncated(tokenizer: PreTrainedTokenizerBase, texts: list[list[str]], max_length: int) -> BatchEncoding:
    """Give what `tokenizer(*texts, truncation=True, max_length=max_length)` does, but sooner."""
    return tokenizer(*shortened(texts, tokenizer, max_length), truncation=True, max_length=max_length)


def shortened(texts: list[list[str]], tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[list[str]]:
    """One column of texts or two, without the far ends of long ones, which truncation would drop anyway."""

    def count(text: str) -> int:
        return len(tokenizer.encode(text, verbose=False))

    def beginning(text: str, tokens: int = 2 * max_length) -> str:
        """With twice the tokens that are kept, the cut is too far away to change them."""
        size = CHARACTERS_A_TOKEN * tokens
        while 2 * size < len(text):
            if count(text[:size]) > tokens:
                return text[:size]
            size *= 2
        return text

    def row(*whole: str) -> list[str]:
        cut = [beginning(text) for text in whole]
        if len(cut) == 1 or tuple(cut) == whole or min(map(count, cut)) <= max_length:
            return cut
        # The longer of two long texts keeps an odd token, so it must stay the longer.
        first, second = map(count, whole)
        if first == second:
            return list(whole)
        longer = int(second > first)
        cut[longer] = beginning(whole[longer], max(2 * max_length, count(cut[1 - longer])))
        return cut

    are_short = max(map(len, chain(*texts))) <= 4 * CHARACTERS_A_TOKEN * max_length
    if are_short or tokenizer.truncation_side != "right":
        return texts
    return [list(column) for column in zip(*map(row, *texts), strict=True)]
