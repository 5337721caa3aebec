"""Every private name of the libraries that everyrank uses.

Read this file when you upgrade one of them. tests/test_private.py fails if a name has gone.
"""

from collections.abc import Callable, Collection
from typing import Any

import datasets
import torch
import transformers
from datasets.utils._dill import Pickler as Pickler
from torch.utils._pytree import tree_map as tree_map
from transformers.trainer_utils import TrainerMemoryTracker

COMPILED = "_orig_mod"  # where torch.compile's wrapper keeps the model; it shows in the weights' names
CHECKPOINTED = "_checkpoint_wrapped_module"  # the same, under FSDP's own activation checkpointing


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def fingerprint(dataset: datasets.Dataset) -> str:
    return dataset._fingerprint


def layer_class_names(model: torch.nn.Module) -> Collection[str]:
    return getattr(model, "_no_split_modules", None) or ()


def weights_never_saved(model: torch.nn.Module) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def forget_preparation(model: torch.nn.Module) -> None:
    """accelerate marks what it has prepared, and then never wraps it in DDP."""
    vars(model)["_is_accelerate_prepared"] = False


def use_one_gpu(args: transformers.TrainingArguments) -> None:
    args._n_gpu = 1


def memory_tracker(trainer: transformers.Trainer) -> TrainerMemoryTracker:
    """It names a stage after the function that calls it, so call it straight from `train`."""
    return trainer._memory_tracker


def made_its_scheduler(trainer: transformers.Trainer) -> bool:
    return trainer._created_lr_scheduler


def learning_rate(trainer: transformers.Trainer) -> float:
    return trainer._get_learning_rate()


def restore_callbacks(trainer: transformers.Trainer) -> None:
    trainer._load_callback_state()


def count_targets_with(trainer: transformers.Trainer, count: Callable[[dict], object]) -> None:
    """The stock `prediction_step` counts a batch's targets in a collective, which ranks reach unevenly."""
    vars(trainer)["_get_num_items_in_batch"] = lambda batches, device: count(batches[0])


def attention_name(model: transformers.PreTrainedModel) -> str | None:
    return model.config._attn_implementation


def forward_without_autocast(model: torch.nn.Module) -> Callable | None:
    """The `forward` that accelerate has wrapped in autocast, if it has."""
    return vars(model).get("_original_forward")


def version(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been changed in place. Inference mode does not count that."""
    return None if tensor.is_inference() else tensor._version


def keeps_graph() -> bool:
    """Whether the present backward pass has `retain_graph`, so that what was saved for it must stay whole."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def sheet_source(sheet: Any) -> bytes:
    """A sheet's XML. openpyxl tells of merged cells only if it holds every cell in memory."""
    with sheet._get_source() as source:
        return source.read()


def convert_weights(model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `model.to`, with a choice for each tensor. FSDP learns of its shards' new types this way."""
    model._apply(convert)


def initialize(model: transformers.PreTrainedModel, part: torch.nn.Module) -> None:
    """Give a part of a model new random weights, as its class would."""
    for weight in part.parameters(recurse=False):
        vars(weight).pop("_is_hf_initialized", None)
    model._init_weights(part)
