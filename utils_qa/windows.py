"""From a question and a long context to overlapping windows that fit the model."""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa
from datasets import Dataset
from transformers import BatchEncoding
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Batch, UserError
from utils_common.console import tell
from utils_common.data.rows import NOTE, column
from utils_common.display import CAVEAT
from utils_common.task.rows import compact_table
from utils_common.task.windows import Windowing

NOT_A_WORD = -1  # the offset of a token that no answer may start or end on

ANSWER_TOKENS = f"{NOTE}tokens in the shortest answer"  # in a question's first window, and otherwise 0
MISFIT = f"{NOTE}id, if no window holds the answer"
FOLLOWING = f"{NOTE}windows of this question that follow"

# Only a question's first window carries these, so that a long context is stored once.
QUESTION_COLUMNS = {
    "id": pa.string(),
    "question": pa.string(),
    "context": pa.string(),
    "answers": pa.list_(pa.string()),
    "answer_starts": pa.list_(pa.int64()),
}


def make_windows(
    batch: Batch, tokenizer: Tokenizer, windowing: Windowing, for_training: bool, encoded: BatchEncoding
) -> pa.Table:
    """Slice each whole pair into windows. The tokenizer's own overflow panics on a long question.

    `encoded` is the tokenizer's result for the questions and contexts, with offsets and no truncation.
    A column that you add to it, with a value for each token or for each question, goes to each window.
    """
    columns: dict[str, list] = defaultdict(list)
    for number in range(len(batch["context"])):
        question = {name: batch[name][number] for name in QUESTION_COLUMNS if name in batch}
        pair = {name: values[number] for name, values in encoded.items()}
        sides = encoded.sequence_ids(number)
        for window in _windows(question, pair, sides, tokenizer.cls_token_id, windowing, for_training):
            for name, value in window.items():
                columns[name].append(value)
    offsets = dict.fromkeys(("char_starts", "char_ends"), pa.list_(pa.int32()))
    return compact_table(columns, tokenizer, **QUESTION_COLUMNS, **offsets, **{MISFIT: pa.string()})


def log_windows(split: str, questions: Dataset, windows: Dataset, windowing: Windowing) -> None:
    cut = sum(windows["question_cut"][:])
    line = f"{split}: using {len(questions):,} questions, in {len(windows):,} windows"
    tell(
        f"{CAVEAT}{line}; {cut:,} long questions were cut to {windowing.max_question} tokens" if cut else line
    )


def check_windows(questions: dict[str, Dataset], windows: dict[str, Dataset]) -> None:
    """Refuse windows that could not be scored. An answer is chosen among all of its question's, in order."""
    for split in windows.keys() - {"train"}:
        ids, following = column(windows[split], "id"), column(windows[split], FOLLOWING)
        firsts = [(name, count) for name, count in zip(ids, following, strict=False) if name is not None]
        whole = [(None if n else name, count - n) for name, count in firsts for n in range(count + 1)]
        is_whole = whole == list(zip(ids, following, strict=False))
        if not is_whole or [name for name, _ in firsts] != column(questions.get(split), "id"):
            raise UserError(
                "The windows to evaluate are no longer those of the questions, whole and in order. Filter, "
                "shuffle or select the questions, before the windows are made."
            )


def _windows(
    question: dict, pair: dict, sides: list, cls_id: int | None, windowing: Windowing, for_training: bool
) -> Iterator[dict]:
    offsets = list(zip(sides, pair.pop("offset_mapping"), strict=True))
    if any(side == 1 and end > len(question["context"]) for side, (_, end) in offsets):
        raise UserError('tokenize encoded a longer text than batch["context"]. Make the change there.')
    spans = [_trim(question["context"], *span) if side == 1 else None for side, span in offsets]
    is_labelled = "answers" in question
    golds = list(_gold_tokens(spans, question)) if is_labelled else []
    gold, windows = next(iter(golds), None), windowing.positions(sides)
    holds_gold = [gold is not None and gold[0] in kept and gold[1] in kept for kept in windows]
    for index, (kept, inside) in enumerate(zip(windows, holds_gold, strict=True)):
        window = {
            key: [one[at] for at in kept] if isinstance(one, list) else one for key, one in pair.items()
        }
        null = window["input_ids"].index(cls_id) if cls_id in window["input_ids"] else 0
        window["question_cut"] = index == 0 and sides.count(0) > windowing.max_question
        if is_labelled:
            start, end = map(kept.index, gold) if gold and inside else (null, null)
            window |= {"start_positions": start, "end_positions": end}
            shortest = min((last - first + 1 for first, last in golds), default=0)
            window[ANSWER_TOKENS] = 0 if index else shortest
        if for_training:
            window[MISFIT] = question["id"] if question["answers"] and not any(holds_gold) else None
        else:
            starts, ends = zip(*(spans[at] or (NOT_A_WORD, NOT_A_WORD) for at in kept), strict=True)
            window |= {"null_position": null, "char_starts": starts, "char_ends": ends}
            window[FOLLOWING] = len(windows) - index - 1
            window |= dict.fromkeys(question) if index else question
        yield window


def _trim(context: str, start: int, end: int) -> tuple[int, int] | None:
    """Some tokenizers count the space before a word as a part of it."""
    text = context[start:end].replace("\ufeff", " ")
    word = text.strip()
    start += text.find(word)
    return (start, start + len(word)) if word else None


def _gold_tokens(spans: list[tuple[int, int] | None], question: dict) -> Iterator[tuple[int, int]]:
    """The first and last token of each answer that is in the context."""
    for text, start in zip(question["answers"], question["answer_starts"], strict=True):
        if start >= 0 and question["context"][start : start + len(text)].lower() != text.lower():
            raise UserError(
                f"After tokenize's changes, the answer to question {question['id']!r} is not at its place "
                "in the context. Move its `answer_starts` with it."
            )
        inside = [n for n, at in enumerate(spans) if at and start < at[1] and at[0] < start + len(text)]
        if start >= 0 and inside:
            yield inside[0], inside[-1]
