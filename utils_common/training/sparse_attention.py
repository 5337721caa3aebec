"""BigBird's attention, which depends on the passes that came before unless it is set for each."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


def sparse_parts(model: nn.Module) -> list[PreTrainedModel]:
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    switchable = [part for part in models if hasattr(part, "set_attention_type")]
    return [part for part in switchable if part.config.attention_type == "block_sparse"]


def keep_sparse_attention(model: nn.Module) -> None:
    """One short row switches BigBird to full attention for good. Let each pass choose by its own length."""

    def choose(part: Any, arguments: tuple, keywords: dict) -> None:
        tokens = arguments[0] if arguments else keywords.get("input_ids")
        # Sparse attention needs two global blocks, three sliding ones and twice the random ones.
        fewest = (5 + 2 * part.config.num_random_blocks) * part.config.block_size
        length = (keywords["inputs_embeds"] if tokens is None else tokens).shape[1]
        with torch.random.fork_rng(devices=[]):  # the switch makes layers, and must not move dropout's noise
            part.set_attention_type("block_sparse" if length > fewest else "original_full")

    for part in sparse_parts(model):
        part.register_forward_pre_hook(choose, with_kwargs=True)
