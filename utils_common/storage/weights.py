"""Saving and restoring weights, alike for plain, compiled, LoRA and FSDP models."""

import copy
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

from .. import anatomy, devices, precision, private, quantization, remembered
from ..distributed import ranks
from ..errors import UserError
from .spill import spilled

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
    """Copy float32 weights out of the file that they are mapped from, where they sit at odd addresses.

    A CPU's matrix kernels round by the address, so a reloaded model would differ in the last digit.
    """
    for weight in model.parameters():
        is_plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
        if is_plain and devices.is_cpu(weight.device) and weight.data_ptr() % 64:
            weight.data = weight.data.clone()


def reshard(model: Module) -> None:
    """FSDP keeps some gathered weights after a forward pass. They would hide the shards."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _live_tensors(model: Module) -> Tensors:
    reshard(model)
    state = unwrap(model).state_dict(keep_vars=True)
    names = (name for name in state if ".weight." not in name)  # those are the scales of a weight in 4 bits
    return {name.replace(f"{private.COMPILED}.", ""): state[name] for name in names}


def shapes(model: Module) -> dict[str, tuple[int, ...]]:
    return {name: quantization.shape_of(tensor) for name, tensor in _live_tensors(model).items()}


def checksums(model: Module) -> dict[str, str]:
    """One for each weight that is on this rank as plain numbers. All ranks must call this."""
    sums, types = {}, precision.pending_types(model)
    for name, weight in _live_tensors(model).items():
        whole = ranks.whole(weight.detach()) if isinstance(weight, torch.nn.Parameter) else None
        if type(whole) is torch.Tensor and not whole.is_meta:
            sums[name] = _checksum(whole.to(types.get(id(weight), whole.dtype)))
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


@contextmanager
def making_room(model: Module, scratch: Path) -> Iterator[None]:
    """Put weights in 4 bits onto a disk for a while. A second such model cannot be mapped from its files."""
    with ExitStack() as back:
        for weight in (one for one in model.parameters() if hasattr(one, "quant_state")):
            back.callback(
                lambda one, device: setattr(one, "data", one.data.to(device)), weight, weight.device
            )
            weight.data = spilled(weight.data, scratch)
        yield


def digest_of_files(folder: Path) -> str:
    """A digest of the weights in a model's folder, whatever their files, format, names and ties."""
    sums: set[str] = set()
    for path in list(folder.glob("model*.safetensors")) or folder.glob("pytorch_model*.bin"):
        sums |= {_checksum(one) for one in load_state_dict(str(path)).values() if one.is_floating_point()}
    return xxhash.xxh3_64_hexdigest(str(sorted(sums)).encode())


def _checksum(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def gather_weights(
    model: Module, scratch: Path | None, dtype: torch.dtype | None = None, with_base: bool = False
) -> Tensors:
    """The weights to save, whole and in `dtype`, on a rank with a `scratch` folder. All ranks call this.

    What has to be copied waits on that disk. Tied weights stay tied. Only a merge needs the base.
    """

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        if scratch is None:  # this rank only sends its shard
            return ranks.whole(tensor.detach()).new_empty(0) if ranks.is_sharded(tensor) else tensor.detach()
        full = ranks.whole(quantization.dequantized(tensor).detach())
        full = full.to(dtype) if dtype and isinstance(tensor, torch.nn.Parameter) else full
        is_a_copy = ranks.is_sharded(tensor) or full.data_ptr() != tensor.data_ptr()
        return spilled(full, scratch) if is_a_copy else full

    tensors, unsaved = _live_tensors(model), set() if with_base else _unsaved_base(model)
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    whole = {key: tensor if key in unsaved else gathered(tensor) for key, tensor in distinct.items()}
    return {name: whole[id(tensor)] for name, tensor in tensors.items()}


def _unsaved_base(model: Module) -> set[int]:
    """The ids of the weights that peft omits. It saves an embedding that is adapted, or may differ."""
    if not is_peft(adapted := unwrap(model)):
        return set()
    inner = core(model)
    layers = filter(None, (inner.get_input_embeddings(), inner.get_output_embeddings()))
    layers_saved = [one for one in layers if hasattr(one, "base_layer") or BASE_FOLDER not in vars(inner)]
    saved = {id(weight) for layer in layers_saved for weight in layer.parameters()}
    named = adapted.named_parameters()
    frozen = {id(one) for name, one in named if not one.requires_grad and not precision.is_of_adapter(name)}
    return frozen - saved


def save_weights(
    model: Module, weights: Tensors, folder: Path, original_names: bool, dtype: torch.dtype | None = None
) -> None:
    """A checkpoint keeps the names in memory, which a model's original format may not have."""
    model = unwrap(model)
    if is_peft(model):
        has_own_rows = getattr(model.active_peft_config, "trainable_token_indices", None)  # of the embedding
        embedding = False if has_own_rows else "auto"
        model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=embedding)
        (folder / "README.md").unlink(missing_ok=True)  # an empty template; the Trainer writes the card
        save_configs(core(model), folder, ADAPTER_TASK_CONFIG)
    elif isinstance(model, PreTrainedModel):
        save_whole(model, folder, dtype, state_dict=dict(weights), save_original_format=original_names)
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

        twin.name_or_path = inner.name_or_path
        return get_peft_model(twin, copy.deepcopy(adapted.active_peft_config), low_cpu_mem_usage=True)


def own_class(model: Module) -> Any:
    return next(
        kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule) and issubclass(kind, Module)
    )


def save_whole(
    model: PreTrainedModel, folder: Path, dtype: torch.dtype | None = None, **options: Any
) -> None:
    """Save on whichever rank calls this. Left to itself, transformers writes nothing but on rank 0."""
    with ExitStack() as stack:
        stack.enter_context(anatomy.replaced(model, lambda is_main_process: True, "should_save_on_this_rank"))
        stack.enter_context(remembered.own_settings(model))
        if model.can_generate():  # the real one follows
            stack.enter_context(anatomy.replaced(model, GenerationConfig(), "generation_config"))
        model.save_pretrained(folder, **options)
        if dtype not in (None, model.dtype):  # transformers writes the type that is in memory
            with anatomy.replaced(model.config, dtype, "dtype"):
                model.config.save_pretrained(folder)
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
