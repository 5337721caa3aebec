"""The Trainer for language models: a few sums for each block in place of logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from utils_common import Inputs, Trainer
from utils_common.collate import IGNORE
from utils_common.storage.weights import core

from .head import SummedLoss, has_plain_head, replaced, scores_in_slices, token_scores


def _next(values: Tensor, filler: int) -> Tensor:
    """At each position, the value of the token that follows it."""
    return pad(values[:, 1:], (0, 1), value=filler)


def _mean(losses: Tensor, targets: Tensor) -> Tensor:
    return losses.contiguous().sum() / (targets != IGNORE).sum().clamp(min=1)


class ClmTrainer(Trainer):
    """`compute_metrics` gets sums for each block and, with `keep_tokens`, the predicted tokens too."""

    extra_columns: tuple[str, ...] = ("bytes", "rows")
    loss_is_plain_mean = predicts_next_token = True

    def __init__(self, *arguments: Any, keep_tokens: bool = False, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.keep_tokens = keep_tokens
        # Compilers and fused kernels have their own ways with the head.
        self.slices_head = not (
            self.label_smoother or self.is_compiled or self.args.use_liger_kernel
        ) and has_plain_head(core(self.model))
        self._scored: tuple[Inputs, Tensor] | None = None

    def model_inputs(self, inputs: Inputs) -> Inputs:
        # Padding comes last, where no token sees it. With no mask, attention takes its fastest path.
        return {
            name: value for name, value in super().model_inputs(inputs).items() if name != "attention_mask"
        }

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **keywords: Any
    ) -> Any:
        if return_outputs or self.compute_loss_func is not None:
            return self._loss_from_logits(model, inputs, return_outputs, **keywords)
        return self.next_token_loss(model, inputs)

    def next_token_loss(self, model: nn.Module, inputs: Inputs, weights: Tensor | None = None) -> Tensor:
        """The mean cross-entropy of the labelled tokens. `weights`, shaped like the labels, scales each."""
        targets = _next(inputs["labels"], IGNORE)
        counted = targets != IGNORE
        shares = counted.float() if weights is None else counted * _next(weights, 0).float()
        count = counted.sum().clamp(min=1)
        if not model.training:
            self._scored = inputs, self._token_scores(model, inputs)
            return _mean(self._scored[1][..., 0] * shares, targets)
        if self.slices_head:
            head = core(model).get_output_embeddings()

            def summed_loss(hidden: Tensor) -> Tensor:
                flat = hidden.flatten(0, 1), head.weight, head.bias, targets.flatten(), shares.flatten()
                return SummedLoss.apply(*flat).view(1, 1, 1)

            with replaced(head, summed_loss):
                return model(**self.model_inputs(inputs)).logits.sum() / count
        loss, outputs = self._loss_from_logits(model, inputs, return_outputs=True)
        if weights is None:
            return loss
        # The model's loss may hold more, such as a router's, and already counts each token once.
        smoothing = self.args.label_smoothing_factor
        losses = cross_entropy(
            outputs.logits.float().mT, targets, reduction="none", label_smoothing=smoothing
        )
        return loss + (losses * (shares - 1)).sum() / count

    def _loss_from_logits(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool, **keywords: Any
    ) -> Any:
        taken = self.model_inputs(inputs) | {"labels": inputs["labels"]}
        return super().compute_loss(model, taken, return_outputs, **keywords)

    def _token_scores(self, model: nn.Module, inputs: Inputs) -> Tensor:
        taken, targets = self.model_inputs(inputs), _next(inputs["labels"], IGNORE)
        if not self.slices_head:
            rows = zip(model(**taken).logits, targets, strict=True)
            return torch.stack([token_scores(logits, row_targets) for logits, row_targets in rows])
        head = core(model).get_output_embeddings()
        with replaced(head, lambda hidden: scores_in_slices(head, hidden, targets)):
            return model(**taken).logits

    def prediction_step(
        self, model: nn.Module, inputs: Inputs, prediction_loss_only: bool, **_: object
    ) -> tuple:
        """The loss is `compute_loss`'s. The sums, and so the perplexity, are always the plain ones."""
        self._scored = None
        given = {name: value.clone() if torch.is_tensor(value) else value for name, value in inputs.items()}
        loss = self.compute_loss(model, given, num_items_in_batch=self.targets_in(inputs) or 1)
        if prediction_loss_only:
            return loss, None, None
        targets = _next(inputs["labels"], IGNORE)
        # A loss that went through `next_token_loss` with the same tokens has already scored them.
        known = self._scored
        if known and all(torch.equal(known[0][name], inputs[name]) for name in ("input_ids", "labels")):
            scores = known[1]
        else:
            scores = self._token_scores(model, inputs)
        losses, predicted = scores[..., 0], scores[..., 1].long()
        sums = {
            "loss": losses.sum(dim=1),
            "tokens": (targets != IGNORE).sum(dim=1),
            "correct": (predicted == targets).sum(dim=1),
            "is_the_loss": (loss == _mean(losses, targets)).expand(len(losses)),
            "bytes": inputs["bytes"],
            "rows": inputs["rows"],
        }
        if self.keep_tokens:
            return loss, sums | {"predicted": predicted}, targets
        return loss, sums, sums["tokens"]
