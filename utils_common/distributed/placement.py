"""Which device a rank gets, checked before the libraries find out the hard way."""

import os
import socket

import torch

from .. import devices
from ..errors import UserError
from . import ranks


def must_use_cpu() -> bool:
    """accelerate forms one job on CPUs only when told to use them."""
    if devices.gpu().is_available():
        return False
    other = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if other is not None and ranks.launched():
        raise UserError(
            f"This machine has an accelerator of the kind {other.type}, and a job of several processes runs "
            "only on CUDA GPUs or on CPUs. Launch with plain python to use it, or add --use_cpu."
        )
    return other is None


def check_gpus(shards: bool = False) -> None:
    """NCCL needs a card for each rank. Over gloo, ranks may share one, but cannot shard a model."""
    count, is_nccl = devices.gpu().device_count(), ranks.backend_for(torch.device(devices.GPU)) == "nccl"
    if shards and not is_nccl:  # it ends in a segmentation fault
        raise UserError("On GPUs, --fsdp needs NCCL, and a card for each process. Drop --ddp_backend gloo.")
    if ranks.local_rank() >= count:
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is told to use the card of that number
    # A scheduler may show each rank a single card, and a different one.
    node = socket.gethostname(), ranks.rank() - ranks.local_rank()
    cards = ranks.gather((node, os.getenv("CUDA_VISIBLE_DEVICES"), ranks.local_rank() % count))
    if len(set(cards)) < len(cards) and is_nccl:
        raise UserError(
            f"There are more processes than GPUs: {len(cards)} for {len(set(cards))}. Lower "
            "--nproc_per_node, let them share a card with --ddp_backend gloo, or add --use_cpu."
        )
