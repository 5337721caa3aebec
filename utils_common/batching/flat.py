"""Flat passes: between a model's first layer and its last, a batch is one sequence of its real tokens.

Attention alone sees the rows, padded again and under the model's own mask. The embeddings and the head
see the usual batch, so positions, local windows and outputs need no care. In a causal model, the sequence
holds a prefix that several rows share only once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import devices
from . import prefixes

HOOKED = "has_flat_hooks"
KEYWORD = "flat_plan"  # models hand the keywords that they do not know down to attention
IN_USE = "flat_plan_in_use"  # only our hooks hand this on, as a model without them may share the config
# The multiply-adds that a GPU does while the host launches a layer's kernels: 250 µs at 160 TFLOP/s. With
# less padding than that, a pass is bound by its launches, and a flat one has a fifth more of them.
LAUNCHES_COST = 2e10


class Plan(NamedTuple):
    real: Tensor  # for each token of the flat sequence, its place in the flattened batch
    rows: Tensor  # for each place in the batch, its token of the flat sequence; padding repeats one
    tails: "Plan | None" = None  # the same for the columns after a long prefix that all rows share
    accepts: Callable[[list[Tensor]], bool] | None = None  # is told the inputs, and may refuse them

    def flat(self, padded: Tensor) -> Tensor:
        whole = padded.expand(*self.rows.shape, *padded.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.real)[None]

    def padded(self, flat: Tensor) -> Tensor:
        return flat[0].index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def padded_heads(self, flat: Tensor) -> Tensor:
        """As `padded`, for attention's tensors, which have the heads before the tokens."""
        return self.padded(flat.transpose(1, 2)).transpose(1, 2)

    def to(self, device: torch.device) -> "Plan":
        real, rows = devices.move(self.real, device), devices.move(self.rows, device)
        return self._replace(real=real, rows=rows, tails=self.tails and self.tails.to(device))


def plan_for(mask: Tensor, ids: Tensor | None = None, least_saving: int = 1) -> Plan | None:
    """Plan a flat pass, which shares the prefixes of any `ids`.

    None where it would leave out too few places, or the mask tells more than what is padding.
    """
    if mask.ndim != 2 or mask.numel() <= least_saving:
        return None
    is_real, places = mask.flatten() != 0, torch.arange(mask.numel())
    first = places if ids is None else torch.from_numpy(prefixes.first_places(ids.numpy(), mask.numpy() != 0))
    is_kept = is_real & (first == places)
    real, width = places[is_kept], mask.shape[1]
    if not len(real) or len(places) - len(real) < least_saving:
        return None
    rows = (is_kept.cumsum(0) - 1).clamp(min=0)[first].view_as(mask)
    trunk = min(int(((rows == rows[0]) & (mask != 0)).all(dim=0).cumprod(0).sum()), width - 1)
    if len(rows) == 1 or 2 * trunk < width:  # a short one is not worth a second call of attention
        return Plan(real, rows)
    lines, columns = real[trunk:] // width, real[trunk:] % width  # the trunk's tokens come first
    return Plan(real, rows, Plan(lines * (width - trunk) + columns - trunk, rows[:, trunk:].contiguous()))


def least_saving_on_a_gpu(model: PreTrainedModel) -> int:
    """The places that a flat pass must leave out to pay for its further launches."""
    layers = layers_of(model)
    assert layers is not None
    return math.ceil(LAUNCHES_COST * len(layers) / sum(weight.numel() for weight in layers.parameters()))


def _check_plan(backbone: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict] | None:
    """Drop the plan if the call asks for each layer's rows, or its inputs may make equal prefixes differ."""
    if (plan := keywords.get(KEYWORD)) is None:
        return None
    is_right = not (keywords.get("output_hidden_states") or keywords.get("output_attentions"))
    if is_right and plan.accepts is not None:
        given = (*arguments, *keywords.values())
        is_right = plan.accepts([one for one in given if isinstance(one, Tensor)])
        plan = plan._replace(accepts=None)  # a backbone inside this one gets what this one makes of them
    return arguments, keywords | {KEYWORD: plan if is_right else None}


def _enter_layer(layer: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict] | None:
    if (plan := keywords.get(KEYWORD)) is None:
        return None
    if rotations := keywords.get("position_embeddings"):
        keywords = keywords | {"position_embeddings": tuple(plan.flat(part) for part in rotations)}
    return arguments, keywords | {IN_USE: plan}


def _flatten(layer: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict] | None:
    if (plan := keywords.get(KEYWORD)) is None:
        return None
    return (plan.flat(arguments[0]), *arguments[1:]), keywords


def _unflatten(layer: nn.Module, arguments: tuple, keywords: dict, output: Tensor) -> Tensor:
    return plan.padded(output) if (plan := keywords.get(KEYWORD)) else output


def layers_of(model: PreTrainedModel) -> nn.ModuleList | None:
    count = getattr(model.config, "num_hidden_layers", None)
    lists = [part for part in model.base_model.modules() if isinstance(part, nn.ModuleList)]
    return next((layers for layers in lists if count and len(layers) == count), None)


def is_installed(layers: nn.ModuleList) -> bool:
    return HOOKED in vars(layers)


def install(model: PreTrainedModel, layers: nn.ModuleList) -> Callable[[], None]:
    """Hook a model that has our attention. Returns what undoes it. A call with no plan runs as before."""
    backbones = [part for part in model.base_model.modules() if isinstance(part, PreTrainedModel)]
    hooks = [
        *(part.register_forward_pre_hook(_check_plan, with_kwargs=True) for part in backbones),
        *(layer.register_forward_pre_hook(_enter_layer, with_kwargs=True) for layer in layers),
        layers[0].register_forward_pre_hook(_flatten, with_kwargs=True),
        layers[-1].register_forward_hook(_unflatten, with_kwargs=True),
    ]

    vars(layers)[HOOKED] = True

    def undo() -> None:
        del vars(layers)[HOOKED]
        for hook in hooks:
            hook.remove()

    return undo
