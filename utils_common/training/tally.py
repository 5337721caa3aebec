"""Each step's loss over all ranks, and the check that it is finite."""

import math
from dataclasses import dataclass, field

import torch

from ..distributed import ranks
from ..errors import UserError

STEPS_BETWEEN_GPU_READS = 16
LEAST_LOSS_SCALE = 1.0  # below it, the gradient overflows even unscaled


@dataclass
class Tally:
    """Holds each step's loss on the device for a while, because reading it makes the host wait."""

    pending: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    overflows: int = 0  # steps that fp16 has skipped

    def add(self, step: int, loss_share: torch.Tensor, grad_norm: torch.Tensor) -> None:
        self.pending.append(
            (step, torch.stack([loss_share.float(), grad_norm.to(loss_share.device).float()]))
        )

    def is_due(self) -> bool:
        return len(self.pending) >= (STEPS_BETWEEN_GPU_READS if self.pending[0][1].is_cuda else 1)

    def settle(self, loss_scaling: bool) -> float:
        """The sum of the pending steps' losses. A step that is not finite stops every rank."""
        if not self.pending:
            return 0.0
        steps, values = zip(*self.pending, strict=True)
        self.pending = []
        total = 0.0
        for step, *shares in zip(steps, *ranks.gather(torch.stack(values).tolist()), strict=True):
            loss, grad_norm = sum(share[0] for share in shares) / len(shares), shares[0][1]
            # With fp16, an overflowing gradient only makes the scaler skip the step.
            if not math.isfinite(loss) or not (loss_scaling or math.isfinite(grad_norm)):
                raise UserError(
                    f"Training stopped: at step {step} the loss is {loss:g} and the gradient norm is "
                    f"{grad_norm:g}. No checkpoint holds that step. Try a lower --learning_rate, or "
                    "--bf16 in place of --fp16."
                )
            total += loss
            self.overflows += not math.isfinite(grad_norm)
        return total

    def require_progress(self, loss_scale: float, step: int, steps: int) -> None:
        """fp16 skips a few steps while its loss scale settles. A scale that only falls trains nothing."""
        if loss_scale < LEAST_LOSS_SCALE or self.overflows == steps:
            raise UserError(
                f"Training stopped at step {step}: the gradient has overflowed in {self.overflows} steps, "
                f"which were skipped, and the fp16 loss scale is down to {loss_scale:g}. Use --bf16, or "
                "full precision."
            )
