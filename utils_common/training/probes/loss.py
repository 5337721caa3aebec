"""Whether a loss is what its Trainer says: the same on flat passes, and a mean over independent rows."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ... import anatomy
from ...batching.streams import ResumableStream
from ...data import rows
from ...storage import weights
from .trial import TOLERANCE, failure_means_no, least_rounding, probing

CANDIDATES, LARGEST_BATCH = 256, 32
KEPT_TOKENS = 24, 32  # of a language model's rows, whose targets are at the end


def sample_of(data: rows.Rows, label_names: Sequence[str], may_cut: bool) -> list[dict]:
    """Pick up to three short rows that differ in their length and their label."""
    if rows.is_stream(data):  # another program's stream may not bear being read
        short = rows.head(data, 2) if isinstance(data, ResumableStream) else []
    else:
        short = rows.fetch(data, np.argsort(rows.lengths(data))[: 2 if may_cut else CANDIDATES].tolist())
    if not short or not rows.length(short[0]):
        return []
    if may_cut:
        return [_end_of(row, kept) for row, kept in zip(short, KEPT_TOKENS, strict=False)]
    lengths = [rows.length(row) for row in short]
    labels = [_label_of(row, label_names) for row in short]
    longer = next((n for n, one in enumerate(lengths) if one != lengths[0]), len(short) - 1)
    other_label = next((n for n, one in enumerate(labels) if one != labels[0]), 0)
    return [dict(short[number]) for number in sorted({0, longer, other_label})]


def _label_of(row: dict, names: Sequence[str]) -> str:
    """Targets under other names are positions. Of those it matters whether they are 0, which means none."""
    return str(row.get("labels", row.get("label", [np.array_equal(row.get(name, 0), 0) for name in names])))


def _end_of(row: dict, tokens: int) -> dict:
    return {name: one[-tokens:] if np.shape(one) == (rows.length(row),) else one for name, one in row.items()}


@dataclass
class LossTrial:
    model: nn.Module
    summed_loss: Callable[[list[dict], bool], Tensor]  # of some rows, on a flat pass or a padded one
    sample: list[dict]
    is_training: bool
    tolerance: float = TOLERANCE
    makes_logits: bool = False  # whether a language model's head has run on the whole vocabulary

    @torch.no_grad()
    def loss(self, batch: list[dict], is_flat: bool = False, seed: int = 0) -> float:
        """Compute a summed loss with no dropout and the least rounding. It is NaN if that fails."""
        with probing(self.model), torch.compiler.set_stance("force_eager"), failure_means_no():  # noqa: SIM117
            with least_rounding(weights.core(self.model)) as self.tolerance, self._watching_the_head():
                self.model.training = self.is_training  # for a loss that asks; the layers stay as they are
                torch.manual_seed(seed)
                return float(self.summed_loss(batch, is_flat))
        return math.nan

    def _watching_the_head(self) -> AbstractContextManager | RemovableHandle:
        if (head := anatomy.language_head(weights.core(self.model))) is None:
            return nullcontext()

        def note(_: nn.Module, given: tuple, output: Tensor) -> None:
            self.makes_logits |= output.shape[-1] >= len(head.weight)

        return head.register_forward_hook(note)

    def agree(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self.tolerance, abs_tol=1e-6)

    def takes_flat_passes(self) -> bool:
        """An edited loss may look inside the layers, or make the states of equal prefixes differ."""
        batch = copy.deepcopy(self.sample)
        if rows.has_plain_tokens(batch[0]):
            half = min(map(rows.length, batch)) // 2
            if isinstance(ids := batch[-1]["input_ids"], tuple):
                ids = batch[-1]["input_ids"] = list(ids)
            ids[:half] = batch[0]["input_ids"][:half]
        return self.agree(self.loss(batch), self.loss(batch, is_flat=True))

    def couples_rows(self, batch_size: int) -> bool:
        """Whether a batch's loss differs from the sum of its rows'. A random one cannot be judged."""
        times = max(1, (min(batch_size, LARGEST_BATCH) - 1) // len(self.sample))
        batch = [self.sample[0], *self.sample * times]  # uneven, so that a mean in the wrong place shows
        whole, each = self.loss(batch), [self.loss([row]) for row in self.sample]
        if self.agree(whole, each[0] + times * sum(each)):
            return False
        return self.agree(whole, self.loss(batch, seed=1))
