"""The language-model head, applied in slices, so that full logits never exist."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

from utils_common import devices
from utils_common.collate import IGNORE

# The positions in a slice. A CPU scores small slices faster, but sums a gradient better over large ones.
CPU_POSITIONS, GPU_POSITIONS = 128, 2048
TIMES_FOR_TRAINING = 4
CPU_VOCABULARY = 1024  # tokens in one product. A CPU takes 1.5 times as long over the whole head at once.
SOFTMAX_PARTS = 8  # of a CPU's slice in evaluation, so that the softmax needs little memory of its own


class Targets(NamedTuple):
    """The positions of a batch that are scored, and the token that follows each."""

    places: Tensor  # in the flattened batch
    tokens: Tensor

    @classmethod
    def of(cls, labels: Tensor, device: torch.device) -> "Targets":
        """Find them in labels that are on the host. A GPU would make the host wait for their number."""
        following = pad(labels[:, 1:], (0, 1), value=IGNORE).flatten()
        places = (following != IGNORE).nonzero()[:, 0]
        return cls(*torch.stack([places, following[places]]).to(device, non_blocking=devices.is_gpu(device)))

    def pick(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self.places)


def _sliced_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, times: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Each slice of the positions, with logits that hold until the next one is asked for."""
    is_on_cpu = devices.is_cpu(hidden.device)
    size = CPU_POSITIONS * times if is_on_cpu else GPU_POSITIONS
    parts = [slice(start, start + size) for start in range(0, len(hidden), size)]
    if not is_on_cpu:
        yield from ((part, linear(hidden[part], weight, bias)) for part in parts)
        return
    # The slices share one buffer, of autocast's type. New memory for each would cost a sixth in page faults.
    buffer = linear(hidden[:0], weight[:0]).new_empty(min(size, len(hidden)), len(weight))
    for part in parts:
        logits = buffer[: len(hidden[part])]
        for start in range(0, len(weight), CPU_VOCABULARY):
            tokens = slice(start, start + CPU_VOCABULARY)
            logits[:, tokens] = linear(hidden[part], weight[tokens])
        yield part, logits if bias is None else logits.add_(bias)


def token_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """For each position, its loss and the most likely token."""
    losses = cross_entropy(logits.float(), targets, reduction="none")
    return torch.stack([losses, logits.max(dim=-1).indices.float()], dim=-1)


def scores_in_slices(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets) -> Tensor:
    """As `token_scores` of the head's logits. Positions with no target are left out, and get zeros."""
    scores = hidden.new_zeros((*hidden.shape[:2], 2), dtype=torch.float32)
    count, parts = SOFTMAX_PARTS if devices.is_cpu(hidden.device) else 1, list[Tensor]()
    for part, logits in _sliced_logits(targets.pick(hidden), weight, bias):
        parts += map(token_scores, logits.chunk(count), targets.tokens[part].chunk(count))
    if parts:
        scores.flatten(0, 1).index_copy_(0, targets.places, torch.cat(parts))
    return scores


class SummedLoss(torch.autograd.Function):
    """Cross-entropy through a linear head. Each slice's gradient is taken while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shares: Tensor
    ) -> Tensor:
        """`shares` weighs each position, and is 0 where there is no target."""
        grads = [
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        total = hidden.new_zeros((), dtype=torch.float32)
        for part, logits in _sliced_logits(hidden, weight, bias, TIMES_FOR_TRAINING):
            share, gold = shares[part, None], targets[part].clamp(min=0)[:, None]
            log_shares = logits.log_softmax(dim=-1, dtype=torch.float32)
            total -= (log_shares.gather(1, gold) * share).sum()
            # The gradient of the loss by the logits is the softmax, less 1 at the target.
            slope = log_shares.exp_().scatter_add_(1, gold, -torch.ones_like(gold, dtype=torch.float32))
            slope = slope.to(logits.dtype)
            if grads[0] is not None:
                grads[0][part] = (slope @ weight) * share
            if grads[1] is not None:
                _add_product(grads[1], slope.T, hidden[part] * share)
            if grads[2] is not None:
                grads[2] += (slope * share).sum(dim=0)
        ctx.save_for_backward(*grads)
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * outer[0] for grad in ctx.saved_tensors), None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to a float32 sum, with `left`'s precision."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
        return
    # Summed over a slice, float16 products would overflow before any loss scale could act.
    peak = right.abs().amax().clamp(min=torch.finfo(torch.float32).tiny)
    total.addcmul_(left @ (right / peak).to(left.dtype), peak)
