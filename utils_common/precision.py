"""One rule for types: trained weights are float32, and under mixed precision an adapter's base is half."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import anatomy, private
from .arguments import TrainingArguments

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
OF_THE_ADAPTER = ("lora_", "modules_to_save", "original_module", "trainable_tokens_delta")  # in names
PENDING = "type_once_sharded"  # on a model that is still mapped from its files, in their type


def type_to_load(asked: Any, args: TrainingArguments | None, has_adapter: bool, will_train: bool) -> Any:
    """The type of a model's own weights, given --dtype. It may be `auto`."""
    asked = getattr(torch, asked) if isinstance(asked, str) and asked != "auto" else asked
    if args is None:
        return asked
    if args.pure_bf16:
        return torch.bfloat16
    if has_adapter:
        return HALVES.get(args.mixed_precision, asked) if asked == torch.float32 else asked
    return torch.float32 if will_train else asked


def remember_trained_type(args: TrainingArguments) -> None:
    """A whole model's folder is scored in the type that it was trained in, whatever --dtype was."""
    args.provenance.saved.pop("dtype", None)
    if args.pure_bf16:
        args.provenance.saved["dtype"] = "bfloat16"


def is_of_adapter(name: str) -> bool:
    return any(word in name for word in OF_THE_ADAPTER)


def widen(weights: Iterable[Tensor]) -> bool:
    """Make float32 of those in half precision. Returns whether any was."""
    narrow = [weight for weight in weights if weight.is_floating_point() and weight.dtype.itemsize < 4]
    for weight in narrow:
        weight.data = weight.data.float()
    return bool(narrow)


def draw_in_float32(model: PreTrainedModel, new_weights: list[str], seed: int) -> None:
    """Draw the new weights as a float32 model would, so that the files' type leaves no trace in them."""
    if model.dtype != torch.float32 and new_weights:
        transformers.set_seed(seed)
        for name, part in model.named_modules():
            if (own := dict(part.named_parameters(name, recurse=False))) and own.keys() <= set(new_weights):
                widen(own.values())
                private.initialize(model, part)


def keep_small_updates(model: nn.Module, args: TrainingArguments) -> bool:
    """Make a model's trained weights float32, however it was loaded. Returns whether any was not."""
    if args.pure_bf16 or pending_types(model):
        return False
    was_narrow = widen(weight for weight in model.parameters() if weight.requires_grad)
    if was_narrow and args.mixed_precision == "no":  # only autocast can mix types
        widen(model.parameters())
    return was_narrow


def postpone(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Leave the weights mapped from their files until `settle`, but for a head that an adapter may copy."""
    vars(model)[PENDING] = dtype
    for head in () if model.can_generate() else anatomy.head_names(model):
        model.get_submodule(head).to(dtype)


def pending_types(model: nn.Module) -> dict[int, torch.dtype]:
    """By a weight's id, the type that it gets once it is sharded. No rank has room to convert them all."""
    dtype = next((vars(part)[PENDING] for part in model.modules() if PENDING in vars(part)), None)
    own = (
        one for name, one in model.named_parameters() if one.is_floating_point() and not is_of_adapter(name)
    )
    return {} if dtype is None else {id(weight): dtype for weight in own}


def settle(model: nn.Module) -> None:
    """Give the weights, or their shards, the types that are pending."""
    if not (types := pending_types(model)):
        return

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(types.get(id(tensor), tensor.dtype))

    private.convert_weights(model, convert)
    for part in model.modules():
        vars(part).pop(PENDING, None)
