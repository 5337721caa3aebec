"""Dropout that on a CPU draws only the places that it drops. A draw for each value is slow there."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import devices


def dropout(values: Tensor, p: float) -> Tensor:
    """As torch's `dropout` in training, with other random numbers."""
    is_sparse = 0 < p < 0.5 and values.numel() and devices.is_cpu(values.device)
    if not is_sparse or torch.compiler.is_compiling():
        return nn.functional.dropout(values, p)
    # With a Poisson number of draws, each place is hit with probability p, independently of the others.
    count = torch.poisson(torch.tensor(-math.log1p(-p) * values.numel(), dtype=torch.float64))
    places = torch.randint(2**62, (int(count),)) % values.numel()  # a narrow range would be drawn unevenly
    return _Drop.apply(values, places, 1 / (1 - p))


class _Drop(torch.autograd.Function):
    """Scale the values and zero some places. The gradient is the same map, where autograd takes two."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, places: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(places)
        ctx.scale, scaled = scale, values.contiguous() * scale
        scaled.view(-1).index_fill_(0, places, 0)
        return scaled

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return _Drop.apply(outer[0], *ctx.saved_tensors, ctx.scale), None, None


class SparseDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input
