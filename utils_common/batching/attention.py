"""Our attention function: transformers' own SDPA, for flat passes too, and never on the quadratic kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa

from .. import devices
from . import flat

NAME = "everyrank_sdpa"


def install(model: PreTrainedModel, device: torch.device) -> Callable[[], None]:
    """Give the model our attention, which is not saved with it. Returns what undoes that."""
    # On a GPU only the flash kernel, which needs half precision, takes fewer key heads than query heads.
    grouped = partial(_is_flash, devices.has_flash_attention(device)) if devices.is_gpu(device) else None
    AttentionInterface.register(NAME, partial(_attention, grouped))
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(NAME)
    return partial(model.set_attn_implementation, "sdpa")


def _is_flash(has_flash: bool, query: Tensor) -> bool:
    return has_flash and (query.dtype != torch.float32 or torch.is_autocast_enabled(query.device.type))


def _attention(
    takes_groups: Callable[[Tensor], bool] | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *others: Any,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if (plan := keywords.get(flat.IN_USE)) is not None:
        query, key, value = (plan.padded(one.transpose(1, 2)).transpose(1, 2) for one in (query, key, value))
    # Under a mask, transformers repeats the heads itself.
    if takes_groups and not takes_groups(query) and use_gqa_in_sdpa(attention_mask, key, value):
        key, value = (repeat_kv(part, query.shape[1] // part.shape[1]) for part in (key, value))
    output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, *others, **keywords)
    return output if plan is None else plan.flat(output), None
