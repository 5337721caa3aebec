"""Causal language modelling: documents, packing, conversations, perplexity and generation."""

from .blocks import make_blocks
from .chat.answers import exact_match
from .chat.rows import make_chat
from .configs import choose_block_size, make_config
from .flags import ClmDataArguments, ClmModelArguments
from .margins import measures
from .packing import tokenize_pieces
from .reports import evaluate
from .rows import check_rows, make_rows
from .scores import score, scored_tokens
from .splits import find_corpora
from .trainer import ClmTrainer

__all__ = [
    "ClmDataArguments",
    "ClmModelArguments",
    "ClmTrainer",
    "check_rows",
    "choose_block_size",
    "evaluate",
    "exact_match",
    "find_corpora",
    "make_blocks",
    "make_chat",
    "make_config",
    "make_rows",
    "measures",
    "score",
    "scored_tokens",
    "tokenize_pieces",
]
