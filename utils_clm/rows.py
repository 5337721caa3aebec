"""Each split as the rows that the model takes: blocks of plain text, or conversations."""

from collections.abc import Callable, Mapping

from transformers import PreTrainedConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Cache, TrainingArguments
from utils_common.data.rows import Rows

from .blocks import make_blocks
from .chat.rows import make_chat_rows
from .chat.targets import Chat
from .configs import choose_block_size
from .corpus import Corpus
from .flags import ClmDataArguments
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
