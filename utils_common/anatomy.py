"""The parts of a transformers model, found by looking at it and not by its name."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import find_labels

POSITION_SETTINGS = ["max_position_embeddings", "max_seq_len"]
POSITION_SETTINGS += ["max_encoder_position_embeddings", "max_decoder_position_embeddings"]


def head_names(model: PreTrainedModel) -> list[str]:
    """The model's children that belong to its task, and not to its backbone."""

    def is_backbone(part: nn.Module) -> bool:
        return any(isinstance(inner, PreTrainedModel | nn.Embedding) for inner in part.modules())

    return [name for name, one in model.named_children() if list(one.parameters()) and not is_backbone(one)]


def output_layer(model: PreTrainedModel) -> nn.Linear:
    """A classifier's last layer, which has a row for each label."""
    parts = [part for name in head_names(model) for part in model.get_submodule(name).modules()]
    return [part for part in parts if isinstance(part, nn.Linear)][-1]


def language_head(model: nn.Module) -> Any:
    return model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None


def linear_part(head: Any) -> Any:
    """Where LoRA trains some rows of the head, its wrapper has the whole `weight`, and this has the rest."""
    return head.original_module if hasattr(head, "token_adapter") else head


@contextmanager
def replaced(part: object, function: object, method: str = "forward") -> Iterator[None]:
    """Swap a method or an attribute for a while. A head still runs inside its model, as FSDP expects."""
    before = dict(vars(part))
    setattr(part, method, function)
    try:
        yield
    finally:
        setattr(part, method, before[method]) if method in before else delattr(part, method)


def name_of(part: nn.Module, model: nn.Module) -> str:
    return next(name for name, other in model.named_modules() if other is part)


def embedding_name(model: PreTrainedModel) -> str | None:
    with suppress(NotImplementedError, StopIteration):  # a model that reads characters has none
        return f"{name_of(model.get_input_embeddings(), model)}.weight"
    return None


def position_limit(config: PreTrainedConfig, model: PreTrainedModel | None = None) -> int | None:
    """The most tokens that a row may have, if there is a limit. A `model` saves building a skeleton."""
    config = config.get_text_config()
    positions = min(filter(None, (getattr(config, name, None) for name in POSITION_SETTINGS)), default=None)
    if positions is None or positions < 0:
        return None
    if type(config) not in transformers.MODEL_MAPPING:
        return positions
    if model is None:
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager")
    padding = position_offset(model)
    return positions if padding is None else positions - padding - 1


def position_offset(model: PreTrainedModel) -> int | None:
    """The padding id, if the model numbers its positions from after it, as RoBERTa and its kin do."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def stop_tokens(model: PreTrainedModel) -> list[int]:
    given = model.generation_config.eos_token_id
    return [given] if isinstance(given, int) else list(given or ())


def stop_strings(model: PreTrainedModel) -> list[str]:
    given = model.generation_config.stop_strings
    return [given] if isinstance(given, str) else list(given or ())


def has_grouped_queries(model: nn.Module) -> bool:
    return any(getattr(part, "num_key_value_groups", 1) > 1 for part in model.modules())


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE takes other frequencies, and takes them for the whole batch."""
    given = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [one for one in (given, *given.values()) if isinstance(one, dict)]  # layers may have their own
    switches = (
        one["original_max_position_embeddings"] for one in kinds if one.get("rope_type") == "longrope"
    )
    return min(switches, default=None)


def widest_padded_batch(config: PreTrainedConfig) -> float:
    """The width, in generation, past which a row's neighbours would change it."""
    text = config.get_text_config()
    # From this column on, Llama 4 scales a query, whatever its position in its own row.
    tuned_from = text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else math.inf
    return min(rope_switch(config) or math.inf, tuned_from)


def label_names(model: nn.Module) -> list[str]:
    """The labels that `forward` takes, also where it only hands them on to a base class's."""
    return next(
        filter(None, (find_labels(kind) for kind in type(model).__mro__ if hasattr(kind, "forward"))), []
    )


def bypassed_layers(model: nn.Module) -> set[str]:
    """Those whose weights a state-space mixer hands straight to a kernel, past any adapter or quantizer."""
    mixers = [name for name, part in model.named_modules() if hasattr(part, "A_log") and hasattr(part, "D")]
    return {f"{mixer}.{layer}" for mixer in mixers for layer in ("out_proj", "dt_proj")}
