"""What evaluation keeps of each batch, and how all ranks' records become one result in input order."""

import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .. import devices
from ..collate import IGNORE
from ..distributed import ranks
from ..errors import UserError

BATCHES_BETWEEN_GPU_WAITS = 64

Tree: TypeAlias = Any  # tensors or arrays, nested in tuples and dicts


class Record(NamedTuple):
    numbers: list[int]  # the batch's row numbers
    loss: torch.Tensor | float | None  # the mean over `targets`
    targets: float
    tokens: int
    shared: int  # of those, the ones that were taken from another row's prefix
    per_row: Tree  # each array has a line for each row


class Result(NamedTuple):
    rows: int
    loss: float | None
    tokens: int
    shared: int
    per_row: Tree


def _map_leaves(function: Callable, *trees: Tree) -> Tree:
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: _map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees) if isinstance(first, torch.Tensor | np.ndarray) else None


def to_host(tree: Tree) -> Tree:
    """Start copying off the device, without waiting. The copy also outlives CUDA graphs' buffers."""

    def copy(array: torch.Tensor | np.ndarray) -> torch.Tensor:
        tensor = torch.as_tensor(array).detach()
        dtype = torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
        return tensor.to("cpu", dtype, non_blocking=devices.is_gpu(tensor.device), copy=True)

    return _map_leaves(copy, tree)


class Store:
    """One rank's records, pickled into one buffer.

    Small tensors kept from each batch would pin down the freed memory around them, and the process
    would grow with the number of rows.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffer = io.BytesIO()
        self.arriving: list[Record] = []

    def add(self, record: Record) -> None:
        self.arriving.append(record)
        if len(self.arriving) >= (BATCHES_BETWEEN_GPU_WAITS if devices.is_gpu(self.device) else 1):
            self.flush()

    def flush(self) -> None:
        if self.arriving and devices.is_gpu(self.device):
            devices.gpu().synchronize(self.device)
        for record in self.arriving:
            loss = None if record.loss is None else float(record.loss)
            per_row = _map_leaves(torch.Tensor.numpy, record.per_row)
            pickle.dump(record._replace(loss=loss, per_row=per_row), self.buffer)
        self.arriving.clear()


def _unpickled(data: bytes) -> Iterator[Record]:
    buffer = io.BytesIO(data)
    while buffer.tell() < len(data):
        yield pickle.load(buffer)


def merge(mine: Store, rows: int, digest: str) -> Result:
    """Gather every rank's records, once. Each rank gets the same result, to the last bit."""
    mine.flush()
    shares = ranks.gather((digest, mine.buffer.getvalue()))
    ranks.require_same([digest for digest, _ in shares], "evaluation data")
    records = [record for _, share in shares for record in _unpickled(share)]
    if not records:
        raise UserError("The evaluation data has no rows.")
    if sorted(number for record in records for number in record.numbers) != list(range(rows)):
        raise RuntimeError(f"Evaluation did not return each of its {rows} rows exactly once.")

    def in_input_order(*arrays: np.ndarray) -> np.ndarray:
        if any(a.shape[:1] != (len(r.numbers),) for a, r in zip(arrays, records, strict=True)):
            raise UserError(
                "Each output of prediction_step needs one line for each row of the batch. "
                "Drop the others with preprocess_logits_for_metrics or ignore_keys."
            )
        widest = np.max([array.shape for array in arrays], axis=0)[1:]
        whole = np.full((rows, *widest), IGNORE if arrays[0].dtype.kind in "if" else 0, arrays[0].dtype)
        for array, record in zip(arrays, records, strict=True):
            place: tuple = (record.numbers, *(slice(width) for width in array.shape[1:]))
            whole[place] = array
        return whole

    per_row = _map_leaves(in_input_order, *(record.per_row for record in records))
    tokens, shared = sum(record.tokens for record in records), sum(record.shared for record in records)
    return Result(rows, _mean_loss(records), tokens, shared, per_row)


def _mean_loss(records: list[Record]) -> float | None:
    scored = [(one.loss, one.targets) for one in records if one.loss is not None and one.targets]
    if not scored:
        return None
    # fsum is exact, so the order in which ranks return their batches leaves no trace.
    return math.fsum(loss * targets for loss, targets in scored) / math.fsum(targets for _, targets in scored)
