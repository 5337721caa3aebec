"""One rule for types: trained weights are float32, and under mixed precision an adapter's base is half."""

from typing import Any

import torch
from torch import Tensor, nn

from . import private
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


def is_of_adapter(name: str) -> bool:
    return any(word in name for word in OF_THE_ADAPTER)


def widen(weights: Any) -> None:
    for weight in weights:
        if weight.is_floating_point() and weight.dtype.itemsize < 4:
            weight.data = weight.data.float()


def keep_small_updates(model: nn.Module, args: TrainingArguments) -> bool:
    """Make a model's trained weights float32, however it was loaded. Returns whether any was not."""
    narrow = [one for one in model.parameters() if one.requires_grad and one.dtype in HALVES.values()]
    if not narrow or args.pure_bf16 or pending_types(model):
        return False
    widen(model.parameters() if args.mixed_precision == "no" else narrow)  # only autocast can mix types
    return True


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
