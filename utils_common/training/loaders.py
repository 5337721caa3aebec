"""The Trainer's loaders: which columns reach a batch, and how rows may be grouped and padded."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np
from transformers.trainer_utils import RemoveColumnsCollator

from .. import anatomy, devices, lengths
from ..arguments import TrainingArguments
from ..batching import batches
from ..batching.loaders import EvalLoader, TrainLoader
from ..batching.maker import Buckets, Maker
from ..collate import PER_TOKEN, PadCollator
from ..data import rows
from ..data.rows import Rows
from ..distributed import ranks
from ..errors import UserError
from ..storage import weights
from .checkpointer import Parts
from .passes import Layout, Passes
from .probes import Traits

USUAL_LENGTH = 1024  # for a stream of which nothing else is known


@dataclass
class Loaders:
    args: TrainingArguments
    parts: Parts
    passes: Passes
    collator: Callable[[list], Mapping]
    complete_row: Callable[[Any], Any]
    labels: Collection[str]
    extra: Collection[str]  # columns that reach a batch although the model does not take them
    per_token: Collection[str]

    def for_training(self, dataset: Rows, may_split: bool | None, in_one_pass: bool) -> TrainLoader:
        """`may_split` says whether a step may be split by length, or is None if that is not known."""
        data, maker = self.prepare(dataset, self._buckets(dataset, is_training=True))
        loader = TrainLoader(data, maker, self.args, None if may_split is False else self._can_share)
        if may_split:
            loader.costs = batches.WHOLE_BATCHES if in_one_pass else self.costs
        return loader

    def for_evaluation(self, dataset: Rows, validation: Rows, in_lockstep: bool) -> EvalLoader:
        # All that is evaluated shares the graphs of the validation data.
        usual = validation if self.passes.records_graphs and validation is not None else dataset
        loader = EvalLoader(*self.prepare(dataset, self._buckets(usual, False)), self.args, self._can_share)
        loader.in_lockstep, loader.all_columns, loader.costs = in_lockstep, dataset, self.costs
        return loader

    def prepare(self, dataset: Rows, buckets: Buckets | None = None) -> tuple[Rows, Maker]:
        """Cut the data down to the columns that the model or the loss takes, and say how to batch it."""
        dataset, collator = rows.showing(dataset, self.extra), self.collator
        models = (weights.unwrap(self.parts.model), weights.core(self.parts.model))
        taken = {name for model in models for name in inspect.signature(model.forward).parameters}
        taken |= {"label", "label_ids", *self.labels, *self.extra}
        is_table = isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"
        if not self.args.remove_unused_columns:
            dataset = rows.without_notes(dataset, but=self.extra)
        elif is_table and taken.isdisjoint(dataset.column_names):
            raise UserError(f"The model takes none of the columns {dataset.column_names}. Tokenise them.")
        elif is_table:
            dataset = dataset.remove_columns([name for name in dataset.column_names if name not in taken])
        evident = taken if rows.is_stream(dataset) else rows.per_token_columns(dataset)
        per_token = {*getattr(collator, "per_token", PER_TOKEN), *self.per_token, *evident}
        if isinstance(collator, PadCollator):
            collator = copy.copy(collator)
            collator.per_token = per_token
        if self.args.remove_unused_columns and not is_table:
            collator = RemoveColumnsCollator(collator, sorted(taken))
        return dataset, Maker(collator, self.complete_row, per_token, buckets)

    @property
    def _can_share(self) -> Callable[[list], bool] | None:
        return None if self.passes.traits == Traits() else self.passes.traits.can_share

    @property
    def costs(self) -> batches.PassCosts:
        if self.passes.is_compiled:  # each further size of batch would be a further graph
            return batches.WHOLE_BATCHES
        costs = batches.CPU if devices.is_cpu(self.args.device) else batches.GPU
        is_grouped = self.passes.layout is Layout.GROUPED
        return replace(costs, is_flat=self.passes.is_flat, groups_by_prefix=is_grouped)

    def _buckets(self, dataset: Rows, is_training: bool) -> Buckets | None:
        """The shapes for a compiled model, if its rows may be padded on the right."""
        args, config = self.args, getattr(weights.core(self.parts.model), "config", None)
        pads_right = getattr(self.parts.tokenizer, "padding_side", "right") == "right"
        if not (self.passes.is_compiled and pads_right and config and self.passes.traits.takes_padding):
            return None
        known = np.zeros(0) if rows.is_stream(dataset) else rows.lengths(dataset)
        size = args.per_device_train_batch_size if is_training else args.per_device_eval_batch_size
        size = min(size, math.ceil(len(known) / (ranks.world_size() if is_training else 1)) or size)
        padded_to, noted = getattr(self.collator, "length", None), lengths.of(self.parts.tokenizer)
        limit = padded_to or int(known.max(initial=0)) or noted.get("max_seq_length")
        usual = min(anatomy.position_limit(config) or USUAL_LENGTH, USUAL_LENGTH)
        limit = limit or noted.get("block_size") or usual
        if padded_to:
            widths = [limit]
        elif not self.passes.records_graphs:
            widths = list(batches.COMPILED_WIDTHS)
        elif known.any():  # evaluation is sorted, so there a batch is as wide as any one of its rows
            widths = batches.graph_widths(known, size if is_training else 1)
        else:
            widths = [limit >> halvings for halvings in reversed(range(batches.GRAPH_WIDTHS))]
        if switch := self.passes.traits.longest_short_row:  # padding must not make a short row a long one
            widths = sorted({*widths, switch})
        widths = [*(width for width in widths if width < limit), limit]
        return Buckets(widths, size, getattr(config, "pad_token_id", None) or 0)
