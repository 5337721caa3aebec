"""Causal language modelling: documents, packing, scoring windows and perplexity."""

from .blocks import make_blocks
from .configs import choose_block_size, make_config
from .corpus import find_corpora
from .flags import ClmDataArguments, ClmModelArguments
from .packing import tokenize_pieces
from .scores import save_scores, score, scored_tokens
from .trainer import ClmTrainer

__all__ = [
    "ClmDataArguments",
    "ClmModelArguments",
    "ClmTrainer",
    "choose_block_size",
    "find_corpora",
    "make_blocks",
    "make_config",
    "save_scores",
    "score",
    "scored_tokens",
    "tokenize_pieces",
]
