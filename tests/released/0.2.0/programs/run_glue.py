"""Fine-tune and evaluate a text classifier, on a GLUE task or on your own files.

    torchrun --nproc_per_node 2 examples/run_glue.py \\
        --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file examples/data/reviews_train.csv --validation_file examples/data/reviews_dev.csv \\
        --do_train --do_eval --learning_rate 2e-4 --output_dir outputs/reviews

For a GLUE task, give --task_name mrpc in place of the two files.
"""

from typing import Any

from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from transformers import AutoModelForSequenceClassification, BatchEncoding, EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

import utils_glue
from utils_common import (
    Batch,
    Cache,
    Inputs,
    PadCollator,
    TrainingArguments,
    cli,
    models,
    rank_zero_first,
    validation_data,
)
from utils_common.dry_run import dry_run
from utils_common.flags import MetricArguments
from utils_common.metrics import ExtraMetrics
from utils_glue import GlueDataArguments, GlueModelArguments, GlueTrainer, GlueTrainingArguments, Labels


def tokenize(batch: Batch, tokenizer: Tokenizer, max_length: int, labels: Labels) -> BatchEncoding:
    """From `text`, `text_pair`, `label` and every other column of your file to what the model takes."""
    texts = [batch["text"]] if batch["text_pair"][0] is None else [batch["text"], batch["text_pair"]]
    features = tokenizer(
        *utils_glue.shortened(texts, tokenizer, max_length), truncation=True, max_length=max_length
    )
    features[utils_glue.ROW] = batch[utils_glue.ROW]  # so that you may drop or reorder the batch's rows
    if "label" in batch:
        features["labels"] = [labels.value(label) for label in batch["label"]]
    return features


class MyTrainer(GlueTrainer):
    extra_columns = ()  # features that the loss takes and the model does not
    loss_is_plain_mean = True  # no row's loss depends on another row, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: object
    ) -> Any:
        outputs = model(**self.model_inputs(inputs))
        logits, labels = outputs.logits.float(), inputs["labels"]
        if labels.ndim == 2:  # several labels a row
            losses = binary_cross_entropy_with_logits(
                logits, labels, reduction="none", pos_weight=inputs.get("tag_weight")
            ).mean(dim=1)
        elif labels.is_floating_point():
            losses = mse_loss(logits[:, 0], labels, reduction="none")
        else:
            losses = cross_entropy(
                logits, labels, reduction="none", label_smoothing=self.args.label_smoothing_factor
            )
        losses = losses * inputs.get("row_weight", 1)  # from --class_weights and --weight_column_name
        loss = losses.sum() / self.divisor(inputs)  # the number of rows, or the sum of those weights
        return (loss, outputs) if return_outputs else loss


def main() -> None:
    data_args, model_args, glue_args, metric_args, args = cli.parse_flags(
        __doc__,
        GlueDataArguments,
        GlueModelArguments,
        GlueTrainingArguments,
        MetricArguments,
        TrainingArguments,
    )
    with rank_zero_first():
        cache = Cache(model_args, data_args)
        examples = utils_glue.read_examples(data_args, model_args, args, cache)
        config, tokenizer = models.load_config(model_args), models.load_tokenizer(model_args)
        labels, tables = utils_glue.choose_labels(examples, config, data_args, model_args)
        labels.configure(config)
        utils_glue.check_tuning(glue_args, labels, args)
        max_length = models.sequence_length(data_args.max_seq_length, config, tokenizer)
        features = utils_glue.make_features(tokenize, tables, cache, tokenizer, max_length, labels)
        utils_glue.add_weights(features, tables, labels, glue_args)
        extra_metrics = ExtraMetrics(metric_args, model_args)
        model = models.load_model(AutoModelForSequenceClassification, config, model_args, args, tokenizer)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        predicted = utils_glue.decide(result.predictions, labels)
        scores = utils_glue.score(predicted, result.label_ids, labels, data_args.task)
        return extra_metrics.add_to(scores, predicted.tolist(), result.label_ids.tolist())

    # Padding on the left would shift the positions. Only XLNet needs it, as it reads the last one.
    tokenizer.padding_side = "left" if config.model_type == "xlnet" else "right"
    width = max_length if data_args.pad_to_max_length else None
    trainer = MyTrainer(
        model=model,
        args=args,
        data_collator=PadCollator(models.padding_id(config, tokenizer), width, tokenizer.padding_side),
        train_dataset=features.get("train"),
        eval_dataset=validation_data(features),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda logits, _: logits[0] if isinstance(logits, tuple) else logits,
    )
    utils_glue.check_features(features, tables)
    if args.dry_run:
        dry_run(trainer, features)
        return

    with trainer.job("text-classification"):
        if args.do_train:
            trainer.train_and_save(samples=len(features["train"]))
        if args.do_eval:
            utils_glue.evaluate(trainer, features, tables, labels, data_args, glue_args.tune_thresholds)
        if args.do_predict:
            utils_glue.predict(trainer, features, tables, labels, data_args)


if __name__ == "__main__":
    cli.run(main)
