"""Fine-tune or train a causal language model, on plain text or on conversations.

    torchrun --nproc_per_node 2 examples/run_clm.py --model_name_or_path distilbert/distilgpt2 \\
        --train_file examples/data/logbook_train.txt --validation_file examples/data/logbook_dev.txt \\
        --do_train --do_eval --block_size 64 --output_dir outputs/logbook

For WikiText, give --dataset_name Salesforce/wikitext --dataset_config_name wikitext-2-raw-v1
in place of the two files. For conversations, give examples/data/chat_train.jsonl and chat_dev.jsonl
and a model with a chat template, such as HuggingFaceTB/SmolLM2-135M-Instruct, and no --block_size.
"""

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

import utils_clm
from utils_clm import ClmDataArguments, ClmModelArguments, ClmTrainer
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


def tokenize(batch: Batch, tokenizer: Tokenizer, rows_are_documents: bool) -> dict[str, list]:
    """From `text` and your file's other columns to tokens, which are then packed into blocks.

    A long document comes in pieces, with its `first` and `last` marked. Change the text in `batch`,
    as the bytes for bits_per_byte are counted there.
    """
    encoded = tokenizer(
        batch["text"], add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    return utils_clm.tokenize_pieces(batch, tokenizer, rows_are_documents, encoded)


def edit_chat(row: dict) -> dict:
    """A conversation before its template renders it: `messages`, `tools` and your file's other columns.

    Whatever the file's layout, each message has a `role` and a `content`. The loss is on the assistant's
    turns, except those with a `weight` of 0.
    """
    return row


class MyTrainer(ClmTrainer):
    extra_columns = ()  # columns added to `encoded` that the loss takes and the model does not
    loss_is_plain_mean = True  # no block's loss depends on another, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: object
    ) -> Tensor:
        # It never holds all the logits. A loss that needs them calls model(**self.model_inputs(inputs)).
        return self.next_token_loss(model, inputs, weights=None)


def main() -> None:
    data_args, model_args, metric_args, args = cli.parse_flags(
        __doc__, ClmDataArguments, ClmModelArguments, MetricArguments, TrainingArguments
    )
    with rank_zero_first():
        cache = Cache(model_args, data_args)
        corpora = utils_clm.find_corpora(data_args, model_args, args, cache)
        tokenizer = models.load_tokenizer(model_args)
        chat = utils_clm.make_chat(corpora, tokenizer, data_args, args)
        config = utils_clm.make_config(model_args, tokenizer)
        rows = utils_clm.make_rows(
            corpora, tokenize, edit_chat, tokenizer, chat, config, data_args, args, cache
        )
        extra_metrics = ExtraMetrics(metric_args, model_args)
        unlearnt = chat.unlearnt_tokens if chat else None
        model = models.load_model(
            AutoModelForCausalLM, config, model_args, args, tokenizer, unlearnt, dtype=model_args.dtype
        )

    def score_answers(generations: list[str], references: list[str]) -> dict[str, float]:
        return extra_metrics.add_to(utils_clm.exact_match(generations, references), generations, references)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        sums = result.predictions
        scores = utils_clm.score(sums)
        if data_args.predict_with_generate:
            return scores | score_answers(sums["generations"], result.label_ids)
        if not extra_metrics.modules:
            return scores
        return extra_metrics.add_to(scores, *utils_clm.scored_tokens(sums, result.label_ids))

    tokenizer.padding_side = "right"
    trainer = MyTrainer(
        model=model,
        args=args,
        data_collator=PadCollator(pad_token_id=0),  # no token sees what follows it, so any id will do
        train_dataset=rows.get("train"),
        eval_dataset=validation_data(rows),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        chat=chat,
        data_args=data_args,
        keep_tokens=bool(extra_metrics.modules),
    )
    utils_clm.check_rows(rows, data_args)
    if args.dry_run:
        dry_run(trainer, rows)
        return

    with trainer.job("text-generation"):
        if args.do_train:
            trainer.train_and_save(samples=corpora["train"].size)
        if args.do_eval:
            utils_clm.evaluate(trainer, corpora, rows)
        if args.do_predict:
            trainer.answerer.predict(rows["test"], score_answers)


if __name__ == "__main__":
    cli.run(main)
