"""--dry_run: a minute's proof that a long run will start, evaluate and save."""

from .console import log, log_table, peak_memory_mb
from .data import rows
from .distributed import ranks
from .training.trainer import Trainer

SHOWN_CHARACTERS = 600


def dry_run(trainer: Trainer, features: dict[str, rows.Rows]) -> None:
    """The Trainer has already moved the output to a scratch folder, and cut training to one step."""
    args = trainer.args
    first_split = next(iter(features))
    for number, row in enumerate(rows.head(features[first_split], 2), start=1):
        text = trainer.processing_class.decode(row["input_ids"])
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        targets = {name: row[name] for name in trainer.label_names if isinstance(row.get(name), int | float)}
        log_table(
            f"Row {number} of the {first_split} data",
            {"tokens": len(row["input_ids"]), "text": repr(text), **targets},
        )

    report: dict[str, object] = {}
    if args.do_train:
        report["loss of one step"] = trainer.train().training_loss
    if scored := next((split for split in features if split != "train"), None):
        batch = rows.head(features[scored], args.per_device_eval_batch_size)
        report[f"loss of one {scored} batch"] = (trainer.predict(batch).metrics or {}).get(
            "test_loss", "no labels"
        )
    trainer.save_model()
    report["peak memory of a rank"] = f"{max(ranks.gather(peak_memory_mb(args.device))):,.0f} MB"
    log_table("Dry run", report)
    log.info("All went well. The output folder was not touched.")
