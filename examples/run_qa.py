"""Fine-tune and evaluate extractive question answering, on SQuAD or on your own files.

    torchrun --nproc_per_node 2 examples/run_qa.py \\
        --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file examples/data/questions_train.json --validation_file examples/data/questions_dev.json \\
        --do_train --do_eval --learning_rate 3e-4 --num_train_epochs 6 --output_dir outputs/questions

For SQuAD, give --dataset_name squad in place of the two files. A window has --max_seq_length (384) tokens.
"""

if __name__ == "__main__":  # before the other imports, which take seconds
    from utils_common.quick_help import exit_on_help

    exit_on_help(__doc__)

from typing import Any

import pyarrow as pa
from torch import nn
from transformers import AutoModelForQuestionAnswering, EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

from utils_common import Batch, Inputs, cli, rank_zero_first
from utils_qa import QaPredictor, QaTrainer, QuestionAnswering, Windowing, make_windows


def tokenize(batch: Batch, tokenizer: Tokenizer, windowing: Windowing, for_training: bool) -> pa.Table:
    """Turn `id`, `question`, `context`, `answers`, `answer_starts` and any other column into windows.

    Change the texts in `batch`, as answers are cut from there. A changed context needs its
    `answer_starts` moved too.
    """
    pairs = tokenizer(batch["question"], batch["context"], return_offsets_mapping=True, verbose=False)
    return make_windows(batch, tokenizer, windowing, for_training, pairs)


class MyTrainer(QaTrainer):
    extra_columns = ()  # columns added to `pairs` that the loss takes and the model does not
    loss_is_plain_mean = True  # no window's loss depends on another, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(**self.model_inputs(inputs))
        start = self.position_losses(outputs.start_logits, inputs["start_positions"], inputs)
        end = self.position_losses(outputs.end_logits, inputs["end_positions"], inputs)
        losses = (start + end) / 2
        loss = losses.sum() / self.divisor(inputs)  # the number of windows, unless you override count_targets
        return (loss, outputs) if return_outputs else loss


def load_predictor(folder: str, device: str = "cpu", **flags: Any) -> QaPredictor:
    """Load a saved model, to be called with rows such as `[{"question": "...", "context": "..."}]`."""
    return QaPredictor(folder, tokenize, AutoModelForQuestionAnswering, device, **flags)


def main() -> None:
    flags = QuestionAnswering.parse_flags(__doc__)  # give your own dataclasses as further arguments
    with rank_zero_first():  # downloads and caches are filled once
        task = QuestionAnswering(flags)  # reads the files, and settles the held-out questions
        features = task.make_features(tokenize, task.tables)
        model = task.load_model(AutoModelForQuestionAnswering)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        return task.score(result)  # `predictions` are the answers, and `label_ids` SQuAD's references

    options = task.trainer_options(features)  # the data sets and the tokenizer
    trainer = MyTrainer(model, flags.training, task.collator, compute_metrics=compute_metrics, **options)
    task.run(trainer, features)  # train, evaluate and predict, or the dry run


if __name__ == "__main__":
    cli.run(main)
