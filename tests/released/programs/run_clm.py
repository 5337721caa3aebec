"""Fine-tune or train a causal language model, and measure its perplexity.

    torchrun --nproc_per_node 2 examples/run_clm.py --model_name_or_path distilbert/distilgpt2 \\
        --train_file examples/data/logbook_train.txt --validation_file examples/data/logbook_dev.txt \\
        --do_train --do_eval --block_size 64 --output_dir outputs/logbook

For WikiText, give --dataset_name Salesforce/wikitext --dataset_config_name wikitext-2-raw-v1
in place of the two files.
"""

from typing import Any

from transformers import AutoModelForCausalLM, EvalPrediction

import utils_clm
from utils_clm import ClmDataArguments, ClmModelArguments, ClmTrainer
from utils_common import TrainingArguments, cli, models, rank_zero_first
from utils_common.cache import Cache
from utils_common.collate import PadCollator
from utils_common.dry_run import dry_run
from utils_common.flags import MetricArguments
from utils_common.metrics import ExtraMetrics


def tokenize(batch: dict[str, list], tokenizer: Any, rows_are_documents: bool) -> dict[str, list]:
    """From `text`, which holds documents or pieces of a long one, to tokens. Clean the text here."""
    return utils_clm.tokenize_pieces(batch, tokenizer, rows_are_documents)


def build_trainer(
    data_args: ClmDataArguments,
    model_args: ClmModelArguments,
    metric_args: MetricArguments,
    args: TrainingArguments,
) -> tuple[ClmTrainer, dict[str, Any], dict[str, Any]]:
    with rank_zero_first():
        cache = Cache(model_args, data_args)
        corpora = utils_clm.find_corpora(data_args, model_args, args, cache)
        tokenizer = models.load_tokenizer(model_args)
        config = utils_clm.make_config(model_args, tokenizer)
        block_size = utils_clm.choose_block_size(data_args, config)
        blocks = {
            split: utils_clm.make_blocks(
                split, corpus, tokenize, tokenizer, block_size, data_args, args, cache
            )
            for split, corpus in corpora.items()
        }

        extra_metrics = ExtraMetrics(metric_args, model_args)
        model = models.load_model(AutoModelForCausalLM, config, model_args, args, dtype=model_args.dtype)
        if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(len(tokenizer))

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        scores = utils_clm.score(result.predictions)
        if not extra_metrics.modules:
            return scores
        return extra_metrics.add_to(scores, *utils_clm.scored_tokens(result.predictions, result.label_ids))

    tokenizer.padding_side = "right"
    trainer = ClmTrainer(
        model=model,
        args=args,
        data_collator=PadCollator(pad_token_id=0),  # no token sees what follows it, so any id will do
        train_dataset=blocks.get("train"),
        eval_dataset=blocks.get("validation"),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        keep_tokens=bool(extra_metrics.modules),
    )
    return trainer, corpora, blocks


def main() -> None:
    flags = cli.parse_flags(__doc__, ClmDataArguments, ClmModelArguments, MetricArguments, TrainingArguments)
    _, model_args, _, args = flags
    trainer, corpora, blocks = build_trainer(*flags)
    if args.dry_run:
        dry_run(trainer, blocks)
        return

    with trainer.job():
        if args.do_train:
            metrics = trainer.train().metrics
            trainer.save_model()
            trainer.save_state()
            trainer.save_metrics("train", metrics | {"train_samples": corpora["train"].size})

        if args.do_eval:
            metrics = trainer.evaluate()
            if "eval_perplexity" in metrics:
                metrics["perplexity"] = metrics["eval_perplexity"]
            trainer.save_metrics("eval", metrics)

        if args.do_train:
            trainer.publish(finetuned_from=model_args.model_name_or_path, tasks="text-generation")


if __name__ == "__main__":
    cli.run(main)
