"""Fine-tune and evaluate a text classifier, on a GLUE task or on your own files.

    torchrun --nproc_per_node 2 examples/run_glue.py \\
        --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file examples/data/reviews_train.csv --validation_file examples/data/reviews_dev.csv \\
        --do_train --do_eval --learning_rate 2e-4 --output_dir outputs/reviews

For a GLUE task, give --task_name mrpc in place of the two files. Texts are cut to --max_seq_length (128).
"""

if __name__ == "__main__":  # before the other imports, which take seconds
    from utils_common.quick_help import exit_on_help

    exit_on_help(__doc__)

from typing import Any

from torch import nn
from transformers import AutoModelForSequenceClassification, BatchEncoding, EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Batch, Inputs, cli, rank_zero_first
from utils_glue import ROW, Classification, GluePredictor, GlueTrainer, Labels, truncated


def tokenize(batch: Batch, tokenizer: Tokenizer, max_length: int, labels: Labels) -> BatchEncoding:
    """Turn `text`, `text_pair`, `label` and any other column of your file into what the model takes."""
    texts = [batch["text"]] if batch["text_pair"][0] is None else [batch["text"], batch["text_pair"]]
    features = truncated(tokenizer, texts, max_length)  # to cut in another way, call tokenizer(*texts)
    features[ROW] = batch[ROW]  # so that you may drop or reorder the batch's rows
    if "label" in batch:
        features["labels"] = [labels.value(label) for label in batch["label"]]
    return features


class MyTrainer(GlueTrainer):
    extra_columns = ()  # features that the loss takes and the model does not
    loss_is_plain_mean = True  # no row's loss depends on another row, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(**self.model_inputs(inputs))
        losses = self.row_losses(outputs.logits, inputs)  # cross-entropy; for scores, the squared error
        losses = losses * inputs.get("row_weight", 1)  # from --class_weights and --weight_column_name
        loss = losses.sum() / self.divisor(inputs)  # the number of rows, or the sum of those weights
        return (loss, outputs) if return_outputs else loss


def load_predictor(folder: str, device: str = "cpu", **flags: Any) -> GluePredictor:
    """Load a saved model, to be called with rows such as `[{"text": "..."}]`."""
    return GluePredictor(folder, tokenize, AutoModelForSequenceClassification, device, **flags)


def main() -> None:
    flags = Classification.parse_flags(__doc__)  # give your own dataclasses as further arguments
    with rank_zero_first():  # downloads and caches are filled once
        task = Classification(flags)  # reads the files, and settles the labels and the held-out rows
        features = task.make_features(tokenize, task.tables)
        model = task.load_model(AutoModelForSequenceClassification)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        return task.score(result)  # `predictions` are every row's logits, and `label_ids` its labels

    options = task.trainer_options(features)  # the data sets and the tokenizer
    trainer = MyTrainer(model, flags.training, task.collator, compute_metrics=compute_metrics, **options)
    task.run(trainer, features)  # train, evaluate and predict, or the dry run


if __name__ == "__main__":
    cli.run(main)
