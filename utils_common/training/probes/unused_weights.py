"""Whether DDP can do without its search for unused weights."""

import torch
from torch import nn

from ...storage import weights
from .trial import failure_means_no, has_setting, made_up_row, output_of, probing, reads_tokens


def uses_every_weight(model: nn.Module) -> bool:
    """In every pass. Only transformers' own models are trusted not to choose their path by the data."""
    model, inner = weights.unwrap(model), weights.core(model)
    if not reads_tokens(inner) or not type(inner).__module__.startswith("transformers."):
        return False
    may_skip = has_setting(inner, "layerdrop") or has_setting(inner, "_experts")
    if may_skip or not (model is inner or weights.is_peft(model)):
        return False
    nodes, seen = [], set()
    with probing(inner), torch.enable_grad(), failure_means_no():
        nodes.append(output_of(inner, made_up_row(inner)).grad_fn)
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return all(id(weight) in reached for weight in model.parameters() if weight.requires_grad)
