"""Tensors that wait on a disk, so that saving a model takes no memory for a second one."""

import tempfile
from pathlib import Path

import torch

from . import files

SMALLEST = 1 << 18  # bytes; less is not worth a file


def spilled(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """A copy on the CPU that is mapped from a nameless file, which goes when the copy does."""
    tensor = tensor.detach().cpu().contiguous()
    if tensor.nbytes < SMALLEST:
        return tensor
    with (
        files.writing(folder),
        files.staging(folder) as stage,
        tempfile.NamedTemporaryFile(dir=stage) as file,
    ):
        file.write(tensor.view(-1).view(torch.uint8).numpy().data)  # a full disk shows here, and not in a map
        file.flush()
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
