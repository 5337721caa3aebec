"""Saving and restoring weights and optimiser state, alike for plain, compiled, LoRA and FSDP models."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from ..distributed import ranks
from ..errors import UserError

ADAPTER_TASK_CONFIG = "task_config.json"  # as config.json, it would make the adapter look like a whole model


def is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def unwrap(model: Any) -> Any:
    """The model inside torch.compile and DistributedDataParallel."""
    while True:
        if "_orig_mod" in model._modules:
            model = model._orig_mod
        elif isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        else:
            return model


def core(model: Any) -> Any:
    """The transformers model inside any wrapper, or else the model itself."""
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), unwrap(model))


def align(model: Any) -> None:
    """Copy weights out of the file that they are mapped from, where they sit at odd addresses.

    A CPU's matrix kernels round by the address, so a reloaded model would differ in the last digit.
    """
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and weight.is_cpu and weight.data_ptr() % 64:
            weight.data = weight.data.clone()


def reshard(model: Any) -> None:
    """FSDP keeps some gathered weights after a forward pass. They would hide the shards."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


def _live_tensors(model: Any) -> dict[str, torch.Tensor]:
    reshard(model)
    state = unwrap(model).state_dict(keep_vars=True)
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}


def gather_weights(model: Any) -> dict[str, Any]:
    """All ranks must call this. Tied weights stay tied."""
    tensors = _live_tensors(model)
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    whole = {key: ranks.unsharded(tensor.detach()) for key, tensor in distinct.items()}
    return {name: whole[id(tensor)] for name, tensor in tensors.items()}


def save_weights(model: Any, weights: dict[str, Any], folder: Path, original_names: bool) -> None:
    """A checkpoint keeps the names in memory, which a model's original format may not have."""
    model = unwrap(model)
    if is_peft(model):
        model.save_pretrained(folder, state_dict=weights)
        (folder / "README.md").unlink(missing_ok=True)  # an empty template; the Trainer writes the card
        inner = core(model)
        inner.config.architectures = [type(inner).__name__.removeprefix("FSDP")]
        inner.config.to_json_file(folder / ADAPTER_TASK_CONFIG)
    elif isinstance(model, PreTrainedModel):
        model.save_pretrained(folder, state_dict=dict(weights), save_original_format=original_names)
    else:
        copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
        safetensors.torch.save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Restore every tensor, or fail."""
    tensors = _live_tensors(model)
    if is_peft(unwrap(model)):
        from peft import get_peft_model_state_dict

        # peft renames what it saves. It gets stand-ins, because it would hand back copies of shards.
        live, stand_ins = list(tensors.values()), {name: torch.tensor(n) for n, name in enumerate(tensors)}
        renamed = get_peft_model_state_dict(unwrap(model), stand_ins, save_embedding_layers=False)
        tensors = {name: live[number] for name, number in renamed.items()}
    restored = set()
    for path in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(path, framework="pt") as saved:
            for name in sorted(tensors.keys() & saved.keys()):
                tensor = tensors[name]
                if tuple(saved.get_slice(name).get_shape()) == tensor.shape:
                    tensor.copy_(ranks.sharded_like(tensor, saved.get_tensor(name)))
                    restored.add(id(tensor))
    unsaved = getattr(core(model), "_keys_to_ignore_on_save", None) or ()
    missing = [name for name, tensor in tensors.items() if id(tensor) not in restored and name not in unsaved]
    if missing:
        raise UserError(
            f"{folder} lacks {len(missing)} of this model's tensors, such as {missing[0]}. "
            "To start from its weights, give it as --model_name_or_path."
        )


def gather_optimizer(optimizer: Any) -> dict[str, Any]:
    """All ranks must call this. The result does not depend on how the model is sharded."""
    return tree_map(ranks.unsharded, optimizer.state_dict())


def load_optimizer(optimizer: Any, path: Path) -> None:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value):
                state[name] = ranks.sharded_like(parameters[number], value)
    optimizer.load_state_dict(saved)
