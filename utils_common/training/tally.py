"""Each step's loss over all ranks, and the check that it is finite."""

import math
from dataclasses import dataclass, field

import torch

from .. import devices
from ..distributed import ranks
from ..errors import UserError

STEPS_BETWEEN_GPU_READS = 16
LEAST_LOSS_SCALE = 1.0  # below it, the gradient overflows even unscaled


@dataclass
class Tally:
    """Holds each step's loss on the device for a while, because reading it makes the host wait."""

    pending: list[tuple[int, torch.Tensor]] = field(default_factory=list)

    def add(self, step: int, loss: torch.Tensor, grad_norm: torch.Tensor) -> None:
        self.pending.append((step, torch.stack([loss.float(), grad_norm.to(loss.device).float()])))

    def is_due(self) -> bool:
        is_on_gpu = devices.is_gpu(self.pending[0][1].device)
        return len(self.pending) >= (STEPS_BETWEEN_GPU_READS if is_on_gpu else 1)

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
        return total


class ScaleWatch:
    """Follows fp16's loss scale, which falls at each step that is skipped for an overflow."""

    def __init__(self, scaler: torch.amp.GradScaler, steps: int) -> None:
        self.scaler, self.scale = scaler, scaler.get_scale()
        self.if_all_skipped = self.scale * scaler.get_backoff_factor() ** steps

    def has_skipped(self) -> bool:
        """Ask once after each step. A fused optimiser skips on the device, where accelerate cannot see it."""
        before, self.scale = self.scale, self.scaler.get_scale()
        return self.scale < before

    def check(self, step: int) -> None:
        """A few steps are skipped while the scale settles. One that only falls trains nothing."""
        if self.scale < LEAST_LOSS_SCALE or self.scale <= self.if_all_skipped:
            raise UserError(
                f"Training stopped at step {step}: the gradient has overflowed again and again, those steps "
                f"were skipped, and the fp16 loss scale is down to {self.scale:g}. Use --bf16, or full "
                "precision."
            )
