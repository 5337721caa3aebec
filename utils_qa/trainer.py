"""The Trainer for QA: a loss that padding cannot change, and spans in place of logits."""

import inspect
from typing import Any

import torch

from utils_common import Trainer, UserError
from utils_common.storage import weights

from .flags import QaDataArguments
from .spans import Prediction, best_spans, choose_answer

DECODING_COLUMNS = ("null_position", "char_starts", "char_ends")
GOLD_COLUMNS = ("start_positions", "end_positions")


class QaTrainer(Trainer):
    """`compute_metrics` gets a `Prediction` and a reference, in SQuAD's form, for each question."""

    extra_columns = DECODING_COLUMNS
    loss_is_plain_mean = True

    def __init__(self, *arguments: Any, data_args: QaDataArguments, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.data_args = data_args
        if self.compute_loss_func is not None:
            raise UserError(
                "For another QA loss, override compute_loss: compute_loss_func gets no positions."
            )
        if "cls_index" in inspect.signature(weights.core(self.model).forward).parameters:
            raise UserError("This model has a beam-search head, which run_qa.py does not decode.")

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(
            **{name: value for name, value in inputs.items() if name not in DECODING_COLUMNS + GOLD_COLUMNS}
        )
        loss = None
        if "start_positions" in inputs:
            # The model's own loss counts padding in its softmax, and so depends on the batch.
            padding = inputs["attention_mask"] == 0
            halves = zip((outputs.start_logits, outputs.end_logits), GOLD_COLUMNS, strict=True)
            loss = sum(self._half_loss(logits.float(), inputs[gold], padding) for logits, gold in halves) / 2
        return (loss, outputs) if return_outputs else loss

    def _half_loss(self, logits: torch.Tensor, gold: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        log_shares = logits.masked_fill(padding, -torch.inf).log_softmax(dim=1).masked_fill(padding, 0.0)
        loss = -log_shares.gather(1, gold[:, None]).mean()
        if smoothing := self.args.label_smoothing_factor:
            loss = (1 - smoothing) * loss - smoothing * (log_shares.sum(1) / (~padding).sum(1)).mean()
        return loss

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, **_: Any
    ) -> Any:
        loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        if prediction_loss_only:
            return loss, None, None
        limits = self.data_args.n_best_size, self.data_args.max_answer_length
        return (
            loss,
            best_spans(outputs.start_logits.float(), outputs.end_logits.float(), inputs, *limits),
            None,
        )

    def post_process(self, dataset: Any, predictions: Any, labels: Any) -> tuple[list[Prediction], Any]:
        ids, contexts = dataset["id"][:], dataset["context"][:]
        firsts = [number for number, name in enumerate(ids) if name is not None]
        threshold = (
            self.data_args.null_score_diff_threshold if self.data_args.version_2_with_negative else None
        )
        answers = [
            choose_answer(
                ids[first],
                contexts[first],
                {key: part[first:end] for key, part in predictions.items()},
                threshold,
            )
            for first, end in zip(firsts, [*firsts[1:], len(ids)], strict=True)
        ]
        if "answers" not in dataset.column_names:
            return answers, None
        texts, starts = dataset["answers"][:], dataset["answer_starts"][:]
        return answers, [
            {"id": ids[n], "answers": {"text": texts[n], "answer_start": starts[n]}} for n in firsts
        ]
