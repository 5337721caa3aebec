"""Fine-tune and evaluate a text classifier, on a GLUE task or on your own files.

    torchrun --nproc_per_node 2 examples/run_glue.py \\
        --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file examples/data/reviews_train.csv --validation_file examples/data/reviews_dev.csv \\
        --do_train --do_eval --learning_rate 2e-4 --output_dir outputs/reviews

For a GLUE task, give --task_name mrpc in place of the two files.
"""

from typing import Any

from transformers import AutoModelForSequenceClassification, EvalPrediction

import utils_glue
from utils_common import Trainer, TrainingArguments, cli, models, rank_zero_first
from utils_common.cache import Cache
from utils_common.collate import PadCollator
from utils_common.console import log
from utils_common.dry_run import dry_run
from utils_common.flags import MetricArguments
from utils_common.metrics import ExtraMetrics
from utils_glue import GlueDataArguments, GlueModelArguments, Labels


def tokenize(batch: dict[str, list], tokenizer: Any, max_length: int, labels: Labels) -> dict[str, list]:
    """From rows of `text`, `text_pair` and `label` to what the model takes."""
    texts = [batch["text"]] if batch["text_pair"][0] is None else [batch["text"], batch["text_pair"]]
    features = dict(tokenizer(*texts, truncation=True, max_length=max_length))
    features["truncated"] = [
        len(ids) == max_length and len(tokenizer(*row, verbose=False)["input_ids"]) > max_length
        for ids, *row in zip(features["input_ids"], *texts, strict=True)
    ]
    if "label" in batch:
        features["labels"] = [labels.value(label) for label in batch["label"]]
    return features


def build_trainer(
    data_args: GlueDataArguments,
    model_args: GlueModelArguments,
    metric_args: MetricArguments,
    args: TrainingArguments,
) -> tuple[Trainer, Labels, dict[str, Any], dict[str, Any]]:
    with rank_zero_first():
        cache = Cache(model_args, data_args)
        examples = utils_glue.read_examples(data_args, model_args, args, cache)
        config, tokenizer = models.load_config(model_args), models.load_tokenizer(model_args)
        labels, tables = utils_glue.choose_labels(examples, config, data_args, model_args)
        labels.configure(config)
        pad_id = models.padding_id(config, tokenizer)
        max_length = models.sequence_length(data_args.max_seq_length, config, tokenizer)

        features = {}
        for split, table in tables.items():
            features[split] = cache.map(
                tokenize, table, tokenizer=tokenizer, max_length=max_length, labels=labels
            )
            truncated = sum(features[split]["truncated"][:])
            features[split] = features[split].remove_columns("truncated")
            log.info(f"{split}: using {len(table):,} rows, {truncated:,} truncated to {max_length} tokens")

        extra_metrics = ExtraMetrics(metric_args, model_args)
        model = models.load_model(AutoModelForSequenceClassification, config, model_args, args)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        predicted = utils_glue.decide(result.predictions, labels)
        scores = utils_glue.score(predicted, result.label_ids, labels, data_args.task)
        return extra_metrics.add_to(scores, predicted.tolist(), result.label_ids.tolist())

    # Padding on the left would shift the positions. Only XLNet needs it, as it reads the last one.
    tokenizer.padding_side = "left" if config.model_type == "xlnet" else "right"
    trainer = Trainer(
        model=model,
        args=args,
        data_collator=PadCollator(
            pad_id, max_length if data_args.pad_to_max_length else None, tokenizer.padding_side
        ),
        train_dataset=features.get("train"),
        eval_dataset=features.get("validation"),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda logits, _: logits[0] if isinstance(logits, tuple) else logits,
    )
    return trainer, labels, tables, features


def main() -> None:
    flags = cli.parse_flags(
        __doc__, GlueDataArguments, GlueModelArguments, MetricArguments, TrainingArguments
    )
    data_args, model_args, _, args = flags
    trainer, labels, tables, features = build_trainer(*flags)
    if args.dry_run:
        dry_run(trainer, features)
        return

    with trainer.job():
        if args.do_train:
            metrics = trainer.train().metrics
            trainer.save_model()
            trainer.save_state()
            trainer.save_metrics("train", metrics | {"train_samples": len(tables["train"])})

        for phase, name in (("eval", "validation"), ("predict", "test")):
            metrics = {}
            for suffix in ("", "_mm"):  # MNLI also has a mismatched set of each
                if (split := name + suffix) in features:
                    output = trainer.predict(
                        features[split], metric_key_prefix=phase, metric_key_suffix=suffix
                    )
                    metrics |= output.metrics
                    if phase == "eval":
                        utils_glue.report_evaluation(trainer, split, tables[split], output, labels)
                    else:
                        utils_glue.write_predictions(trainer, split, output, labels, data_args)
            if metrics:
                trainer.save_metrics(phase, metrics)

        if args.do_train:
            trainer.publish(finetuned_from=model_args.model_name_or_path, tasks="text-classification")


if __name__ == "__main__":
    cli.run(main)
