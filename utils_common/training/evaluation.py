"""Evaluation: shard the rows, reduce each batch, gather once, and score on every rank."""

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from transformers import EvalPrediction

from .. import console
from ..batching.loaders import EvalLoader
from ..batching.maker import Batch
from ..collate import count_tokens
from ..distributed import ranks
from ..distributed.signals import Interrupted, StopRequest
from . import records
from .passes import Passes

T = TypeVar("T")
Stop = StopRequest | None


@torch.no_grad()
def run(
    loader: EvalLoader, passes: Passes, predict: Callable, count_targets: Callable, phase: str, stop: Stop
) -> records.Result:
    """Give each rank all rows' records. `predict` turns a batch into its loss and each row's values."""

    def record(batch: Batch) -> records.Record:  # nothing that the model returned outlives this call
        with passes.running(batch, is_training=False) as inputs:
            loss, per_row = records.to_host(predict(inputs))
        targets, tokens = count_targets(batch.inputs), count_tokens(batch.inputs)
        return records.Record(batch.numbers, loss, targets, tokens, passes.shared, per_row)

    progress, mine = console.Progress(loader.args, phase, "inputs", loader.size), records.Store(passes.device)
    for batch in until_stopped(loader.batches(), stop):
        made = record(batch)
        if not batch.is_filler:
            mine.add(made)
        progress.advance(len(batch.numbers) * ranks.world_size())
    progress.close()
    return records.merge(mine, loader.rows_read, loader.digest)


def until_stopped(batches: Iterator[T], stop: Stop) -> Iterator[T]:
    """Yield the batches, but raise `Interrupted` on all ranks once one of them has had a signal."""
    if stop is None:
        yield from batches
        return
    for batch in chain(batches, [None]):
        numbers, ends = zip(*ranks.gather((stop.signal, batch is None)), strict=True)
        ranks.require_same(ends, "evaluation data")
        if batch is None:
            return
        if any(numbers):
            raise Interrupted(max(numbers))
        yield batch


def score(compute_metrics: Callable[[EvalPrediction], dict], result: EvalPrediction) -> dict[str, float]:
    # `evaluate` modules share a cache file unless they were told to stay in memory.
    with ranks.one_at_a_time() if "evaluate" in sys.modules else ranks.together():
        metrics = compute_metrics(result)
    arrays = np.ndarray | np.generic | torch.Tensor
    metrics = {key: value.tolist() if isinstance(value, arrays) else value for key, value in metrics.items()}
    return ranks.gather(metrics)[0]  # a metric may be random, and ranks must not disagree
