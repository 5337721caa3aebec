"""Fine-tune and evaluate extractive question answering, on SQuAD or on your own files.

    torchrun --nproc_per_node 2 examples/run_qa.py \\
        --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file examples/data/questions_train.json --validation_file examples/data/questions_dev.json \\
        --do_train --do_eval --learning_rate 3e-4 --num_train_epochs 6 --output_dir outputs/questions

For SQuAD, give --dataset_name squad in place of the two files.
"""

from typing import Any

from transformers import AutoModelForQuestionAnswering, EvalPrediction

import utils_qa
from utils_common import TrainingArguments, cli, models, rank_zero_first
from utils_common.cache import Cache
from utils_common.collate import PadCollator
from utils_common.dry_run import dry_run
from utils_common.flags import MetricArguments, ModelArguments
from utils_common.metrics import ExtraMetrics
from utils_qa import QaDataArguments, QaTrainer, Windowing


def tokenize(batch: dict[str, list], tokenizer: Any, windowing: Windowing, for_training: bool) -> Any:
    """From rows of `id`, `question`, `context`, `answers` and `answer_starts` to windows.

    Change a question here as you like. A changed context needs its `answer_starts` moved too.
    """
    return utils_qa.make_windows(batch, tokenizer, windowing, for_training)


def build_trainer(
    data_args: QaDataArguments,
    model_args: ModelArguments,
    metric_args: MetricArguments,
    args: TrainingArguments,
) -> tuple[QaTrainer, dict[str, Any], dict[str, Any]]:
    with rank_zero_first():
        cache = Cache(model_args, data_args)
        questions = utils_qa.read_questions(data_args, model_args, args, cache)
        config, tokenizer = models.load_config(model_args), models.load_tokenizer(model_args)
        pad_id = models.padding_id(config, tokenizer)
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
        model = models.load_model(AutoModelForQuestionAnswering, config, model_args, args)

    def compute_metrics(result: EvalPrediction) -> dict[str, float]:
        answers, references, negatives = (
            result.predictions,
            result.label_ids,
            data_args.version_2_with_negative,
        )
        scores = utils_qa.score(answers, references, negatives)
        return extra_metrics.add_to(scores, utils_qa.for_evaluate(answers, negatives), references)

    tokenizer.padding_side = "right"  # answer positions count from the left
    trainer = QaTrainer(
        model=model,
        args=args,
        data_args=data_args,
        data_collator=PadCollator(pad_id, max_length if data_args.pad_to_max_length else None),
        train_dataset=windows.get("train"),
        eval_dataset=windows.get("validation"),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )
    return trainer, questions, windows


def main() -> None:
    flags = cli.parse_flags(__doc__, QaDataArguments, ModelArguments, MetricArguments, TrainingArguments)
    _, model_args, _, args = flags
    trainer, questions, windows = build_trainer(*flags)
    if args.dry_run:
        dry_run(trainer, windows)
        return

    with trainer.job():
        if args.do_train:
            metrics = trainer.train().metrics
            trainer.save_model()
            trainer.save_state()
            trainer.save_metrics("train", metrics | {"train_samples": len(questions["train"])})

        for phase, split in (("eval", "validation"), ("predict", "test")):
            if split in windows:
                output = trainer.predict(windows[split], metric_key_prefix=phase)
                utils_qa.write_predictions(trainer, phase, questions[split], output)
                trainer.save_metrics(phase, output.metrics)

        if args.do_train:
            trainer.publish(finetuned_from=model_args.model_name_or_path, tasks="question-answering")


if __name__ == "__main__":
    cli.run(main)
