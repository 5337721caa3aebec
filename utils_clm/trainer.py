"""The Trainer for language models: a few sums for each block in place of logits."""

from typing import Any

import torch
from torch.nn.functional import pad

from utils_common import Trainer
from utils_common.collate import IGNORE
from utils_common.storage import weights

from .head import SummedLoss, plain_head, replaced, scores_in_slices, token_scores


class ClmTrainer(Trainer):
    """`compute_metrics` gets sums for each block and, with `keep_tokens`, the predicted tokens too."""

    extra_columns = ("bytes", "rows")

    def __init__(self, *arguments: Any, keep_tokens: bool = False, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.keep_tokens, self.predicts_next_token = keep_tokens, True
        model = weights.core(self.model)
        own_loss = self.compute_loss_func or type(self).compute_loss is not ClmTrainer.compute_loss
        self.loss_is_plain_mean = not own_loss and not getattr(model.config, "output_router_logits", False)
        # Compilers and fused kernels have their own ways with the head.
        needs_logits = own_loss or self.label_smoother or self.is_compiled or self.args.use_liger_kernel
        self.head = None if needs_logits else plain_head(model)

    def _split(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
        """What the model takes, and each position's next token."""
        # Padding comes last, where no token sees it. With no mask, attention takes its fastest path.
        dropped = (*self.extra_columns, "labels", "attention_mask")
        taken = {name: value for name, value in inputs.items() if name not in dropped}
        return taken, pad(inputs["labels"][:, 1:], (0, 1), value=IGNORE)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **keywords: Any
    ) -> Any:
        taken, targets = self._split(inputs)
        head = self.head
        if head is None or return_outputs:
            return super().compute_loss(
                model, taken | {"labels": inputs["labels"]}, return_outputs, **keywords
            )

        def summed_loss(hidden: torch.Tensor) -> torch.Tensor:
            return SummedLoss.apply(hidden.flatten(0, 1), head.weight, head.bias, targets.flatten()).view(
                1, 1, 1
            )

        with replaced(head, summed_loss):
            return model(**taken).logits.sum() / (targets != IGNORE).sum().clamp(min=1)

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, **_: Any
    ) -> Any:
        taken, targets = self._split(inputs)
        head = self.head
        if head is None:
            rows = zip(model(**taken).logits, targets, strict=True)
            scores = torch.stack([token_scores(logits, row_targets) for logits, row_targets in rows])
        else:
            with replaced(head, lambda hidden: scores_in_slices(head, hidden, targets)):
                scores = model(**taken).logits
        losses, predicted = scores[..., 0], scores[..., 1].long()
        sums = {
            "loss": losses.sum(dim=1),
            "tokens": (targets != IGNORE).sum(dim=1),
            "correct": (predicted == targets).sum(dim=1),
            "bytes": inputs["bytes"],
            "rows": inputs["rows"],
        }
        loss = sums["loss"].sum() / sums["tokens"].sum().clamp(min=1)
        if prediction_loss_only:
            return loss, None, None
        if self.keep_tokens:
            return loss, sums | {"predicted": predicted}, targets
        return loss, sums, sums["tokens"]
