"""Whether rows can share one flat sequence: for the model, and for the loss."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ... import anatomy, private
from ...batching import flat
from ...storage import weights
from .trial import (
    differ,
    has_setting,
    is_half,
    made_up_row,
    output_of,
    probing,
    reads_tokens,
    rounds_by_neighbours,
)

LENGTHS = (5, 70, 11)  # one is past the usual local window of an encoder
AGAINST_FLAT_PASSES = ("layerdrop", "is_encoder_decoder", "output_hidden_states", "output_router_logits")


@torch.no_grad()
def try_flat_passes(model: nn.Module) -> bool:
    """Install flat passes, and keep them only if each row comes out as it does alone."""
    inner = weights.core(model)
    if not reads_tokens(inner) or private.attention_name(inner) not in ("sdpa", flat.NAME):
        return False
    layers = flat.layers_of(inner)
    if layers is None or any(has_setting(inner, name) for name in AGAINST_FLAT_PASSES):
        return False
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):  # it lengthens rows
        return False
    if flat.is_installed(layers):  # by an earlier Trainer
        return True
    with probing(inner), ExitStack() as on_doubt, suppress(Exception):  # a model may fail in any way
        lengths = [min(length, anatomy.position_limit(inner.config) or length) for length in LENGTHS]
        rows = [made_up_row(inner, length, seed) for seed, length in enumerate(lengths)]
        alone = [output_of(inner.base_model, row)[0] for row in rows]
        on_doubt.callback(flat.install(inner, layers))
        together = _in_one_sequence(inner, layers, rows)
        # Half precision could hide a leak from that comparison, but not from one of equal shapes.
        beside_another = _in_one_sequence(
            inner, layers, [made_up_row(inner, lengths[0], seed=len(rows)), *rows[1:]]
        )
        is_coarse = rounds_by_neighbours(inner)
        if not (
            any(differ(*pair, is_half(inner)) for pair in zip(alone, together, strict=True))
            or any(differ(*pair, is_coarse) for pair in zip(together[1:], beside_another[1:], strict=True))
        ):
            on_doubt.pop_all()
            return True
    return False


def _in_one_sequence(model: PreTrainedModel, layers: nn.ModuleList, rows: list[Tensor]) -> list[Tensor]:
    ids = pad_sequence([row[0] for row in rows], batch_first=True)
    mask = pad_sequence([torch.ones_like(row[0]) for row in rows], batch_first=True)
    seen: list[int] = []
    with layers[-1].register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0]))):
        plan = {flat.KEYWORD: flat.plan_for(mask)}
        hidden = model.base_model(input_ids=ids, attention_mask=mask, **plan)[0]
    if seen != [1]:
        raise LookupError("the model does not hand the plan to its layers")
    return [line[: row.shape[1]] for line, row in zip(hidden, rows, strict=True)]


@torch.no_grad()
def loss_is_unchanged(model: nn.Module, loss: Callable[[bool], Tensor]) -> bool:
    """Whether `loss(is_flat)` is the same either way. An edited one may look inside the layers."""
    inner, losses = weights.core(model), []
    with probing(model), torch.compiler.set_stance("force_eager"), suppress(Exception):
        for is_flat in (False, True):
            torch.manual_seed(0)
            losses.append(loss(is_flat))
        return not differ(losses[0], losses[1], is_half(inner))
    return False
