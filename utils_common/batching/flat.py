"""Flat passes: between a model's first layer and its last, a batch is one sequence of its real tokens.

Attention alone sees the rows, padded again and under the model's own mask. The embeddings and the head
see the usual batch, so positions, local windows and outputs need no care.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME = "everyrank_flat_sdpa"
HOOKED = "has_flat_hooks"
KEYWORD = "flat_plan"  # models hand the keywords that they do not know down to attention
IN_USE = "flat_plan_in_use"  # only our hooks hand this on, as a model without them may share the config
SIZES_AN_OCTAVE = 8  # of the flat sequence under compilation, which wastes 4% on average


class Plan(NamedTuple):
    real: Tensor  # for each token of the flat sequence, its place in the flattened batch
    rows: Tensor  # for each place in the batch, its token of the flat sequence; padding repeats one

    def flat(self, padded: Tensor) -> Tensor:
        whole = padded.expand(*self.rows.shape, *padded.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.real)[None]

    def padded(self, flat: Tensor) -> Tensor:
        return flat[0].index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)


def plan_for(mask: Tensor, few_sizes: bool = False) -> Plan | None:
    """None where there is no padding to leave out, or the mask tells more than that."""
    is_real = mask.flatten() != 0
    real = is_real.nonzero()[:, 0]
    if mask.ndim != 2 or len(real) in (0, len(is_real)):
        return None
    if few_sizes:
        step = max(1, 2 ** (len(real).bit_length() - 1) // SIZES_AN_OCTAVE)
        real = pad(real, (0, -len(real) % step), value=int(real[0]))
    return Plan(real, (is_real.cumsum(0) - 1).clamp(min=0).view_as(mask))


def _keep_rows_if_asked(backbone: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict]:
    """Whoever asks for each layer's output expects rows."""
    wants_layers = keywords.get("output_hidden_states") or keywords.get("output_attentions")
    return arguments, (keywords | {KEYWORD: None} if wants_layers else keywords)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *others: Any, **keywords: Any
) -> tuple:
    if (plan := keywords.get(IN_USE)) is None:
        return sdpa_attention_forward(module, query, key, value, *others, **keywords)
    in_rows = (plan.padded(heads.transpose(1, 2)).transpose(1, 2) for heads in (query, key, value))
    return plan.flat(sdpa_attention_forward(module, *in_rows, *others, **keywords)[0]), None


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
    stacks = [
        part for part in model.base_model.modules() if isinstance(part, nn.ModuleList) and len(part) == count
    ]
    return stacks[0] if stacks and count else None


def is_installed(layers: nn.ModuleList) -> bool:
    return HOOKED in vars(layers)


def install(model: PreTrainedModel, layers: nn.ModuleList) -> Callable[[], None]:
    """Returns what undoes it. A call with no plan runs as before, and nothing of this is saved."""
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(NAME)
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
        model.set_attn_implementation("sdpa")
        for hook in hooks:
            hook.remove()

    return undo
