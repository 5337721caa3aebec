"""Fine-tune and evaluate extractive question answering, on SQuAD or on your own files.

    torchrun --nproc_per_node 2 examples/run_qa.py \\
        --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file examples/data/questions_train.json --validation_file examples/data/questions_dev.json \\
        --do_train --do_eval --learning_rate 3e-4 --num_train_epochs 6 --output_dir outputs/questions

For SQuAD, give --dataset_name squad in place of the two files.
"""

from typing import Any

import pyarrow as pa
from torch import nn
from transformers import AutoModelForQuestionAnswering, EvalPrediction
from transformers import PreTrainedTokenizerBase as Tokenizer

import utils_qa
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
from utils_common.flags import MetricArguments, ModelArguments
from utils_common.metrics import ExtraMetrics
from utils_qa import QaDataArguments, QaTrainer, Windowing


def tokenize(batch: Batch, tokenizer: Tokenizer, windowing: Windowing, for_training: bool) -> pa.Table:
    """From `id`, `question`, `context`, `answers`, `answer_starts` and your file's other columns to windows.

    Change the texts in `batch`, as answers are cut from there. A changed context needs its
    `answer_starts` moved too.
    """
    pairs = tokenizer(batch["question"], batch["context"], return_offsets_mapping=True, verbose=False)
    return utils_qa.make_windows(batch, tokenizer, windowing, for_training, pairs)


class MyTrainer(QaTrainer):
    extra_columns = ()  # columns added to `pairs` that the loss takes and the model does not
    loss_is_plain_mean = True  # no window's loss depends on another, so a step may be split by length
    takes_flat_passes = True  # the layers may skip padding; False if you change or hook what they get

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: object
    ) -> Any:
        outputs = model(**self.model_inputs(inputs))
        start = self.position_losses(outputs.start_logits, inputs["start_positions"], inputs)
        end = self.position_losses(outputs.end_logits, inputs["end_positions"], inputs)
        losses = (start + end) / 2
        loss = losses.sum() / self.divisor(inputs)  # the number of windows, unless you override count_targets
        return (loss, outputs) if return_outputs else loss


def main() -> None:
    data_args, model_args, metric_args, args = cli.parse_flags(
        __doc__, QaDataArguments, ModelArguments, MetricArguments, TrainingArguments
    )
    with rank_zero_first():
        cache = Cache(model_args, data_args)
        questions = utils_qa.read_questions(data_args, model_args, args, cache)
        config, tokenizer = models.load_config(model_args), models.load_tokenizer(model_args)
        max_length = models.sequence_length(data_args.max_seq_length, config, tokenizer)
        windowing = Windowing.fit(tokenizer, max_length, data_args.doc_stride)
        windows = {}
        for split, table in questions.items():
            windows[split] = cache.map(
                tokenize, table, tokenizer=tokenizer, windowing=windowing, for_training=split == "train"
            )
            utils_qa.log_windows(split, table, windows[split], windowing)
        extra_metrics = ExtraMetrics(metric_args, model_args)
        config.num_labels = 2  # a start and an end, whatever head the checkpoint had
        model = models.load_model(AutoModelForQuestionAnswering, config, model_args, args, tokenizer)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        answers, references = result.predictions, result.label_ids
        negatives = data_args.version_2_with_negative
        scores = utils_qa.score(answers, references, negatives)
        return extra_metrics.add_to(scores, utils_qa.for_evaluate(answers, negatives), references)

    tokenizer.padding_side = "right"  # answer positions count from the left
    width = max_length if data_args.pad_to_max_length else None
    trainer = MyTrainer(
        model=model,
        args=args,
        data_args=data_args,
        data_collator=PadCollator(models.padding_id(config, tokenizer), width),
        train_dataset=windows.get("train"),
        eval_dataset=validation_data(windows),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )
    utils_qa.check_windows(questions, windows)
    if args.dry_run:
        dry_run(trainer, windows)
        return

    with trainer.job("question-answering"):
        if args.do_train:
            trainer.train_and_save(samples=len(questions["train"]))
        if args.do_eval:
            utils_qa.answer(trainer, "eval", questions, windows)
        if args.do_predict:
            utils_qa.answer(trainer, "predict", questions, windows)


if __name__ == "__main__":
    cli.run(main)
