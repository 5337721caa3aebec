"""Fine-tune and evaluate a named-entity tagger. It shows how to add a task in one file.

    torchrun --nproc_per_node 2 examples/new_task/run_ner.py \\
        --model_name_or_path google/bert_uncased_L-2_H-128_A-2 --train_file examples/data/entities.jsonl \\
        --do_train --do_eval --learning_rate 2e-3 --num_train_epochs 10 --output_dir outputs/entities

Each row has a list of `tokens`, which are words, and as many `ner_tags`: O, B-<type> or I-<type>.
"""

if __name__ == "__main__":  # before the other imports, which take seconds
    from utils_common.quick_help import exit_on_help

    exit_on_help(__doc__)

import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from datasets import List, Value
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForTokenClassification, BatchEncoding
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Batch, Inputs, Trainer, UserError, cli, rank_zero_first
from utils_common.flags import ModelArguments, PaddedDataArguments, flag
from utils_common.task import IGNORE, ROW, Measure, Ratio, Row, RowTask, Tables


@dataclass
class NerModelArguments(ModelArguments):
    ignore_mismatched_sizes: bool = flag(False, "Replace a fine-tuned head with one for these tags.")


def tokenize(batch: Batch, tokenizer: Tokenizer, max_length: int, labels: list[str]) -> BatchEncoding:
    """Turn `tokens` and `ner_tags` into what the model takes. Only a word's first token is tagged."""
    # Joined by spaces, the words get the tokens that they have when the model is served.
    features = tokenizer(list(map(" ".join, batch["tokens"])), truncation=True, max_length=max_length)
    features[ROW] = batch[ROW]  # so that you may drop or reorder the batch's rows
    features["starts"] = [first_tokens(features, row, words) for row, words in enumerate(batch["tokens"])]
    if "ner_tags" in batch:
        ids, features["labels"] = {tag: number for number, tag in enumerate(labels)}, []
        for tokens, starts, tags in zip(features.input_ids, features.starts, batch["ner_tags"], strict=True):
            at = {start: ids.get(tag, IGNORE) for start, tag in zip(starts, tags, strict=True)}
            features["labels"].append([at.get(place, IGNORE) for place in range(len(tokens))])
    return features


def first_tokens(features: BatchEncoding, row: int, words: list[str]) -> list[int]:
    """Find each word's first token, or -1 if it has none or was cut off."""
    found = []
    for start, end in pairwise(accumulate((len(word) + 1 for word in words), initial=0)):
        tokens = (features.char_to_token(row, place) for place in range(start, end - 1))
        found.append(next((token for token in tokens if token is not None), -1))
    return found


class MyTrainer(Trainer):
    loss_is_plain_mean = True  # no word's loss depends on another row, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: Any) -> Any:
        outputs, smoothing = model(**self.model_inputs(inputs)), self.args.label_smoothing_factor
        logits, labels = outputs.logits.float().flatten(0, 1), inputs["labels"].flatten()
        total = cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        loss = total / self.divisor(inputs)  # the number of tagged words
        return (loss, outputs) if return_outputs else loss


def entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """Find each entity's type, first word and last word. As in CoNLL's scorer, an I- tag may open one."""
    found: list[tuple[str, int, int]] = []
    for place, (last, tag) in enumerate(pairwise(["O", *tags])):
        if tag.startswith("I-") and tag[2:] == last[2:]:
            found[-1] = (*found[-1][:2], place)
        elif tag != "O":
            found.append((tag[2:], place, place))
    return set(found)


class EntityRecognition(RowTask):
    name = "token-classification"
    flag_groups = (NerModelArguments, PaddedDataArguments)
    columns = {"tokens": List(Value("string")), "ner_tags": List(Value("string"))}
    label_column = "ner_tags"

    @staticmethod
    def read_row(row: Row) -> dict:
        words, tags = row.texts("tokens"), None
        if not words:
            raise row.bad("'tokens' is empty")
        if row.cells.get("ner_tags"):
            tags = [tag.strip() for tag in row.texts("ner_tags")]
            if len(tags) != len(words):
                raise row.bad(f"it has {len(words)} tokens and {len(tags)} ner_tags")
            if odd := [tag for tag in tags if not re.fullmatch(r"O|[BI]-.+", tag)]:
                raise row.bad(f"the tag {odd[0]!r} is not O, B-<type> or I-<type>")
        return {"tokens": words, "ner_tags": tags}

    def choose_labels(self, tables: Tables) -> None:
        """Keep a tagger's own tags, or else take those of the training data."""
        config: Any = self.config
        rows = tables.get("train") or tables.get("validation") or ()
        seen = {tag for row in rows for tag in row["ner_tags"]}
        has_head = any(name.endswith("ForTokenClassification") for name in config.architectures or ())
        self.labels = [config.id2label[number] for number in range(config.num_labels)]
        if not has_head or (self.flags.model.ignore_mismatched_sizes and "train" in tables):
            self.labels = ["O", *sorted(seen - {"O"})]
        elif unknown := seen - set(self.labels) if "train" in tables else {"O"} - set(self.labels):
            raise UserError(
                f"The model has no tag {min(unknown)!r}. For a new head: --ignore_mismatched_sizes."
            )
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {tag: number for number, tag in enumerate(self.labels)}

    def reduce(self, logits: Tensor) -> Tensor:
        return logits.argmax(dim=-1)

    def decode(self, output: np.ndarray, feature: dict, row: dict) -> list[str]:
        """Tag each word. One that was cut off, or has no token, is O, so its entity counts as missed."""
        return ["O" if start < 0 else self.labels[output[start]] for start in feature["starts"]]

    def measures(self, predictions: list, labels: list) -> dict[str, Measure]:
        """Score whole entities, as seqeval does. Each is a ratio of sums over independent sentences."""
        pairs = list(zip(predictions, labels, strict=True))
        found = ((entities(ours), entities(theirs)) for ours, theirs in pairs)
        counts = [(len(ours & theirs), len(ours), len(theirs)) for ours, theirs in found]
        hits, said, true = np.array(counts).T
        right, words = np.array([(np.equal(ours, theirs).sum(), len(theirs)) for ours, theirs in pairs]).T
        return {
            "f1": Ratio(2 * hits, said + true, most=1),
            "precision": Ratio(hits, said, most=1),
            "recall": Ratio(hits, true, most=1),
            "accuracy": Ratio(right, words, most=1),
        }


def main() -> None:
    flags = EntityRecognition.parse_flags(__doc__)
    with rank_zero_first():
        task = EntityRecognition(flags)
        features = task.make_features(tokenize, task.tables)
        model = task.load_model(AutoModelForTokenClassification)

    trainer = MyTrainer(model, flags.training, task.collator, **task.trainer_options(features))
    task.run(trainer, features)


if __name__ == "__main__":
    cli.run(main)
