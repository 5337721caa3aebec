"""Causal language modelling: documents, packing, conversations, perplexity and generation."""

from .chat.answers import exact_match
from .chat.rows import make_chat
from .configs import make_config
from .flags import ClmDataArguments, ClmModelArguments
from .packing import tokenize_pieces
from .reports import evaluate
from .rows import check_rows, make_rows
from .scores import score, scored_tokens
from .splits import find_corpora
from .task import LanguageModelling
from .trainer import ClmTrainer
