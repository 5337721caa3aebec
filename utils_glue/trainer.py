"""The Trainer for classes, tags and scores, whose rows may have weights."""

import math
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from utils_common import Inputs, Trainer, UserError
from utils_common.collate import WINDOWS
from utils_common.training.probes import LossTrial

from .windows import Pooled


class GlueTrainer(Trainer):
    """A training batch may have a `row_weight`, and a `tag_weight` for the positive case of each tag."""

    extra_columns: tuple[str, ...] = ("row_weight", "tag_weight", WINDOWS)
    loss_is_plain_mean = takes_flat_passes = True

    def model_for(self, model: Any, inputs: Inputs) -> Any:
        return Pooled(model, inputs[WINDOWS], self.row_losses) if WINDOWS in inputs else model

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **more: Any
    ) -> Any:
        if "row_weight" not in inputs or self.compute_loss_func is not None:
            taken = {name: value for name, value in inputs.items() if name not in GlueTrainer.extra_columns}
            return super().compute_loss(model, taken, return_outputs, **more)
        outputs = model(**self.model_inputs(inputs))
        loss = (self.row_losses(outputs.logits, inputs) * inputs["row_weight"]).sum() / self.divisor(inputs)
        return (loss, outputs) if return_outputs else loss

    def row_losses(self, logits: Tensor, inputs: Inputs) -> Tensor:
        """Each row's cross-entropy, its mean binary one over the tags, or its score's squared error."""
        logits, labels = logits.float(), inputs["labels"]
        if labels.ndim == 2:
            weight = inputs.get("tag_weight")
            losses = binary_cross_entropy_with_logits(logits, labels, reduction="none", pos_weight=weight)
            return losses.mean(dim=1)
        if labels.is_floating_point():
            return mse_loss(logits[:, 0], labels, reduction="none")
        smoothing = self.args.label_smoothing_factor
        return cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

    def count_targets(self, inputs: Inputs) -> float | Tensor:
        return inputs["row_weight"].sum() if "row_weight" in inputs else super().count_targets(inputs)

    def check_loss(self, trial: LossTrial) -> None:
        """Also refuse a loss that leaves out the weights that the flags ask for."""
        super().check_loss(trial)
        if "row_weight" not in trial.sample[0]:
            return
        row: dict = trial.sample[0] | {"row_weight": 1.0}
        label = np.asarray(row["labels"])
        other = row | {"labels": 1 - label if label.dtype.kind == "f" else int(label == 0)}
        heavy, tags = {"row_weight": 9.0}, {"tag_weight": 9 * np.asarray(row.get("tag_weight", 1))}
        # The two batches of a pair have one divisor, and differ only in their weights.
        pairs = {"row_weight": ([row | heavy, other], [row, other | heavy])}
        pairs |= {"tag_weight": ([row, other], [row | tags, other | tags])} if "tag_weight" in row else {}
        if trial.agree(trial.loss([row]), trial.loss([other])):
            del pairs["row_weight"]  # equal losses cannot show it
        for name, batches in pairs.items():
            if math.isclose(*map(trial.loss, batches), rel_tol=1e-6):
                raise UserError(
                    f"This loss leaves out inputs[{name!r}], so --class_weights or --weight_column_name "
                    "would do nothing. Use it as run_glue.py does, or drop the flag."
                )
