"""From what a model gave on a split to files, intervals, TensorBoard's tables and the closing table."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller

import numpy as np
from transformers.trainer_utils import PredictionOutput

from ..data import splits
from ..data.rows import Rows
from ..reporting.board import tag_of
from ..reporting.evidence import Evidence
from ..storage.files import valid_json
from ..training.trainer import Trainer

MISTAKES_SHOWN = 20


@dataclass
class Outcome:
    """What a task has to say of one split, as plain data."""

    predictions: Iterable[dict] | None = None  # the lines of eval_ or predict_predictions.jsonl
    evidence: Evidence | None = None  # where the rows have labels
    files: dict[str, object] = field(default_factory=dict)  # by their whole names: text, or else JSON
    tables: dict[str, Sequence[Sequence]] = field(default_factory=dict)  # for TensorBoard, header first
    remarks: dict[str, str] = field(default_factory=dict)  # for the closing table


def report(
    trainer: Trainer, phase: str, features: Mapping[str, Rows], outcome_of: Callable[..., Outcome]
) -> dict[str, PredictionOutput]:
    """Run the model on each split of `eval` or `predict`, and write the outcomes and the scores."""
    outputs = {}
    for split in splits.in_phase(features, phase):
        prefix, suffix = splits.affixes(split)
        output = trainer.predict(features[split], metric_key_prefix=prefix, metric_key_suffix=suffix)
        outputs[split] = output
        if output.predictions is not None and trainer.is_world_process_zero():
            write(trainer, split, outcome_of(split, output), output.metrics)
    trainer.save_metrics(phase, {key: one.metrics[key] for one in outputs.values() for key in one.metrics})
    return outputs


def write(trainer: Trainer, split: str, outcome: Outcome, metrics: Mapping[str, float]) -> None:
    """Write one split's outcome. Only rank 0 does."""
    if not trainer.is_world_process_zero():
        return
    folder = trainer.output
    if outcome.evidence is not None:
        known = trainer.args.provenance
        flags, reading = outcome.evidence.flags or known.measuring, known.reading | known.saved
        folder.write_intervals(replace(outcome.evidence, split=split, flags=flags, reading=reading), metrics)
    if outcome.predictions is not None:
        lines = (
            json.dumps(row, ensure_ascii=False, default=methodcaller("tolist")) + "\n"
            for row in outcome.predictions
        )
        folder.write_text(f"{splits.named(split, 'predictions')}.jsonl", valid_json("".join(lines)))
    for name, content in outcome.files.items():
        folder.write_text(name, content) if isinstance(content, str) else folder.write_json(name, content)
    for name, (header, *rows) in outcome.tables.items():
        trainer.board.add_table(tag_of(splits.named(split, name)), header, rows, trainer.state.global_step)
    for name, remark in outcome.remarks.items():
        folder.remarks[f"{''.join(splits.affixes(split))}: {name}"] = remark


def worst_rows(badness: Sequence[float] | np.ndarray) -> list[int]:
    """The numbers of the rows to show as mistakes. A row that is right has the badness 0."""
    worst = np.argsort(np.negative(badness), kind="stable")[:MISTAKES_SHOWN]
    return [int(row) for row in worst if badness[row]]
