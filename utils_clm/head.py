"""The language-model head, applied in slices, so that full logits never exist."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

from utils_common import UserError, devices, private
from utils_common.collate import IGNORE

# A slice has so many positions and, on a CPU, so many tokens of the vocabulary at a time. Such a block
# stays in a CPU's cache. A GPU is fastest with one fused softmax over the whole vocabulary.
CPU_POSITIONS, CPU_VOCABULARY, GPU_POSITIONS = 1024, 1024, 2048


class Targets(NamedTuple):
    """The positions of a batch that are scored, and the token that follows each."""

    places: Tensor  # in the flattened batch
    tokens: Tensor

    @classmethod
    def of(cls, labels: Tensor, device: torch.device) -> "Targets":
        """Find them in labels that are on the host. A GPU would make the host wait for their number."""
        following = pad(labels[:, 1:], (0, 1), value=IGNORE).flatten()
        places = (following != IGNORE).nonzero()[:, 0]
        return cls(*devices.move(torch.stack([places, following[places]]), device))

    def pick(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self.places)


class _Scores(NamedTuple):
    losses: Tensor  # a column
    likeliest: Tensor  # a column of tokens, which training leaves empty
    slopes: list[tuple[slice, Tensor]]  # for training: the loss's gradient by each block of the logits


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, is_training: bool
) -> Iterator[tuple[slice, _Scores]]:
    is_on_cpu = devices.is_cpu(hidden.device)
    for part in _cut(len(hidden), CPU_POSITIONS if is_on_cpu else GPU_POSITIONS):
        if is_on_cpu:
            yield part, _in_blocks(hidden[part], weight, bias, targets[part], is_training)
        else:
            yield part, _at_once(linear(hidden[part], weight, bias), targets[part], is_training)


def _at_once(logits: Tensor, targets: Tensor, is_training: bool) -> _Scores:
    logs, gold = logits.log_softmax(dim=-1, dtype=torch.float32), targets[:, None]
    losses = -logs.gather(1, gold)
    if not is_training:
        return _Scores(losses, logits.argmax(dim=-1, keepdim=True), [])
    # That gradient is the softmax, less 1 at the target.
    slope = logs.exp_().scatter_add_(1, gold, torch.full_like(losses, -1))
    return _Scores(losses, gold[:0], [(slice(None), slope.to(logits.dtype))])


def _in_blocks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, is_training: bool
) -> _Scores:
    """As `_at_once`, by a running log-sum-exp: `mass` sums the powers of the logits less their `peak`."""
    if (outside := targets[(targets < 0) | (targets >= len(weight))]).numel():  # no block would hold it
        raise IndexError(f"The label {outside[0]} is out of bounds for a head of {len(weight)} tokens.")
    mass, gold = torch.zeros(2, len(hidden), 1, dtype=torch.float32)
    peak = torch.full_like(mass, torch.finfo(mass.dtype).min)  # finite, as a whole block may be -inf
    likeliest, kept = torch.zeros_like(mass, dtype=torch.long), []
    for tokens in _cut(len(weight), CPU_VOCABULARY):
        product = linear(hidden, weight[tokens], None if bias is None else bias[tokens])
        logits, rows = product.float(), ((tokens.start <= targets) & (targets < tokens.stop)).nonzero()[:, 0]
        places = rows, targets[rows] - tokens.start
        gold[rows, 0] = logits[places]
        before, peak = peak, torch.maximum(peak, logits.amax(dim=1, keepdim=True))
        if not is_training:  # an argmax is ten times as slow as a maximum, and few rows need one
            higher = (peak > before)[:, 0]
            likeliest[higher] = logits[higher].argmax(dim=1, keepdim=True) + tokens.start
        mass = mass * (before - peak).exp() + logits.sub_(peak).exp_().sum(dim=1, keepdim=True)
        if is_training:
            kept.append((tokens, logits, peak, places))
    slopes = []
    for tokens, powers, own_peak, places in kept:
        powers.mul_((own_peak - peak).exp() / mass)[places] -= 1
        slopes.append((tokens, powers.to(product.dtype)))
    return _Scores(peak - gold + mass.log(), likeliest, slopes)


def token_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """For each position, its loss and the most likely token."""
    losses = cross_entropy(logits.float(), targets, reduction="none")
    return torch.stack([losses, logits.max(dim=-1).indices.float()], dim=-1)


def scores_in_slices(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets) -> Tensor:
    """As `token_scores` of the head's logits. Positions with no target are left out, and get zeros."""
    scores = hidden.new_zeros((*hidden.shape[:2], 2), dtype=torch.float32)
    for part, found in _slices(targets.pick(hidden), weight, bias, targets.tokens, is_training=False):
        scores.flatten(0, 1).index_copy_(0, targets.places[part], torch.cat(found[:2], dim=1))
    return scores


class SummedLoss(torch.autograd.Function):
    """Cross-entropy through a linear head. Each slice's gradient is taken while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shares: Tensor
    ) -> Tensor:
        """`shares` weighs each position."""
        given = hidden, weight, bias, targets, shares
        of_hidden, of_weight, of_bias, _, of_shares = grads = [
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in zip(given, ctx.needs_input_grad, strict=True)
        ]
        total = hidden.new_zeros((), dtype=torch.float32)
        for part, found in _slices(hidden, weight, bias, targets, is_training=True):
            share = shares[part, None]
            total += (found.losses * share).sum()
            if of_shares is not None:
                of_shares[part] = found.losses[:, 0]
            weighted = hidden[part] if of_weight is None else hidden[part] * share
            while found.slopes:  # each is freed once it is used
                tokens, slope = found.slopes.pop()
                if of_hidden is not None:
                    of_hidden[part].addcmul_(slope @ weight[tokens], share)
                if of_weight is not None:
                    _add_product(of_weight[tokens], slope.T, weighted)
                if of_bias is not None:
                    of_bias[tokens] += (slope * share).sum(dim=0)
        ctx.save_for_backward(*grads)
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UserError(
                "next_token_loss has no second derivative, which create_graph=True asks for. Compute this "
                "loss from the logits of model(**self.model_inputs(inputs))."
            )
        scaled = Tensor.mul if private.keeps_graph() else Tensor.mul_  # the weight's gradient is large
        return tuple(None if grad is None else scaled(grad, outer[0]) for grad in ctx.saved_tensors)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to a float32 sum, with `left`'s precision."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
        return
    # Summed over a slice, float16 products would overflow before any loss scale could act.
    peak = right.abs().amax().clamp(min=torch.finfo(torch.float32).tiny)
    total.addcmul_(left @ (right / peak).to(left.dtype), peak)
