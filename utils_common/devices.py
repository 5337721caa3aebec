"""The kind of device that a run is on, and what torch must be told about a GPU. No other file asks."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

GPU = "cuda"  # ROCm's cards go by this name too


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def gpu() -> Any:
    """torch's functions for GPUs."""
    return getattr(torch, GPU)


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Start a copy onto the device. The host does not wait for a GPU's."""
    return tensor.to(device, non_blocking=is_gpu(device))


def describe(device: torch.device) -> str:
    if is_gpu(device):
        return gpu().get_device_name(device)
    return f"{device.type} ({torch.get_num_threads()} threads)"


def peak_memory_mb(device: torch.device) -> float:
    if is_gpu(device):
        return gpu().max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if os.uname().sysname == "Darwin" else 2**10)


def has_flash_attention(device: torch.device) -> bool:
    return is_gpu(device) and gpu().get_device_capability(device) >= (8, 0)


def configure(device: torch.device, tf32: bool | None) -> None:
    """Set torch's global switches for a run on `device`."""
    if not is_gpu(device):
        return
    # cuDNN's attention plans anew for each shape, and our batches keep changing theirs.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if tf32 is not None:
        # transformers sets only torch's new switch. The compiler fails if the old ones differ from it.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute with all the bits that the weights have: no autocast, and no TF32."""
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv] if is_gpu(device) else []  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
