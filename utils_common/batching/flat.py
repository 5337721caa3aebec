"""Flat passes: between a model's first layer and its last, a batch is one sequence of its real tokens.

Attention alone sees the rows, padded again and under the model's own mask. The embeddings and the head
see the usual batch, so positions, local windows and outputs need no care.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

HOOKED = "has_flat_hooks"
KEYWORD = "flat_plan"  # models hand the keywords that they do not know down to attention
IN_USE = "flat_plan_in_use"  # only our hooks hand this on, as a model without them may share the config
# The multiply-adds that a GPU does while the host launches a layer's kernels: 250 µs at 160 TFLOP/s. With
# less padding than that, a pass is bound by its launches, and a flat one has a fifth more of them.
LAUNCHES_COST = 2e10


class Plan(NamedTuple):
    real: Tensor  # for each token of the flat sequence, its place in the flattened batch
    rows: Tensor  # for each place in the batch, its token of the flat sequence; padding repeats one

    def flat(self, padded: Tensor) -> Tensor:
        whole = padded.expand(*self.rows.shape, *padded.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.real)[None]

    def padded(self, flat: Tensor) -> Tensor:
        return flat[0].index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)


def plan_for(mask: Tensor, least_padding: int = 1) -> Plan | None:
    """Plan a flat pass. None where there is too little padding to leave out, or the mask tells more."""
    is_real = mask.flatten() != 0
    real = is_real.nonzero()[:, 0]
    if mask.ndim != 2 or not len(real) or len(is_real) - len(real) < least_padding:
        return None
    return Plan(real, (is_real.cumsum(0) - 1).clamp(min=0).view_as(mask))


def least_padding_on_a_gpu(model: PreTrainedModel) -> int:
    """The padding at which a flat pass begins to pay for its further launches."""
    layers = layers_of(model)
    assert layers is not None
    return math.ceil(LAUNCHES_COST * len(layers) / sum(weight.numel() for weight in layers.parameters()))


def _keep_rows_if_asked(backbone: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict]:
    """Whoever asks for each layer's output expects rows."""
    wants_layers = keywords.get("output_hidden_states") or keywords.get("output_attentions")
    return arguments, (keywords | {KEYWORD: None} if wants_layers else keywords)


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
        *(part.register_forward_pre_hook(_keep_rows_if_asked, with_kwargs=True) for part in backbones),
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
