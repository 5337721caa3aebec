"""--load_in_4bit: a frozen base in bitsandbytes' NF4, as in QLoRA."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from . import anatomy
from .errors import UserError

TRANSPOSED = "is_transposed"  # on a weight that GPT-2's files have the other way round


def loading_options(
    auto_class: Any, config: PreTrainedConfig, dtype: Any, device: torch.device, **own: Any
) -> dict:
    """What `from_pretrained` takes. The head stays as it is, since it may be trained."""
    if not find_spec("bitsandbytes"):
        raise UserError("--load_in_4bit needs the bitsandbytes package: pip install bitsandbytes")
    with torch.device("meta"):
        config = copy.deepcopy(config)
        skeleton = (
            auto_class.from_config(config, **own)
            if hasattr(auto_class, "from_config")
            else auto_class(config)
        )
    poolers = [name for name, _ in skeleton.named_modules() if name.endswith("pooler")]  # they may be new
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=(config.dtype or torch.float32) if dtype == "auto" else dtype,
        llm_int8_skip_modules=[
            *anatomy.head_names(skeleton),
            *poolers,
            *sorted(anatomy.bypassed_layers(skeleton)),
        ],
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def keep_layout(model: torch.nn.Module) -> None:
    """Note how each weight lies, and keep it so. Some CPUs would repack it, and could then not train."""
    for part in model.modules():
        if hasattr(part, "support_avx512bf16_for_cpu"):
            vars(part)["support_avx512bf16_for_cpu"] = False
            vars(part.weight)[TRANSPOSED] = getattr(part, "source_cls", None) is Conv1D


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    shape = tuple((getattr(tensor, "quant_state", None) or tensor).shape)
    return shape[::-1] if getattr(tensor, TRANSPOSED, False) else shape


def dequantized(tensor: Any) -> Tensor:
    """The values that a weight stands for."""
    if getattr(tensor, "quant_state", None) is None:
        return tensor
    from bitsandbytes.functional import dequantize_4bit

    values = dequantize_4bit(tensor.data, tensor.quant_state)
    return values.T if getattr(tensor, TRANSPOSED, False) else values
