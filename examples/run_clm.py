"""Fine-tune or train a causal language model, on plain text or on conversations.

    torchrun --nproc_per_node 2 examples/run_clm.py --model_name_or_path distilbert/distilgpt2 \\
        --train_file examples/data/logbook_train.txt --validation_file examples/data/logbook_dev.txt \\
        --do_train --do_eval --block_size 64 --output_dir outputs/logbook

For WikiText, give --dataset_name Salesforce/wikitext --dataset_config_name wikitext-2-raw-v1
in place of the two files. For conversations, give examples/data/chat_train.jsonl and chat_dev.jsonl
and a model with a chat template, such as HuggingFaceTB/SmolLM2-135M-Instruct, and no --block_size.
"""

if __name__ == "__main__":  # before the other imports, which take seconds
    from utils_common.quick_help import exit_on_help

    exit_on_help(__doc__)

from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_clm import ClmTrainer, LanguageModelling, tokenize_pieces
from utils_common import Batch, Inputs, cli, rank_zero_first


def tokenize(batch: Batch, tokenizer: Tokenizer, rows_are_documents: bool) -> dict[str, list]:
    """Turn `text` and any other column of your file into tokens, which are then packed into blocks.

    A long document comes in pieces, with its `first` and `last` marked. Change the text in `batch`,
    as the bytes for bits_per_byte are counted there.
    """
    encoded = tokenizer(
        batch["text"], add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    return tokenize_pieces(batch, tokenizer, rows_are_documents, encoded)


def edit_chat(row: dict) -> dict:
    """Change a conversation before its template renders it: `messages`, `tools` or any other column.

    Whatever the file's layout, each message has a `role` and a `content`. The loss is on the assistant's
    turns, except those with a `weight` of 0.
    """
    return row


class MyTrainer(ClmTrainer):
    extra_columns = ()  # what the loss takes: columns added to `encoded`, or a conversation's numbers
    loss_is_plain_mean = True  # no block's loss depends on another, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: Any) -> Any:
        # It never holds all the logits. A loss that needs them calls model(**self.model_inputs(inputs)).
        return self.next_token_loss(model, inputs, weights=None)


def main() -> None:
    flags = LanguageModelling.parse_flags(__doc__)  # give your own dataclasses as further arguments
    with rank_zero_first():  # downloads and caches are filled once
        task = LanguageModelling(flags)  # finds the text or the conversations, and the held-out part
        features = task.make_features(tokenize, task.tables, edit_chat=edit_chat)
        model = task.load_model(AutoModelForCausalLM)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        return task.score(result)  # `predictions` holds sums for each block, and any `generations`

    options = task.trainer_options(features)  # the data sets and the tokenizer
    trainer = MyTrainer(model, flags.training, task.collator, compute_metrics=compute_metrics, **options)
    task.run(trainer, features)  # train, evaluate and predict, or the dry run


if __name__ == "__main__":
    cli.run(main)
