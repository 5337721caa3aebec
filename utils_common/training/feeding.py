"""The Trainer's loaders: which columns reach a batch, and how rows may be grouped and padded."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import datasets
import numpy as np
from transformers import PreTrainedConfig
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.trainer_utils import RemoveColumnsCollator
from transformers.training_args import OptimizerNames

from .. import anatomy, devices, lengths
from ..batching import batches
from ..batching.loaders import Buckets, EvalLoader, TrainLoader
from ..collate import Inputs
from ..data import rows
from ..data.rows import Rows
from ..distributed import ranks
from ..errors import UserError
from ..storage import weights
from .probes import Traits

if TYPE_CHECKING:
    from .trainer import Trainer

USUAL_LENGTH = 1024  # for a stream of which nothing else is known


def train_loader(trainer: "Trainer", dataset: Rows) -> TrainLoader:
    buckets = _buckets(trainer, dataset, is_training=True)
    loader = TrainLoader(*_without_unused_columns(trainer, dataset), trainer.args, buckets, _sharing(trainer))
    may_split = _may_split_steps(trainer)
    if may_split is False:
        loader.can_share = None
    elif may_split:
        # FSDP would gather the weights again for each pass, and a static graph wants equal steps.
        whole = trainer.is_fsdp_enabled or trainer.args.ddp_static_graph or updates_in_backward(trainer)
        loader.costs = batches.WHOLE_BATCHES if whole else _costs(trainer)
    return loader


def eval_loader(trainer: "Trainer", dataset: Rows) -> EvalLoader:
    # All that is evaluated shares the graphs of the validation data.
    usual = _first(trainer.eval_dataset) if trainer.passes.records_graphs else None
    buckets = _buckets(trainer, dataset if usual is None else usual, is_training=False)
    loader = EvalLoader(*_without_unused_columns(trainer, dataset), trainer.args, buckets, _sharing(trainer))
    loader.in_lockstep, loader.all_columns, loader.costs = trainer.is_fsdp_enabled, dataset, _costs(trainer)
    return loader


def _first(data: Rows) -> Rows:
    return next(iter(data.values())) if isinstance(data, dict) else data


def padded_sample(trainer: "Trainer") -> Inputs | None:
    """A batch of two short rows of different lengths, if the data has such rows at hand."""
    data = _first(trainer.eval_dataset) if trainer.train_dataset is None else trainer.train_dataset
    if data is None or rows.is_stream(data):
        return None
    data, collate = _without_unused_columns(trainer, data)
    numbers = np.unique(rows.lengths(data), return_index=True)[1][:2].tolist()
    return dict(collate(rows.fetch(data, numbers))) if len(numbers) == 2 else None


def updates_in_backward(trainer: "Trainer") -> bool:
    """LOMO and the layer-wise optimisers would take each pass for a step."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if optimizer is None:
        return OptimizerNames(trainer.args.optim).value.endswith(("lomo", "layerwise"))
    return isinstance(optimizer, LayerWiseDummyOptimizer) or hasattr(optimizer, "fused_backward")


def extra_columns(trainer: "Trainer") -> set[str]:
    """A subclass's `extra_columns` add to those of its bases."""
    declared = [vars(holder).get("extra_columns", ()) for holder in trainer.customisers]
    return {name for names in declared for name in ([names] if isinstance(names, str) else names)}


def _without_unused_columns(trainer: "Trainer", dataset: Rows) -> tuple[Rows, Callable]:
    """The data set and the collator, cut down to the columns that the model or the task takes."""
    dataset = rows.showing(dataset, extra_columns(trainer))
    if not trainer.args.remove_unused_columns:
        return rows.without_notes(dataset, but=extra_columns(trainer)), trainer.data_collator
    models = (weights.unwrap(trainer.model), weights.core(trainer.model))
    taken = {name for model in models for name in inspect.signature(model.forward).parameters}
    taken |= {"label", "label_ids", *trainer.label_names, *extra_columns(trainer)}
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return dataset, RemoveColumnsCollator(trainer.data_collator, sorted(taken))
    if taken.isdisjoint(dataset.column_names):
        raise UserError(
            f"The model takes none of the columns {', '.join(dataset.column_names)}. Tokenise them."
        )
    return dataset.remove_columns(
        [name for name in dataset.column_names if name not in taken]
    ), trainer.data_collator


def _may_split_steps(trainer: "Trainer") -> bool | None:
    if trainer.has_router_loss and trainer.predicts_next_token:
        return False  # that loss is over the whole batch
    return claim(trainer, "loss_is_plain_mean")


def claim(trainer: "Trainer", name: str) -> bool | None:
    """What the Trainer says of its loss, or None. A claim covers no loss that is put in later."""
    for holder in trainer.customisers:
        if vars(holder).get(name) is not None:
            return vars(holder)[name]
        if any(vars(holder).get(part) for part in ("compute_loss_func", "compute_loss", "training_step")):
            return None
    model, inner = weights.unwrap(trainer.model), weights.core(trainer.model)
    is_known = (
        (model is inner or weights.is_peft(model))
        and type(inner).__module__.startswith("transformers.")
        and (trainer.predicts_next_token or type(inner).__name__.endswith("Classification"))
    )
    return is_known or None


def _sharing(trainer: "Trainer") -> Callable[[list], bool] | None:
    traits = trainer.preparation.traits
    return None if traits == Traits() else traits.can_share


def _costs(trainer: "Trainer") -> batches.PassCosts:
    if trainer.is_compiled:  # each further size of batch would be a further graph
        return batches.WHOLE_BATCHES
    costs = batches.CPU if devices.is_cpu(trainer.args.device) else batches.GPU
    return replace(costs, is_flat=trainer.passes.is_flat)


def _buckets(trainer: "Trainer", dataset: Rows, is_training: bool) -> Buckets | None:
    """The shapes for a compiled model, if its rows may be padded on the right."""
    args, config = trainer.args, getattr(weights.core(trainer.model), "config", None)
    pads_right = getattr(trainer.processing_class, "padding_side", "right") == "right"
    if not (trainer.is_compiled and pads_right and config and trainer.preparation.traits.takes_padding):
        return None
    known = np.zeros(0) if rows.is_stream(dataset) else rows.lengths(dataset)
    size = args.per_device_train_batch_size if is_training else args.per_device_eval_batch_size
    size = min(size, math.ceil(len(known) / (ranks.world_size() if is_training else 1)) or size)
    padded_to = getattr(trainer.data_collator, "length", None)
    limit = padded_to or int(known.max(initial=0)) or _longest_allowed(trainer, config)
    widths: Sequence[int]
    if padded_to:
        widths = [limit]
    elif not trainer.passes.records_graphs:
        widths = batches.COMPILED_WIDTHS
    elif known.any():  # evaluation is sorted, so there a batch is as wide as any one of its rows
        widths = batches.graph_widths(known, size if is_training else 1)
    else:
        widths = [limit >> halvings for halvings in reversed(range(batches.GRAPH_WIDTHS))]
    widths = [*(width for width in widths if width < limit), limit]
    return Buckets(widths, size, getattr(config, "pad_token_id", None) or 0)


def _longest_allowed(trainer: "Trainer", config: PreTrainedConfig) -> int:
    noted = lengths.of(trainer.processing_class)
    longest = noted.get("max_seq_length") or noted.get("block_size")
    return longest or min(anatomy.position_limit(config) or USUAL_LENGTH, USUAL_LENGTH)
