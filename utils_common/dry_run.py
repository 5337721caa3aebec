"""--dry_run: a minute's proof that a long run will start, evaluate and save."""

from itertools import groupby

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from .batching.batches import longest_first
from .collate import IGNORE
from .console import log, log_table
from .data import rows
from .devices import peak_memory_mb
from .distributed import ranks
from .training.trainer import Trainer

SHOWN_CHARACTERS = 1200


def _marked_text(tokenizer: PreTrainedTokenizerBase, row: dict) -> str:
    """Where only some tokens are targets, they stand in ⟦brackets⟧."""
    labels = row.get("labels")
    if not isinstance(labels, list) or IGNORE not in labels:
        return str(tokenizer.decode(row["input_ids"]))
    runs = groupby(zip(row["input_ids"], labels, strict=True), lambda pair: pair[1] != IGNORE)
    texts = ((is_target, tokenizer.decode([token for token, _ in run])) for is_target, run in runs)
    return "".join(f"⟦{text}⟧" if is_target else str(text) for is_target, text in texts)


def dry_run(trainer: Trainer, features: dict[str, rows.Rows]) -> None:
    """The Trainer has already moved the output to a scratch folder, and cut training to one step."""
    args = trainer.args
    first_split = next(iter(features))
    for number, row in enumerate(rows.head(features[first_split], 2), start=1):
        text = _marked_text(trainer.processing_class, row)
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        targets = {name: row[name] for name in trainer.label_names if isinstance(row.get(name), int | float)}
        facts = {"tokens": int(np.hstack(row["input_ids"]).size), "text": repr(text), **targets}
        log_table(f"Row {number} of the {first_split} data", facts)

    report: dict[str, object] = {}
    if args.do_train:
        if isinstance(data := trainer.train_dataset, Dataset):  # so that the peak memory is the run's
            longest = longest_first(rows.lengths(data))[: args.global_batch_size]
            trainer.train_dataset = data.select(longest, keep_in_memory=True)
            report["longest row"] = f"{rows.length(data[longest[0]]):,} tokens"
        report["loss of one step"] = trainer.train().training_loss
    # Validation rows come first, as they have labels. A language model's test rows are only prompts.
    unscored = ("train", "test") if trainer.predicts_next_token else ("train",)
    if scored := next((split for split in sorted(features, reverse=True) if split not in unscored), None):
        batch = rows.head(features[scored], args.per_device_eval_batch_size)
        metrics = trainer.predict(batch).metrics or {}
        report[f"loss of one {scored} batch"] = metrics.get("test_loss", "no labels")
    trainer.save_and_check()
    report["peak memory of a rank"] = f"{max(ranks.gather(peak_memory_mb(args.device))):,.0f} MB"
    log_table("Dry run", report)
    log.info("All went well. The output folder was not touched.")
