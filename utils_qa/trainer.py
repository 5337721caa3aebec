"""The Trainer for QA: a loss that padding cannot change, and spans in place of logits."""

import inspect
from typing import Any

import torch
from datasets import Dataset
from torch import nn

from utils_common import Inputs, Trainer, UserError
from utils_common.data.rows import Rows, column
from utils_common.storage import weights

from .flags import QaDataArguments
from .lengths import count_long_answers, without_misfits
from .spans import best_spans, choose_answers


class QaTrainer(Trainer):
    """`compute_metrics` gets a `Prediction` and a reference, in SQuAD's form, for each question."""

    extra_columns: tuple = ("start_positions", "end_positions", "null_position", "char_starts", "char_ends")
    loss_is_plain_mean = takes_flat_passes = True

    def __init__(self, *arguments: Any, data_args: QaDataArguments, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.data_args = data_args
        if self.compute_loss_func is not None:
            raise UserError("compute_loss_func would get no positions. Override compute_loss instead.")
        if "cls_index" in inspect.signature(weights.core(self.model).forward).parameters:
            raise UserError("This model has a beam-search head, which run_qa.py does not decode.")
        self.per_token_columns = tuple(self.all_extra_columns)  # a window has a slice of each list
        self.train_dataset: Rows = without_misfits(self.train_dataset, data_args)
        count_long_answers("training", self.train_dataset, data_args)
        count_long_answers("validation", self.eval_dataset, data_args)

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(**self.model_inputs(inputs))
        start = self.position_losses(outputs.start_logits, inputs["start_positions"], inputs)
        end = self.position_losses(outputs.end_logits, inputs["end_positions"], inputs)
        loss = (start + end).sum() / 2 / self.divisor(inputs)
        return (loss, outputs) if return_outputs else loss

    def position_losses(self, logits: torch.Tensor, gold: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Each window's cross-entropy over its own tokens. The model's own loss would count padding."""
        padding = inputs["attention_mask"] == 0
        log_shares = logits.float().masked_fill(padding, -torch.inf).log_softmax(1).masked_fill(padding, 0.0)
        losses = -log_shares.gather(1, gold[:, None])[:, 0]
        if smoothing := self.args.label_smoothing_factor:
            losses = (1 - smoothing) * losses - smoothing * log_shares.sum(1) / (~padding).sum(1)
        return losses

    def prediction_step(self, model: Any, inputs: Inputs, prediction_loss_only: bool, **_: Any) -> tuple:
        if "start_positions" in inputs:
            count = self.divisor(inputs)
            loss, outputs = self.compute_loss(model, dict(inputs), True, num_items_in_batch=count)
        else:
            loss, outputs = None, model(**self.model_inputs(inputs))
        if prediction_loss_only:
            return loss, None, None
        limits = self.data_args.n_best_size, self.data_args.max_answer_length
        spans = best_spans(outputs.start_logits.float(), outputs.end_logits.float(), inputs, *limits)
        return loss, spans, None

    def post_process(self, dataset: Dataset, predictions: dict, labels: None) -> tuple[list, list | None]:
        ids, contexts = column(dataset, "id"), column(dataset, "context")
        answers = choose_answers(ids, contexts, predictions, self.data_args)
        if "answers" not in dataset.column_names:
            return answers, None
        firsts = [number for number, name in enumerate(ids) if name is not None]
        texts, starts = column(dataset, "answers"), column(dataset, "answer_starts")
        golds = [{"id": ids[n], "answers": {"text": texts[n], "answer_start": starts[n]}} for n in firsts]
        return answers, golds
