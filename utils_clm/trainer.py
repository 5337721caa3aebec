"""The Trainer for language models: a few sums for each block in place of logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from utils_common import Inputs, Trainer, UserError
from utils_common.anatomy import linear_part, replaced, stop_tokens
from utils_common.collate import IGNORE
from utils_common.data.rows import Rows
from utils_common.storage.weights import core
from utils_common.training.probes import has_plain_head, sees_the_future

from .chat.answers import Answerer
from .chat.rows import NUMBERS, with_numbers
from .chat.targets import Chat
from .flags import ClmDataArguments
from .head import SummedLoss, Targets, scores_in_slices, token_scores
from .packing import DOCUMENT, TOKEN_BYTES, UNIT
from .units import sums_by_unit


def _next(values: Tensor, filler: int) -> Tensor:
    """At each position, the value of the token that follows it."""
    return pad(values[:, 1:], (0, 1), value=filler)


class _Scored(NamedTuple):
    loss: Tensor
    model: nn.Module
    inputs: Inputs
    scores: Tensor


class ClmTrainer(Trainer):
    """`compute_metrics` gets sums for each block and, with `keep_tokens`, the predicted tokens too.

    Under --predict_with_generate, the sums also hold the `generations`, and the labels are their references.
    """

    extra_columns: tuple[str, ...] = ("bytes", "rows", UNIT, DOCUMENT, TOKEN_BYTES, NUMBERS)
    loss_is_plain_mean = takes_flat_passes = predicts_next_token = True

    def __init__(
        self,
        *arguments: Any,
        keep_tokens: bool = False,
        chat: Chat | None = None,
        data_args: ClmDataArguments | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        with self.probing():
            is_causal = not sees_the_future(self.model)
            # Compilers and fused kernels have their own ways with the head.
            is_taken = self.label_smoother or self.passes.is_compiled or self.args.use_liger_kernel
            self.slices_head = is_causal and not is_taken and has_plain_head(core(self.model))
        if not is_causal:
            raise UserError(
                f"This {type(core(self.model)).__name__} sees the tokens that it should predict, as a "
                "bidirectional encoder does, so its perplexity would mean nothing. Give a causal language "
                "model."
            )
        self.keep_tokens, self.chat, self.data_args = keep_tokens, chat, data_args
        self.per_token_columns = tuple(self.all_extra_columns)  # packing cuts each list with the tokens
        self._scored: _Scored | None = None
        self.latest_sums: dict | None = None
        self.generates = data_args is not None and data_args.predict_with_generate
        if chat is not None and data_args is not None:
            stops = stop_tokens(inner := core(self.model))
            inner.generation_config.eos_token_id = list(dict.fromkeys([*stops, *chat.stop_ids]))
            if self.generates or self.args.do_predict:
                self.answerer = Answerer(self, chat, data_args)

    def complete_row(self, row: dict) -> dict:
        own = self.all_extra_columns.difference(ClmTrainer.extra_columns)
        return with_numbers(row, own) if NUMBERS in row else row

    def model_inputs(self, inputs: Inputs) -> Inputs:
        # Padding comes last, where no token sees it. With no mask, attention takes its fastest path.
        taken = super().model_inputs(inputs)
        if not self.has_router_loss:  # which would count the padding
            taken.pop("attention_mask", None)
        return taken

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **more: Any
    ) -> Any:
        if return_outputs or self.compute_loss_func is not None:
            return self._loss_from_logits(model, inputs, return_outputs, **more)
        return self.next_token_loss(model, inputs)

    def next_token_loss(self, model: nn.Module, inputs: Inputs, weights: Tensor | None = None) -> Tensor:
        """The mean cross-entropy of the labelled tokens. `weights`, shaped like the labels, scales each."""
        targets = _next(inputs["labels"], IGNORE)
        counted = targets != IGNORE
        shares = counted.float() if weights is None else counted * _next(weights, 0).float()
        count = self.divisor(inputs)
        if not model.training or (self.slices_head and not torch.is_grad_enabled()):
            scores = self._token_scores(model, inputs)
            self._scored = _Scored((scores[..., 0] * shares).sum() / count, model, inputs, scores)
            return self._scored.loss
        if self.slices_head:
            head, scored = core(model).get_output_embeddings(), self._targets(inputs)

            def summed_loss(hidden: Tensor) -> Tensor:
                layer, wanted = (head.weight, linear_part(head).bias), (scored.tokens, scored.pick(shares))
                return SummedLoss.apply(scored.pick(hidden), *layer, *wanted).view(1, 1, 1)

            with replaced(head, summed_loss):
                return model(**self.model_inputs(inputs)).logits.sum() / count
        loss, outputs = self._loss_from_logits(model, inputs, return_outputs=True)
        loss = loss * counted.sum() / count
        if weights is None:
            return loss
        # The model's loss may hold more, such as a router's, and already counts each token once.
        smoothing = self.args.label_smoothing_factor
        logits = outputs.logits.float().mT
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return loss + (losses * (shares - 1)).sum() / count

    def _loss_from_logits(self, model: nn.Module, inputs: Inputs, return_outputs: bool, **more: Any) -> Any:
        taken = self.model_inputs(inputs) | {"labels": inputs["labels"]}
        return super().compute_loss(model, taken, return_outputs, **more)

    def _targets(self, inputs: Inputs) -> Targets:
        return Targets.of(self.passes.on_host(inputs["labels"]), inputs["labels"].device)

    def _token_scores(self, model: nn.Module, inputs: Inputs) -> Tensor:
        taken = self.model_inputs(inputs)
        if not self.slices_head:
            rows = zip(model(**taken).logits, _next(inputs["labels"], IGNORE), strict=True)
            return torch.stack([token_scores(logits, row_targets) for logits, row_targets in rows])
        head, targets = core(model).get_output_embeddings(), self._targets(inputs)

        def scores(hidden: Tensor) -> Tensor:  # FSDP gathers the weight only inside the pass
            return scores_in_slices(hidden, head.weight, linear_part(head).bias, targets)

        with replaced(head, scores):
            return model(**taken).logits

    def _known_scores(self, loss: Tensor, model: nn.Module, inputs: Inputs) -> Tensor | None:
        """A loss that is just `next_token_loss` of this model and these tokens has scored them already."""
        last, self._scored = self._scored, None
        if last is None or last.loss is not loss or last.model is not model:
            return None
        on_host = self.passes.on_host
        names = "input_ids", "labels"
        is_same = all(on_host(last.inputs[name]).equal(on_host(inputs[name])) for name in names)
        return last.scores if is_same else None

    def prediction_step(self, model: Any, inputs: Inputs, prediction_loss_only: bool, **_: Any) -> tuple:
        """The loss is `compute_loss`'s. The sums, and so the perplexity, are always the plain ones."""
        loss = self.compute_loss(model, self.passes.copy_of(inputs), num_items_in_batch=self.divisor(inputs))
        if prediction_loss_only:
            return loss, None, None
        targets = _next(inputs["labels"], IGNORE)
        known = self._known_scores(loss, model, inputs)
        scores = self._token_scores(model, inputs) if known is None else known
        losses, predicted = scores[..., 0], scores[..., 1].long()
        is_scored = targets != IGNORE
        plain_loss = losses.contiguous().sum() / is_scored.sum().clamp(min=1)
        host = {name: self.passes.on_host(value) for name, value in inputs.items() if torch.is_tensor(value)}
        host["bytes"] = self._scored_bytes(host)
        sums = {
            "loss": losses.sum(dim=1),
            "tokens": is_scored.sum(dim=1),
            "correct": (predicted == targets).sum(dim=1),
            "is_the_loss": (loss == plain_loss).expand(len(losses)),
            "bytes": host["bytes"],
            "rows": host["rows"],
        }
        if UNIT in inputs:
            sums |= sums_by_unit(host, losses, predicted == targets, is_scored)
        if self.keep_tokens:
            return loss, sums | {"predicted": predicted}, targets
        return loss, sums, sums["tokens"]

    def _scored_bytes(self, inputs: Inputs) -> Tensor:
        """By the labels as they are now, since a script may have changed them."""
        targets = _next(inputs["labels"], IGNORE)
        if TOKEN_BYTES in inputs:
            return (_next(inputs[TOKEN_BYTES], 0) * (targets != IGNORE)).sum(dim=1)
        if self.chat is None:  # a training block, which knows only its sum
            return inputs["bytes"]
        texts = (self.chat.as_text(row[row != IGNORE].tolist()) for row in targets)
        return targets.new_tensor([len(text.encode()) for text in texts])

    def post_process(self, dataset: Rows, predictions: dict, labels: object) -> tuple[dict, object]:
        self.latest_sums = predictions
        if not self.generates:
            return predictions, labels
        self.answerer.answer(dataset)
        generations, references = self.answerer.texts_to_score()
        return predictions | {"generations": generations}, references

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        for key in logs if self.generates else ():
            if key.startswith("eval_") and key.endswith("_samples"):
                self.answerer.show(key.removesuffix("_samples"))
