"""Classifying rows in memory with a saved model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from transformers.trainer_utils import PredictionOutput

from utils_common import Inputs, UserError
from utils_common.collate import WINDOWS
from utils_common.data.account import with_kept
from utils_common.data.sources import Source
from utils_common.data.text_files import BadRows
from utils_common.flags import split_commas
from utils_common.task import ROW, Predictor
from utils_common.task.rows import KEPT, LINE
from utils_common.task.windows import Windowing

from .columns import pick_as_trained
from .examples import MULTI_LABEL, Reading, read_rows
from .flags import GlueDataArguments, WindowArguments
from .labels import THRESHOLDS, Labels
from .predictions import prediction_lines
from .windows import in_windows, mean_by_row


@dataclass
class _Flags(GlueDataArguments, WindowArguments):
    """All that say how a row is read."""


class GluePredictor(Predictor):
    data_flags = _Flags

    def configure(self) -> None:
        config: Any = self.config
        names = tuple(str(config.id2label[number]) for number in range(config.num_labels))
        self.labels = Labels(names if len(names) > 1 else None, are_tags=config.problem_type == MULTI_LABEL)
        if self.labels.are_tags and (saved := getattr(config, THRESHOLDS, None)):
            self.labels.thresholds = [saved[name] for name in names]
        if config.model_type == "xlnet":  # it reads the last position
            self.tokenizer.padding_side = "left"
        if (stride := self.data_args.doc_stride) is not None:
            windowing = Windowing.fit(self.tokenizer, self.max_length, stride)
            most = self.data_args.max_windows
            self.tokenize = partial(in_windows, tokenize=self.tokenize, windowing=windowing, most=most)

    def predict(self, source: Source) -> list[dict]:
        flags = self.data_args
        names = list(dict.fromkeys(name for row in source.rows((), BadRows(skip=True)) for name in row.cells))
        columns = pick_as_trained(source.name, names, flags, self.taken, needs_label=False)
        labels = self.labels.with_ids(split_commas([str(flags.label_column_name)]) if columns.tags else None)
        marks, kind = (flags.label_separator, flags.text_column_delimiter), (True, flags.skip_bad_rows, True)
        rows = list(read_rows([], source, Reading(columns, [], labels.are_tags, *marks, *kind, None)))
        for row in rows:  # a label is only repeated in the record, so one that the model lacks is left out
            given = row["label"] if isinstance(row["label"], list) else [row["label"]]
            if any(label is None or labels.number(str(label)) is None for label in given):
                row["label"] = None
        batch = self.as_batch(rows, "label")
        batch[ROW] = list(range(len(rows)))
        made = dict(self.tokenize(batch, tokenizer=self.tokenizer, max_length=self.max_length, labels=labels))
        features = [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]
        if ROW not in made and len(features) != len(rows):
            raise UserError("tokenize has dropped or added rows. Let it return the column ROW.")

        def reduce(outputs: Any, inputs: Inputs) -> dict:
            logits = outputs.logits.float()
            return {"logits": mean_by_row(logits, inputs[WINDOWS]) if WINDOWS in inputs else logits}

        logits = self.run(features, reduce)["logits"]
        kind_of_label = int if labels.names and not labels.are_tags else np.float32
        true = np.array(made["labels"], kind_of_label) if "label" in batch else None
        behind = [rows[number] for number in made.get(ROW, range(len(rows)))]
        table = {name: [row[name] for row in behind] for name in ("id", LINE)}
        records = prediction_lines(
            table, PredictionOutput(logits, true, None), labels, flags.top_probabilities
        )
        return [with_kept(record, row[KEPT]) for record, row in zip(records, behind, strict=True)]
