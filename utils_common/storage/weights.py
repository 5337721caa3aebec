"""Saving and restoring weights and optimiser state, alike for plain, compiled, LoRA and FSDP models."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import safetensors.torch
import torch
import xxhash
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from .. import anatomy, devices, private, remembered
from ..distributed import ranks
from ..errors import UserError

if TYPE_CHECKING:
    from peft import PeftModel

Tensors = dict[str, torch.Tensor]

ADAPTER_TASK_CONFIG = "task_config.json"  # as config.json, it would make the adapter look like a whole model
BASE_DIGEST = "base_model_digest"  # in that config
BASE_FOLDER = "folder_of_the_base"  # on an adapted model
LOADED_APART = "backbone_was_loaded_apart"  # on a model whose class has another name for it than its files


def is_peft(model: Module) -> TypeGuard["PeftModel"]:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def unwrap(model: Module) -> Module:
    """The model inside torch.compile and DistributedDataParallel."""
    while True:
        if private.COMPILED in dict(model.named_children()):
            model = model.get_submodule(private.COMPILED)
        elif isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        else:
            return model


def core(model: Module) -> Any:
    """The transformers model inside any wrapper, or else the model itself."""
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), unwrap(model))


def align(model: Module) -> None:
    """Copy weights out of the file that they are mapped from, where they sit at odd addresses.

    A CPU's matrix kernels round by the address, so a reloaded model would differ in the last digit.
    """
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and devices.is_cpu(weight.device) and weight.data_ptr() % 64:
            weight.data = weight.data.clone()


def reshard(model: Module) -> None:
    """FSDP keeps some gathered weights after a forward pass. They would hide the shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _live_tensors(model: Module) -> Tensors:
    reshard(model)
    state = unwrap(model).state_dict(keep_vars=True)
    return {name.replace(f"{private.COMPILED}.", ""): tensor for name, tensor in state.items()}


def shapes(model: Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in _live_tensors(model).items()}


def checksums(model: Module) -> dict[str, str]:
    """One for each weight that is on this rank as plain numbers. All ranks must call this."""
    sums = {}
    for name, weight in _live_tensors(model).items():
        whole = ranks.whole(weight.detach()) if isinstance(weight, torch.nn.Parameter) else None
        if type(whole) is torch.Tensor and not whole.is_meta:
            sums[name] = _checksum(whole)
    return sums


@torch.no_grad()
def share_buffers(model: Module) -> None:
    """Each rank has batch-norm statistics of its own. Give all of them rank 0's, which are the ones saved."""
    buffers = {id(buffer) for buffer in model.buffers()}
    saved = [tensor for tensor in _live_tensors(model).values() if id(tensor) in buffers]
    if saved and ranks.world_size() > 1:
        for buffer, first in zip(saved, ranks.broadcast([buffer.cpu() for buffer in saved], 0), strict=True):
            buffer.copy_(first)


@contextmanager
def cast_for_a_while(model: Module, dtype: torch.dtype) -> Iterator[None]:
    """The weights themselves wait on the CPU, so that a later save or training has all their bits."""
    tensors = {id(tensor): tensor for tensor in _live_tensors(model).values() if tensor.is_floating_point()}
    kept = {key: tensor.data.cpu() for key, tensor in tensors.items()}
    try:
        for tensor in tensors.values():
            tensor.data = tensor.data.to(dtype)
        yield
    finally:
        for key, tensor in tensors.items():
            tensor.data = kept[key].to(tensor.device)


def digest_of_files(folder: Path) -> str:
    """A digest of the weights in a model's folder, whatever their files, format, names and ties."""
    sums: set[str] = set()
    for path in list(folder.glob("model*.safetensors")) or folder.glob("pytorch_model*.bin"):
        sums |= {_checksum(one) for one in load_state_dict(str(path)).values() if one.is_floating_point()}
    return xxhash.xxh3_64_hexdigest(str(sorted(sums)).encode())


def _checksum(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def gather_weights(model: Module) -> Tensors:
    """All ranks must call this. Tied weights stay tied."""
    tensors = _live_tensors(model)
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    whole = {key: ranks.unsharded(tensor.detach()) for key, tensor in distinct.items()}
    return {name: whole[id(tensor)] for name, tensor in tensors.items()}


def save_weights(model: Module, weights: Tensors, folder: Path, original_names: bool) -> None:
    """A checkpoint keeps the names in memory, which a model's original format may not have."""
    model = unwrap(model)
    if is_peft(model):
        has_own_rows = getattr(model.active_peft_config, "trainable_token_indices", None)  # of the embedding
        embedding = False if has_own_rows else "auto"
        model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=embedding)
        (folder / "README.md").unlink(missing_ok=True)  # an empty template; the Trainer writes the card
        save_configs(core(model), folder, ADAPTER_TASK_CONFIG)
    elif isinstance(model, PreTrainedModel):
        _save_pretrained(model, folder, state_dict=dict(weights), save_original_format=original_names)
    else:
        copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
        safetensors.torch.save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def save_configs(model: PreTrainedModel, folder: Path, name: str = "config.json") -> None:
    model.config.architectures = [own_class(model).__name__]
    with remembered.own_settings(model):
        model.config.to_json_file(folder / name)
    _save_generation_config(model, folder)


def _save_generation_config(model: PreTrainedModel, folder: Path) -> None:
    if model.can_generate():  # its own save_pretrained refuses some settings that it has loaded
        model.generation_config.to_json_file(
            folder / "generation_config.json", keys_to_pop=["compile_config"]
        )


def empty_twin(model: Module) -> Any:
    """The model as its class and its configs make it, with no weights."""
    adapted, inner = unwrap(model), core(model)
    with torch.device("meta"), remembered.own_settings(inner):
        twin = own_class(inner)(copy.deepcopy(inner.config))
        if not is_peft(adapted):
            return twin
        from peft import get_peft_model

        return get_peft_model(twin, copy.deepcopy(adapted.active_peft_config), low_cpu_mem_usage=True)


def own_class(model: Module) -> Any:
    return next(
        kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule) and issubclass(kind, Module)
    )


def save_merged(model: Module, weights: Tensors, folder: Path) -> None:
    """Merge on a copy, so that the adapter can go on training."""
    twin, inner = empty_twin(model), core(model)
    # Tied layers get a copy each, as an adapter on one of them must not reach the other.
    twin.load_state_dict({name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}, assign=True)
    with warnings.catch_warnings(action="ignore"):  # about that
        merged: Any = twin.merge_and_unload()
    if getattr(inner.config, "tie_word_embeddings", False):
        head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
        is_tied = head is None or torch.equal(head.weight, embedding.weight)
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            merged.tie_weights()
    vars(merged.config).pop(BASE_DIGEST, None)
    if inner.can_generate():
        merged.generation_config = inner.generation_config
    _save_pretrained(merged, folder)


def _save_pretrained(model: PreTrainedModel, folder: Path, **options: Any) -> None:
    """Save on whichever rank calls this. Left to itself, transformers writes nothing but on rank 0."""
    with ExitStack() as stack:
        stack.enter_context(anatomy.replaced(model, lambda is_main_process: True, "should_save_on_this_rank"))
        stack.enter_context(remembered.own_settings(model))
        if model.can_generate():  # the real one follows
            stack.enter_context(anatomy.replaced(model, GenerationConfig(), "generation_config"))
        model.save_pretrained(folder, **options)
    _save_generation_config(model, folder)


@torch.no_grad()
def load_weights(model: Module, folder: Path) -> None:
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
    unsaved = private.weights_never_saved(core(model))
    missing = [name for name, tensor in tensors.items() if id(tensor) not in restored and name not in unsaved]
    if missing:
        raise UserError(
            f"{folder} lacks {len(missing)} of this model's tensors, such as {missing[0]}. "
            "To start from its weights, give it as --model_name_or_path."
        )


def gather_optimizer(optimizer: torch.optim.Optimizer) -> dict:
    """All ranks must call this. The result does not depend on how the model is sharded."""
    return private.tree_map(ranks.unsharded, optimizer.state_dict())


def load_optimizer(optimizer: torch.optim.Optimizer, path: Path) -> None:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value):
                state[name] = ranks.sharded_like(parameters[number], value)
    optimizer.load_state_dict(saved)
