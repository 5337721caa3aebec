"""Our attention function: transformers' own SDPA, for flat passes too, and never on the quadratic kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa

from .. import devices
from ..dropout import dropout
from . import flat

NAME = "everyrank_sdpa"
QUERIES_AT_A_TIME = 128  # under dropout on a CPU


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
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None and query.shape[2] > QUERIES_AT_A_TIME and _scores_all_pairs(module, query, keywords):
            return _in_steps(query, key, value, keywords.get("scaling"), keywords["dropout"]).to(value.dtype)
        # Under a mask, transformers repeats the heads itself.
        if takes_groups and not takes_groups(query) and use_gqa_in_sdpa(mask, key, value):
            key, value = (repeat_kv(part, query.shape[1] // part.shape[1]) for part in (key, value))
        return sdpa_attention_forward(module, query, key, value, mask, *others, **keywords)[0]

    if (plan := keywords.get(flat.IN_USE)) is None:
        return attend(query, key, value, attention_mask), None
    if len(key) == 1:  # or else a cache has made rows of them
        key, value = plan.padded_heads(key), plan.padded_heads(value)
    if plan.tails is None:
        return plan.flat(attend(plan.padded_heads(query), key, value, attention_mask)), None
    return _trunk_and_tails(attend, plan.tails, query, key, value, attention_mask), None


def _causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """For queries that are the last of the keys."""
    return torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def _scores_all_pairs(module: nn.Module, query: Tensor, keywords: dict) -> bool:
    """A CPU's flash kernel has no dropout. The other one computes the future too, and then masks it."""
    is_causal = getattr(module, "is_causal", False) and keywords.get("is_causal") is not False
    is_plain = keywords.get("position_bias") is None and not torch.compiler.is_compiling()
    return bool(is_causal and is_plain and keywords.get("dropout") and devices.is_cpu(query.device))


@torch.autocast("cpu", enabled=False)  # torch's own kernel for this works in float32 too
def _in_steps(query: Tensor, key: Tensor, value: Tensor, scaling: float | None, p: float) -> Tensor:
    """Attend a few queries at a time, each only to the keys up to the last of them, under dropout."""
    key, value = (repeat_kv(part.float(), query.shape[1] // part.shape[1]) for part in (key, value))
    outputs, end = [], 0
    for some in (query.float() * (scaling or query.shape[3] ** -0.5)).split(QUERIES_AT_A_TIME, dim=2):
        end += some.shape[2]
        future = torch.where(_causal_mask(some.shape[2], end, query.device), 0.0, -torch.inf)
        shares = (some @ key[:, :, :end].mT).add_(future).softmax(dim=-1)
        outputs.append((dropout(shares, p) @ value[:, :, :end]).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _trunk_and_tails(
    attend: Callable, tails: flat.Plan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Attend once within the prefix that all rows share, and then from what follows it in each."""
    width, rest = key.shape[2], tails.rows.shape[1]
    trunk = width - rest
    if mask is None:
        own, after = None, _causal_mask(rest, width, key.device)
    else:
        own, after = mask[:1, :, :trunk, :trunk], mask[:, :, trunk:]
    first = attend(*(part[:1, :, :trunk] for part in (query, key, value)), own)
    return torch.cat([first, tails.flat(attend(tails.padded_heads(query), key, value, after))], dim=1)
