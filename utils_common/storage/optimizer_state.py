"""Saving and restoring an optimiser, so that any number of ranks can go on with it, with or without FSDP.

Under FSDP each rank writes its own shards, with torch.distributed.checkpoint, and optimizer.pt has the rest.
"""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import private
from ..distributed import ranks
from .checkpoints import OPTIMIZER
from .spill import spilled

SHARDS = "optimizer"  # a folder in a checkpoint
IN_SHARDS = "in the shards"  # stands for a tensor in optimizer.pt


def _weights_of(optimizer: torch.optim.Optimizer) -> list:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@contextmanager
def _library() -> Iterator[Any]:
    """It wraps each rank's failure, such as a full disk, in an exception of its own."""
    from torch.distributed import checkpoint

    try:
        with warnings.catch_warnings(action="ignore"):  # that it reads with no other rank
            yield checkpoint
    except checkpoint.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise (
            cause if isinstance(cause, OSError) else OSError(errno.EIO, "a rank failed on its shards")
        ) from None


def save(optimizer: torch.optim.Optimizer, shared: Path | None, scratch: Path | None) -> dict:
    """Write the shards if all ranks see a `shared` folder, and return what is left for optimizer.pt.

    All ranks must call this. That rest is whole on a rank that has a `scratch` folder to hold it.
    """
    saved, weights, shards = optimizer.state_dict(), _weights_of(optimizer), {}
    saved["state"] = {number: dict(state) for number, state in saved["state"].items()}
    for number, state in saved["state"].items() if shared else ():
        for name, value in state.items():
            if ranks.is_sharded(value) and value.shape == weights[number].shape:
                shards[f"{number}.{name}"], state[name] = value, IN_SHARDS
    if shared and shards:
        with _library() as library:
            library.save(shards, checkpoint_id=shared / SHARDS, process_group=ranks.object_group())

    def gathered(value: Any) -> Any:
        if not ranks.is_sharded(value):
            return value
        whole = ranks.whole(value)
        return scratch and spilled(whole, scratch)

    return private.tree_map(gathered, saved)


def load(optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """Each rank reads only its own part."""
    saved = torch.load(folder / OPTIMIZER, map_location="cpu", weights_only=True, mmap=True)
    weights, shards = _weights_of(optimizer), {}
    for number, state in saved["state"].items():
        for name, value in state.items():
            if torch.is_tensor(value):
                state[name] = ranks.sharded_like(weights[number], value).clone()
            elif isinstance(value, str) and value == IN_SHARDS:
                state[name] = shards[f"{number}.{name}"] = torch.empty_like(weights[number])
    if shards:
        with _library() as library:
            library.load(shards, checkpoint_id=folder / SHARDS, no_dist=True)
    optimizer.load_state_dict(saved)
