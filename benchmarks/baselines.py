"""The three tasks on the plain transformers.Trainer, done the way of the Hugging Face examples.

`stock` pads to the maximum length, and `tuned` to each batch's longest row. Both evaluate in file
order, gather all QA logits before decoding, and compute a language model's full logits.
"""

import json
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from transformers import EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_qa.scores import match

from .jobs import Run

LOADING: dict[str, Any] = {"dtype": "float32", "use_kernels": False}  # or a GPU would download kernels
# The auto class, the features and `compute_metrics`.
Prepared = tuple[Any, list[dict], Callable[[EvalPrediction], dict[str, float]]]


def _read(run: Run) -> list[dict]:
    return [json.loads(line) for line in run.file.read_text(encoding="utf-8").splitlines()]


def _glue(run: Run, tokenizer: Tokenizer, padding: str | bool) -> Prepared:
    options = {"padding": padding, "truncation": True, "max_length": run.job.length}
    features = [dict(tokenizer(row["text"], **options), labels=row["label"]) for row in _read(run)]

    def score(result: EvalPrediction) -> dict[str, float]:
        return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}

    return transformers.AutoModelForSequenceClassification, features, score


def _qa(run: Run, tokenizer: Tokenizer, padding: str | bool) -> Prepared:
    rows, features, windows = _read(run), [], []
    options = {"padding": padding, "truncation": "only_second", "max_length": run.job.length, "stride": 128}
    for number, row in enumerate(rows):
        encoded = tokenizer(
            row["question"],
            row["context"],
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            **options,
        )
        answer = row["answers"][0]
        ends = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
        for window, ids in enumerate(encoded["input_ids"]):
            gold = [encoded.char_to_token(window, place, 1) for place in ends]
            start, end = (0, 0) if None in gold else gold
            mask = encoded["attention_mask"][window]
            features.append(
                {"input_ids": ids, "attention_mask": mask, "start_positions": start, "end_positions": end}
            )
            spans = zip(encoded["offset_mapping"][window], encoded.sequence_ids(window), strict=True)
            windows.append((number, {token: span for token, (span, side) in enumerate(spans) if side == 1}))

    def score(result: EvalPrediction) -> dict[str, float]:
        best = [(-np.inf, "")] * len(rows)
        for (number, spans), start_logits, end_logits in zip(windows, *result.predictions, strict=True):
            for first in np.argsort(start_logits)[-20:].tolist():
                for last in np.argsort(end_logits)[-20:].tolist():
                    if first in spans and last in spans and 0 <= last - first < 30:
                        text = rows[number]["context"][spans[first][0] : spans[last][1]]
                        best[number] = max(best[number], (start_logits[first] + end_logits[last], text))
        golds = [[answer["text"] for answer in row["answers"]] for row in rows]
        f1 = [match(text, gold, False)[1] for (_, text), gold in zip(best, golds, strict=True)]
        return {"f1": 100 * float(np.mean(f1))}

    return transformers.AutoModelForQuestionAnswering, features, score


def _clm(run: Run, tokenizer: Tokenizer, padding: str | bool) -> Prepared:
    ids, size = tokenizer(run.file.read_text(encoding="utf-8"), verbose=False)["input_ids"], run.job.length
    blocks = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]

    def score(result: EvalPrediction) -> dict[str, float]:
        return {"accuracy": (result.predictions[:, :-1] == result.label_ids[:, 1:]).mean()}

    return (
        transformers.AutoModelForCausalLM,
        [{"input_ids": block, "labels": block} for block in blocks],
        score,
    )


def _trl(run: Run) -> transformers.Trainer:
    """TRL's SFTTrainer, in float32 and without its default gradient checkpointing."""
    import peft
    import trl

    class TokenMean(trl.SFTTrainer):
        """It reports the mean over all tokens, as we do. Its own `eval_loss` is a mean of batches' means."""

        nats = targets = 0.0

        def prediction_step(self, model: Any, inputs: dict, *others: Any, **keywords: Any) -> tuple:
            targets = int((inputs["labels"][:, 1:] >= 0).sum())
            loss, logits, labels = super().prediction_step(model, inputs, *others, **keywords)
            self.nats, self.targets = self.nats + loss * targets, self.targets + targets
            return loss, logits, labels

        def evaluate(self, *others: Any, **keywords: Any) -> dict[str, float]:
            return super().evaluate(*others, **keywords) | {"eval_loss": float(self.nats / self.targets)}

    dataset, dropout = datasets.Dataset.from_list(_read(run)), 0.05 if run.dropout else 0
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=dropout, target_modules="all-linear"
    )
    settings: dict[str, Any] = run.settings() | {"gradient_accumulation_steps": run.job.trl_accumulation}
    settings["per_device_train_batch_size"] //= run.job.trl_accumulation
    trainer = TokenMean(
        transformers.AutoModelForCausalLM.from_pretrained(run.job.model, **LOADING),
        trl.SFTConfig(**settings, gradient_checkpointing=False, use_cpu=not torch.cuda.is_available()),
        train_dataset=dataset,
        eval_dataset=dataset,
        peft_config=adapter if run.job.trains else None,
    )
    # TRL would also score the line break after an answer's end.
    cut = trainer.train_dataset.map(
        lambda row: {
            name: row[name][:-1] for name in ("input_ids", "labels", "completion_mask") if name in row
        }
    )
    trainer.train_dataset = trainer.eval_dataset = cut
    return trainer


def build(run: Run, side: str) -> transformers.Trainer:
    torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side, or its planning would be most of the time
    if side == "trl":
        return _trl(run)
    job, is_clm = run.job, run.job.task == "clm"
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    prepare = {"glue": _glue, "qa": _qa, "clm": _clm}[job.task]
    auto_class, features, score = prepare(run, tokenizer, "max_length" if side == "stock" else False)
    dataset = datasets.Dataset.from_list(features)
    model = auto_class.from_pretrained(job.model, **LOADING)
    if is_clm:  # without this, the Trainer counts 1,024 targets in a block of GPT-2's that has 1,023
        model.loss_type = "ForCausalLM"
    return transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            **run.settings(), use_cpu=not transformers.utils.is_torch_cuda_available()
        ),
        train_dataset=dataset,
        eval_dataset=dataset,
        data_collator=transformers.default_data_collator
        if is_clm
        else transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=score,
        preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if is_clm else None,
    )
