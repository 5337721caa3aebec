"""Serving a saved folder: a task's own steps, on rows in memory, with no files and no other process."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from .. import devices, models, remembered
from ..batching import batches
from ..collate import PER_TOKEN, WINDOWS, Inputs, PadCollator, to_device, trim
from ..data import user_columns
from ..data.rows import NOTE
from ..data.sources import Source, layout_of
from ..data.user_columns import PACKED, Batch
from ..flags import ModelArguments, PaddedDataArguments
from ..roles import roles_in
from ..storage import weights
from ..training import probes
from ..training.sparse_attention import keep_sparse_attention


class Predictor:
    """Call it with rows, as dictionaries. It returns the records of predict_predictions.jsonl."""

    data_flags: ClassVar[type] = PaddedDataArguments

    def __init__(
        self, folder: str | Path, tokenize: Callable, auto_class: Any, device: str, **flags: Any
    ) -> None:
        """`flags` take the place of those that the model was saved with."""
        options = {name: flags.get(name) for name in ("cache_dir", "token")}
        saved = remembered.flags_of(str(folder), revision=flags.get("model_revision"), **options)
        known = [roles_in(kind).keys() for kind in (ModelArguments, self.data_flags)]
        if unknown := flags.keys() - known[0] - known[1]:
            raise TypeError(f"There is no flag {min(unknown)!r}.")
        self.taken = saved.keys() - flags.keys()
        flags |= {
            name: [one]
            for name, one in flags.items()
            if name.endswith(("_names", "_columns", "_marks")) and isinstance(one, str)
        }
        flags = saved | flags | {"model_name_or_path": str(folder)}
        model_args = ModelArguments(**{name: flags[name] for name in known[0] & flags.keys()})
        self.data_args = self.data_flags(**{name: flags[name] for name in known[1] & flags.keys()})
        self.tokenize, self.device = tokenize, torch.device(device)
        self.config, self.tokenizer = models.load_config(model_args), models.load_tokenizer(model_args)
        self.max_length = models.sequence_length(self.data_args.max_seq_length, self.config, self.tokenizer)
        self.tokenizer.padding_side = "right"
        self.configure()
        placing: dict = {"device_map": {"": self.device}} if model_args.load_in_4bit else {}
        self.model = models.load_model(auto_class, self.config, model_args, None, self.tokenizer, **placing)
        self.model.to(self.device).eval()  # type: ignore[arg-type]
        keep_sparse_attention(self.model)
        self.traits = probes.find_traits(self.model, self.tokenizer.padding_side)
        self.inputs = set(inspect.signature(weights.core(self.model).forward).parameters) & {*PER_TOKEN} - {
            "labels"
        }

    def configure(self) -> None:
        """Settle what the task needs, before the model is loaded."""

    def predict(self, source: Source) -> list[dict]:
        raise NotImplementedError

    def __call__(self, rows: Iterable[Mapping]) -> list[dict]:
        if isinstance(rows, Mapping | str):
            raise TypeError("Give a list of rows, each a dictionary.")
        listed = [dict(row) if isinstance(row, Mapping) else row for row in rows]
        return self.predict(Source("the rows", [], layout_of(self.data_args), listed)) if listed else []

    @staticmethod
    def as_batch(rows: Sequence[dict], *labels: str) -> Batch:
        """What `tokenize` gets of a task's own rows. It has `labels` only if each row does."""
        dropped = labels if any(row[labels[0]] is None for row in rows) else ()
        names = [name for name in rows[0] if name not in dropped and not name.startswith(NOTE)]
        columns = {name: [row[name] for row in rows] for name in names}
        return user_columns.unpack(columns, user_columns.names_in(columns[PACKED]))

    @torch.inference_mode()
    def run(
        self, features: Sequence[dict], reduce: Callable[[Any, Inputs], dict], extra: Sequence[str] = ()
    ) -> dict:
        """Put the features through the model. `reduce` gives a batch's results, which come back in order."""
        pad = models.padding_id(self.config, self.tokenizer)
        collate = PadCollator(pad, None, self.tokenizer.padding_side, (*PER_TOKEN, *extra))
        taken = [
            {name: row[name] for name in row if name in {*self.inputs, *extra, WINDOWS}} for row in features
        ]
        order, parts = [], []
        for numbers in self._plan(taken):
            inputs = to_device(
                trim(collate([taken[number] for number in numbers]), collate.per_token), self.device
            )
            outputs = self.model(**{name: inputs[name] for name in inputs.keys() & self.inputs})
            parts.append(reduce(outputs, inputs))
            order += numbers
        places = np.argsort(order)
        return {name: torch.cat([part[name] for part in parts]).cpu().numpy()[places] for name in parts[0]}

    def _plan(self, features: list[dict]) -> Iterator[list[int]]:
        costs = batches.CPU if devices.is_cpu(self.device) else batches.GPU
        for numbers in batches.evaluation_batches(
            [len(row["input_ids"]) for row in features], 8, costs, grow=True
        ):
            can_share = len(numbers) == 1 or self.traits.can_share([features[number] for number in numbers])
            yield from [numbers] if can_share else batches.chunks(numbers, 1)
