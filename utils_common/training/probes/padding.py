"""Whether a model takes batches, and whether padding changes what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ... import anatomy
from ...storage import weights
from ..sparse_attention import sparse_parts
from . import trial
from .trial import PADDING, differ, fails, made_up_row, output_of, probing, reads_tokens


@dataclass(frozen=True)
class Traits:
    """Which rows can go through the model together and each come out as it would alone."""

    takes_batches: bool = True
    takes_padding: bool = True
    counted_token: int | None = None  # every row of a batch must hold it equally often
    longest_short_row: int | None = None  # a longer row changes the shorter ones of its batch

    def can_share(self, rows: Sequence[Mapping]) -> bool:
        if self == Traits():
            return True
        ids = [torch.as_tensor(row["input_ids"]) for row in rows]
        if not self.takes_padding:
            is_padded = any(0 in row.get("attention_mask", ()) for row in rows)
            if is_padded or len(set(map(len, ids))) > 1:
                return False
        if (limit := self.longest_short_row) is not None:
            sizes = (
                sum(row["attention_mask"]) if "attention_mask" in row else len(row["input_ids"])
                for row in rows
            )
            if len({size > limit for size in sizes}) > 1:
                return False
        token = self.counted_token
        if token is not None and len({int((row == token).sum()) for row in ids}) > 1:
            return False
        return self.takes_batches


@torch.no_grad()
def find_traits(model: nn.Module, padding_side: str) -> Traits:
    if not reads_tokens(inner := weights.core(model)):
        return Traits()
    with probing(inner):
        if fails(inner, row := made_up_row(inner)):
            return Traits()
        if fails(inner, row.repeat(2, 1)):
            return Traits(takes_batches=False, takes_padding=False)
        uneven, end = row.repeat(2, 1), trial.end_token(inner)
        uneven[0, 1] = row[0, -1]
        return Traits(
            takes_padding=not sparse_parts(inner) and not _padding_matters(inner, row, padding_side),
            counted_token=end if end is not None and fails(inner, uneven) else None,
            longest_short_row=anatomy.rope_switch(inner.config),
        )


def _padding_matters(model: PreTrainedModel, row: Tensor, side: str) -> bool:
    margins = (PADDING, 0) if side == "left" else (0, PADDING)

    def padded(part: nn.Module, filler: int, like: Tensor) -> Tensor:
        output = output_of(part, pad(row, margins, value=filler), pad(torch.ones_like(row), margins))
        has_a_value_a_token = output.shape != like.shape
        return output[:, margins[0] : margins[0] + like.shape[1]] if has_a_value_a_token else output

    # The backbone shows a leak that a new head's small weights, or a padding token of zeros, would hide.
    padding, word = getattr(model.config.get_text_config(), "pad_token_id", None) or 0, int(row[0, 0])
    has_backbone = model.base_model is not model and not fails(model.base_model, row)
    with trial.least_rounding(model) as tolerance:
        for part, filler in [(model, padding), *[(model.base_model, word)] * has_backbone]:
            alone = output_of(part, row)
            if differ(alone, padded(part, filler, alone), tolerance):
                return True
    if not has_backbone:
        return False
    with trial.equal_rounding(model) as tolerance:
        one, other = (padded(model.base_model, filler, alone) for filler in (padding, word))
    return differ(one, other, tolerance)
