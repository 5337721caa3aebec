"""Merging an adapter into its base: in float32, a layer at a time, and on a copy, so that it can train on."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import weights
from .spill import spilled


def save_merged(model: nn.Module, tensors: weights.Tensors, folder: Path, dtype: torch.dtype) -> None:
    """`tensors` hold the base too. The merged weights wait on the disk of `folder` until they are saved."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    twin, inner = weights.empty_twin(model), weights.core(model)
    # Tied layers get a weight each, as an adapter on one of them must not reach the other.
    twin.load_state_dict({name: tensor.detach() for name, tensor in tensors.items()}, assign=True)
    done: set[int] = set()

    def store(part: nn.Module) -> None:
        for weight in part.parameters():
            if id(weight) not in done and weight.is_floating_point():
                weight.data = spilled(weight.data.to(dtype), folder.parent)
                done.add(id(weight))

    with warnings.catch_warnings(action="ignore"):  # about the ties, and that the layers are merged already
        for layer in (part for part in twin.modules() if isinstance(part, BaseTunerLayer)):
            for weight in layer.parameters():  # type: ignore[attr-defined]
                weight.data = weight.data.to("cpu", torch.float32, copy=True)
            layer.merge()
            store(layer.get_base_layer())
        merged: Any = twin.merge_and_unload()
    store(merged)
    if getattr(inner.config, "tie_word_embeddings", False):
        head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
        is_tied = head is None or torch.equal(head.weight, embedding.weight)
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            merged.tie_weights()
    vars(merged.config).pop(weights.BASE_DIGEST, None)
    vars(merged.config).pop("quantization_config", None)
    if inner.can_generate():
        merged.generation_config = inner.generation_config
    weights.save_whole(merged, folder)
