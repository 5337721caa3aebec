"""A pretend GPU for the tests and the benchmark: torch's spare device type, with its numbers in CPU memory.

It has the habits of CUDA that break or slow a program:

- an operator refuses tensors of two devices, and a tensor refuses `.numpy()`;
- a non-blocking copy to the host holds rubbish until the host next waits;
- autocast follows CUDA's lists, and TF32 rounds the inputs of matrix products;
- transformers looks for its kernels on the Hub.

`USAGE` counts launches and waits. They say nothing about time. There is one process, no compiler, no pinned
memory and no dropout inside attention. Call `install()` in a new process, before the arguments are made.
"""

import os
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

KIND = "pretend"
aten = torch.ops.aten
AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their result, or its size, before it can go on.
BLOCKING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
NO_KERNEL = re.compile(r"(new_)?empty.*|is_.*|_local_scalar_dense")
PRODUCTS = {"mm", "addmm", "bmm"}


@dataclass
class Usage:
    launches: Counter[str] = field(default_factory=Counter)  # by operator; a view is none
    waits: Counter[str] = field(default_factory=Counter)  # by the line that made the host wait
    product_types: Counter[torch.dtype] = field(default_factory=Counter)
    quadratic_attention: int = 0  # calls that no fused kernel would take
    cudnn_plans: set[tuple] = field(default_factory=set)  # one for each shape that cuDNN's attention got


USAGE = Usage()
_arriving: list[tuple[Tensor, Tensor]] = []  # host tensors, each with what a copy will put there
_registered: list[torch.library.Library] = []  # torch forgets a library's kernels when it is collected


def _wait(*_: object) -> None:
    stack = traceback.extract_stack(limit=25)
    caller = next((at for at in stack[::-1] if not re.search("/torch/|pretend_gpu", at.filename)), stack[0])
    USAGE.waits[f"{Path(caller.filename).name}:{caller.lineno}"] += 1
    with torch._C._DisableTorchDispatch():
        while _arriving:
            target, numbers = _arriving.pop()
            target.detach().copy_(numbers)


def _is_here(tensor: Tensor) -> bool:
    return tensor.device.type == KIND


def _leaves(values: Iterable) -> list:
    """An operator's arguments, with those in its lists. torch's general trees are slow for this."""
    return [leaf for one in values for leaf in (one if isinstance(one, list | tuple) else (one,))]


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """An operator's arguments or its result, with each tensor changed."""
    if isinstance(value, dict):
        return {name: _mapped(change, one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, one) for one in value])
    return change(value) if isinstance(value, Tensor) else value


def _relabelled(tensor: Tensor) -> Tensor:
    """A host tensor as one of the device, or the other way round. The two share their memory."""
    if _is_here(tensor):
        twin = torch.empty(0, dtype=tensor.dtype)
    else:
        twin = torch._C._acc.create_empty_tensor((0,), tensor.dtype)  # type: ignore[attr-defined]
    source = tensor.untyped_storage()
    memory: Any = torch._C._construct_storage_from_data_pointer(
        source.data_ptr(), twin.device, source.nbytes()
    )
    memory.keeps_alive = source
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(AS_ON_CPU, twin, memory, *layout)


def _check_devices(name: str, arguments: tuple, tensors: list[Tensor]) -> None:
    indices = [index for index in arguments[1] if index is not None] if name in TAKE_HOST_INDICES else []
    if any(index.is_cpu or index.dtype == torch.bool for index in indices):
        _wait()
    operands = [tensor for tensor in tensors if not any(tensor is index for index in indices)]
    on_host = [tensor for tensor in operands if tensor.is_cpu and tensor.ndim]  # a scalar may stay there
    if on_host or (operands[0].is_cpu and (indices or name.endswith("_"))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {KIND} and cpu")


def _as_tf32(matrix: Tensor) -> Tensor:
    """Of float32's 23 bits of fraction, 13 are rounded away."""
    return ((matrix.contiguous().view(torch.int32) + (1 << 12)) >> 13 << 13).view(torch.float32)


def _compute(op: Any, name: str, arguments: tuple, keywords: dict, result_is_here: bool) -> Any:
    given: dict[Tensor, Tensor] = {}  # by its twin on the host, as an operator may return an argument

    def to_host(tensor: Tensor) -> Tensor:
        twin = _relabelled(tensor) if _is_here(tensor) else tensor
        given[twin] = tensor
        return twin

    twins, keywords = _mapped(to_host, (arguments, keywords))
    keywords |= {"device": torch.device("cpu")} if keywords.get("device") else {}
    if name in PRODUCTS:
        USAGE.product_types[twins[-1].dtype] += 1
        if twins[-1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            twins = (*twins[:-2], *map(_as_tf32, twins[-2:]))
    if name == "histc":  # only CUDA's counts whole numbers
        twins = (twins[0].float(), *twins[1:])
    with torch._C._DisableTorchDispatch():
        result = op(*twins, **keywords)
    if not result_is_here:
        return result
    return _mapped(lambda made: given[made] if made in given else _relabelled(made), result)


def _run(op: Any, *arguments: Any, **keywords: Any) -> Any:
    """One operator, on whichever device its arguments say."""
    name, asked = op.overloadpacket.__name__, keywords.get("device")
    tensors = [leaf for leaf in _leaves([*arguments, *keywords.values()]) if isinstance(leaf, Tensor)]
    starts_here = any(map(_is_here, tensors))
    ends_here = starts_here if asked is None else asked.type == KIND
    if not (starts_here or ends_here):
        return op(*arguments, **keywords)
    if name == "resize_":
        room = _relabelled(torch.empty(arguments[1], dtype=tensors[0].dtype))
        return aten.set_.source_Tensor.redispatch(AS_ON_CPU, tensors[0], room)
    if op.is_view or torch.Tag.inplace_view in op.tags or name in ("_unsafe_view", "set_", "is_set_to"):
        return op.redispatch(AS_ON_CPU, *arguments, **keywords)

    if starts_here and name not in COPIES:
        _check_devices(name, arguments, tensors)
    crosses = name in COPIES and len({ends_here, *map(_is_here, tensors)}) == 2
    is_queued = keywords.get("non_blocking") or arguments[-1] is True if crosses else False
    if name in BLOCKING or (crosses and not is_queued):
        _wait()
    if not NO_KERNEL.fullmatch(name):
        USAGE.launches[name] += 1
    result = _compute(op, name, arguments, keywords, ends_here)
    if is_queued and result.is_cpu:
        _arriving.append((result, result.clone()))
        result.untyped_storage().fill_(0xFF)  # NaN, or -1
    return result


class _Dispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return _run(op, *args, **kwargs or {})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A single launch. It notes which of CUDA's kernels would have had the call."""
    if query.dtype == torch.float32:
        USAGE.quadratic_attention += key.shape[1] < query.shape[1]
    elif torch.backends.cuda.cudnn_sdp_enabled():
        USAGE.cudnn_plans.add((query.shape, key.shape))
    if attn_mask is not None and not attn_mask.is_floating_point():
        attn_mask = query.new_zeros(()).where(attn_mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def _autocast(op: Any, rule: str, *arguments: Any, **keywords: Any) -> Any:
    def is_cast(leaf: object) -> bool:
        kinds = (torch.float32, torch.float16, torch.bfloat16)
        return isinstance(leaf, Tensor) and _is_here(leaf) and leaf.dtype in kinds

    leaves = _leaves([*arguments, *keywords.values()])
    is_all_half = all(leaf.itemsize == 2 for leaf in filter(is_cast, leaves))
    is_low = rule == "LOWER_PRECISION_FP" or (rule == "PROMOTE" and is_all_half)
    dtype = torch.get_autocast_dtype(KIND) if is_low else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):  # type: ignore[attr-defined]
        if not any(isinstance(leaf, torch.dtype) for leaf in leaves):  # the caller has not named a type
            given = arguments, keywords
            arguments, keywords = _mapped(lambda leaf: leaf.to(dtype) if is_cast(leaf) else leaf, given)
        return op(*arguments, **keywords)


def _register_autocast(kernels: torch.library.Library) -> None:
    """CUDA's lists are macros in a header that comes with torch."""
    header = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"
    macros = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", header.read_text()))
    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        for entry in re.findall(r"_\((.+?)\)", macros[rule]):
            name, _, overload = entry.partition(", ")
            op = getattr(getattr(aten, name), overload or "default")
            kernels.impl(op, partial(_autocast, op, rule), "AutocastPrivateUse1")


def _register_kernels() -> None:
    everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _registered.extend([everything, kernels])
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _register_autocast(kernels)
    kernels.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    # torch calls these with dispatch modes off: inside other views, `torch.tensor` and `torch.save`.
    views = (aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default)
    memory = (aten.empty.memory_format, aten.empty_strided.default, aten.set_.source_Storage)
    for op in (*views, *memory, aten.set_.source_Storage_storage_offset):
        kernels.impl(op, partial(_run, op), "PrivateUse1")

    def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
        return _run(aten.copy_.default, target, source, non_blocking)

    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    # As with CUDA, a Parameter stays the same object when its data moves.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)


def _constant(value: object) -> Callable:
    return lambda *_, **__: value


def install() -> None:
    """Make it the accelerator of this process, for torch, accelerate, transformers and everyrank."""
    from transformers import training_args
    from transformers.integrations import hub_kernels

    from utils_common import devices

    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("manual_seed_all", "set_rng_state", "set_device", "empty_cache"), None),
        **dict.fromkeys(("current_device", "max_memory_allocated", "_is_in_bad_fork"), 0),
        "device_count": 1,
        "device": nullcontext(),
        "get_rng_state": torch.zeros(0),  # its random numbers are the CPU's
        "get_amp_supported_dtype": [torch.float16, torch.bfloat16],
        "get_device_capability": (8, 0),
        "get_device_name": "pretend GPU",
    }
    module = SimpleNamespace(synchronize=_wait, **{name: _constant(value) for name, value in answers.items()})
    backend_registration._setup_privateuseone_for_python_backend(KIND, module)
    _register_kernels()
    _Dispatcher().__enter__()
    torch.autograd.set_multithreading_enabled(False)  # the mode belongs to this thread

    devices.GPU, os.environ["ACCELERATE_TORCH_DEVICE"] = KIND, f"{KIND}:0"
    for owner, name, stand_in in (
        (Tensor, "pin_memory", lambda tensor: tensor),
        (torch.accelerator, "empty_cache", module.empty_cache),
        (torch.cuda, "get_device_capability", module.get_device_capability),
        (training_args, "is_torch_bf16_gpu_available", _constant(True)),
        (training_args, "is_torch_tf32_available", _constant(True)),
        (hub_kernels, "get_device_type", lambda device: "cuda" if device.type == KIND else device.type),
    ):
        setattr(owner, name, stand_in)
