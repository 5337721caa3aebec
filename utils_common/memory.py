"""Running short of memory, and out of it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .errors import UserError

M_MMAP_THRESHOLD = -3  # in malloc.h
FOR_THE_WEIGHTS = "--use_peft with --bf16, --load_in_4bit, --fsdp or --pure_bf16"
FOR_TRAINING = (
    "Lower --per_device_train_batch_size and raise --gradient_accumulation_steps, which trains the same "
    f"model, add --gradient_checkpointing, or take shorter rows. Or try {FOR_THE_WEIGHTS}."
)
FOR_EVALUATION = "Lower --per_device_eval_batch_size, or take shorter rows."


@contextmanager
def explained(where: str, advice: str = f"Try {FOR_THE_WEIGHTS}.") -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_out = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_out and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"Out of memory {where}. {advice}") from None


def give_back_freed_blocks() -> None:
    """Let glibc return each large block to the system. Its heap would keep twice a model's size in holes."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
