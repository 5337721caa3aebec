"""Each split as the rows that the model takes: blocks of plain text, or conversations."""

from collections.abc import Callable, Mapping

from datasets import Dataset
from transformers import PreTrainedConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Cache, TrainingArguments, UserError
from utils_common.data.rows import Rows

from .blocks import make_blocks
from .chat.rows import QUESTION, make_chat_rows
from .chat.targets import Chat
from .configs import choose_block_size
from .corpus import Corpus
from .flags import ClmDataArguments
from .packing import UNIT
from .splits import Split


def make_rows(
    corpora: Mapping[str, Split],
    tokenize: Callable[..., dict[str, list]],
    edit_chat: Callable[[dict], dict],
    tokenizer: Tokenizer,
    chat: Chat | None,
    config: PreTrainedConfig,
    data_args: ClmDataArguments,
    args: TrainingArguments,
    cache: Cache,
) -> dict[str, Rows]:
    """Plain text goes through `tokenize`, and each conversation through `edit_chat`."""
    rows = {}
    for split, corpus in corpora.items():
        if isinstance(corpus, Corpus):
            size = choose_block_size(data_args, config)
            rows[split] = make_blocks(split, corpus, tokenize, tokenizer, size, data_args, args, cache)
        else:
            assert chat is not None  # `make_chat` gives one for any conversations
            rows[split] = make_chat_rows(split, corpus, edit_chat, chat, config, data_args, args, cache)
    return rows


def check_rows(rows: Mapping[str, Rows], data_args: ClmDataArguments) -> None:
    """Refuse now what could not be reported after the training. Each split's rows carry their own notes."""
    scored = [UNIT, QUESTION] if data_args.predict_with_generate else [UNIT]
    for split, part in rows.items():
        if split == "train" or not isinstance(part, Dataset):
            continue
        for name in [QUESTION] if split == "test" else scored:
            if name not in part.column_names or part.with_format("arrow")[name].null_count:
                raise UserError(
                    f"The {split} rows have lost columns, or come from another split. To hold out training "
                    "data, give --validation_split_percentage and no --validation_file."
                )
