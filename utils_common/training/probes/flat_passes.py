"""Whether our attention suits a model, and whether rows can share one flat sequence."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ... import anatomy, private
from ...batching import attention, flat
from ...storage import weights
from . import trial
from .trial import TOLERANCE, differ, failure_means_no, made_up_row, output_of, probing, reads_tokens

LENGTHS = (5, 70, 11)  # one is past the usual local window of an encoder
AGAINST_FLAT_PASSES = ["layerdrop", "is_encoder_decoder", "output_hidden_states", "output_router_logits"]
AGAINST_FLAT_PASSES += ["attn_temperature_tuning"]  # it goes by a token's place, past the probes' lengths


@torch.no_grad()
def try_attention(model: nn.Module) -> bool:
    """Install our attention in the place of SDPA, and keep it only if a padded batch comes out the same."""
    inner = weights.core(model)
    if not reads_tokens(inner) or private.attention_name(inner) not in ("sdpa", attention.NAME):
        return False
    with probing(inner), ExitStack() as on_doubt, failure_means_no():
        ids = made_up_row(inner).repeat(2, 1)
        mask = torch.ones_like(ids)
        mask[1, 3:] = 0
        before = output_of(inner.base_model, ids, mask)[mask.bool()]
        on_doubt.callback(attention.install(inner, inner.device))
        after = output_of(inner.base_model, ids, mask)[mask.bool()]
        if private.attention_name(inner) == attention.NAME and not differ(before, after, TOLERANCE):
            on_doubt.pop_all()
            return True
    return False


@torch.no_grad()
def try_flat_passes(model: nn.Module) -> bool:
    """Install flat passes, and keep them only if each row comes out as it does alone."""
    inner = weights.core(model)
    if not reads_tokens(inner) or any(trial.has_setting(inner, name) for name in AGAINST_FLAT_PASSES):
        return False
    if trial.adapter_counts_places(model):
        return False
    if (layers := flat.layers_of(inner)) is None or not try_attention(model):
        return False
    if flat.is_installed(layers):  # by an earlier Trainer
        return True
    with probing(inner), ExitStack() as on_doubt, failure_means_no():
        on_doubt.callback(flat.install(inner, layers))
        if not _mixes_rows(inner, layers):
            on_doubt.pop_all()
            return True
    return False


@torch.no_grad()
def shares_prefixes(model: nn.Module) -> bool:
    """Whether a model with flat passes gives the same if the prefixes of its rows are computed once."""
    inner = weights.core(model)
    layers = flat.layers_of(inner)
    if layers is None or not any(getattr(part, "is_causal", False) is True for part in layers.modules()):
        return False
    ids = made_up_row(inner).repeat(3, 1)
    ids[1, -4:], ids[2, -2:] = ids[0, :4], ids[0, :2]
    mask, given, states = torch.ones_like(ids), list[Tensor](), list[Tensor]()

    def note_inputs(tensors: list[Tensor]) -> bool:
        given.extend(tensors)
        return True

    with probing(inner), trial.least_rounding(inner) as tolerance, failure_means_no():
        with layers[-1].register_forward_hook(lambda _, __, output: states.append(output)):
            for keywords in {}, {flat.KEYWORD: _plan(mask, ids.cpu())._replace(accepts=note_inputs)}:
                inner.forward(input_ids=ids, attention_mask=mask, **keywords)
        gets_only_ours = len(given) == len((ids, mask))  # a head may add inputs of its own
        return gets_only_ours and not differ(states[0], states[1], tolerance)
    return False


def _plan(mask: Tensor, ids: Tensor | None = None) -> flat.Plan:
    plan = flat.plan_for(mask.cpu(), ids)
    assert plan is not None
    return plan.to(mask.device)


def _mixes_rows(model: PreTrainedModel, layers: nn.ModuleList) -> bool:
    limit = anatomy.position_limit(model.config, model)
    lengths = [min(length, limit or length) for length in LENGTHS]
    first, *others = rows = [made_up_row(model, length, seed) for seed, length in enumerate(lengths)]
    with trial.least_rounding(model) as tolerance:
        pairs = zip(rows, _in_one_sequence(model, layers, rows), strict=True)
        if any(differ(output_of(model.base_model, row)[0], line, tolerance) for row, line in pairs):
            return True
    with trial.equal_rounding(model) as tolerance:
        neighbours = first, made_up_row(model, lengths[0], seed=len(rows))
        outputs = (_in_one_sequence(model, layers, [row, *others])[1:] for row in neighbours)
        return any(differ(one, other, tolerance) for one, other in zip(*outputs, strict=True))


def _in_one_sequence(model: PreTrainedModel, layers: nn.ModuleList, rows: list[Tensor]) -> list[Tensor]:
    ids = pad_sequence([row[0] for row in rows], batch_first=True)
    mask = pad_sequence([torch.ones_like(row[0]) for row in rows], batch_first=True)
    seen: list[int] = []
    with layers[-1].register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0]))):
        hidden = model.base_model(input_ids=ids, attention_mask=mask, **{flat.KEYWORD: _plan(mask)})[0]
    if seen != [1]:
        raise LookupError("the model does not hand the plan to its layers")
    return [line[: row.shape[1]] for line, row in zip(hidden, rows, strict=True)]
