"""The batch plan. It follows from lengths, seeds and sizes alone, so every rank computes the same one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Lengths = Sequence[int] | np.ndarray


FLAT_PADDING_COST = 0.1  # of a real token's
GRAPH_WIDTHS = 4  # the shapes that get a CUDA graph, in training and again in evaluation
LIKE_LENGTH = 0.2  # the share of its first row's work that a row which joins a batch may waste


@dataclass(frozen=True)
class PassCosts:
    """Which sizes of a pass through the model suit a device, in tokens."""

    pass_cost: float  # the fixed cost of one more training pass
    busy_tokens: int = 0  # an evaluation batch of this size keeps the device busy
    max_tokens: float = float("inf")  # larger passes take more memory and are no faster
    is_flat: bool = False  # then only attention sees the padding

    @property
    def padding_cost(self) -> float:
        return FLAT_PADDING_COST if self.is_flat else 1

    def tokens(self, widths: np.ndarray) -> np.ndarray:
        """For each number of these falling rows, the work of a pass that holds them."""
        real = widths.cumsum()
        return real + self.padding_cost * (np.arange(1, len(widths) + 1) * widths[0] - real)

    def rows_that_fit(self, widths: np.ndarray, tokens: float | None = None) -> int:
        return max(1, int((self.tokens(widths) <= (tokens or self.max_tokens)).sum()))


CPU = PassCosts(pass_cost=64, busy_tokens=1024, max_tokens=1024)
GPU = PassCosts(pass_cost=8192, busy_tokens=4096)  # a smaller training pass would not fill the device
WHOLE_BATCHES = PassCosts(pass_cost=1e12)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def longest_first(lengths: Lengths) -> list[int]:
    return np.argsort(-np.asarray(lengths), kind="stable").tolist()


def split_step(lengths: Lengths, world_size: int, max_rows: int, costs: PassCosts | None) -> list[list[int]]:
    """Cut a step's rows into passes. In each pass, rank r takes `positions[r::world_size]`.

    With no `costs`, the rows keep their order, and passes are as large as `max_rows` allows.
    """
    if costs is None:
        return list(chunks(range(len(lengths)), max_rows * world_size))
    order = longest_first(lengths)
    widths = np.asarray(lengths)[order[::world_size]]  # of rank 0's rows; no rank's are longer
    cuts = _cheapest_cuts(widths, max_rows, costs)
    return [order[start * world_size : end * world_size] for start, end in zip(cuts, cuts[1:], strict=False)]


def _cheapest_cuts(widths: np.ndarray, max_rows: int, costs: PassCosts) -> list[int]:
    """The cuts through falling `widths` with the least padded tokens plus pass costs."""
    cost = np.zeros(len(widths) + 1)  # cost[i] is the least for rows i and after
    next_cut = [0] * len(widths)
    for start in reversed(range(len(widths))):
        sizes = np.arange(1, costs.rows_that_fit(widths[start : start + max_rows]) + 1)
        options = costs.pass_cost + costs.tokens(widths[start : start + len(sizes)]) + cost[start + sizes]
        cost[start], next_cut[start] = options.min(), start + int(sizes[options.argmin()])
    cuts = [0]
    while cuts[-1] < len(widths):
        cuts.append(next_cut[cuts[-1]])
    return cuts


def evaluation_batches(lengths: Lengths, rows: int, costs: PassCosts, grow: bool) -> Iterator[list[int]]:
    """Batches of up to `rows` rows, longest first. With `grow`, short rows of like length join in."""
    order, start = longest_first(lengths), 0
    widths = np.asarray(lengths, dtype=int)[order]
    while start < len(order):
        end = start + costs.rows_that_fit(widths[start : start + rows])
        if grow and costs.busy_tokens and widths[start]:
            following = widths[start : start + costs.busy_tokens]
            alike = following[(widths[start] - following) * costs.padding_cost <= LIKE_LENGTH * widths[start]]
            end = max(end, start + costs.rows_that_fit(alike, costs.busy_tokens))
        yield order[start:end]
        start = end


def deal(batches: Iterable[T], rank: int, world_size: int) -> Iterator[tuple[T, bool]]:
    """This rank's batches, each with whether it is only a filler.

    Dealing back and forth evens out the cost of sorted batches. A rank that runs short repeats
    a batch, because under FSDP every rank must take part in every pass.
    """
    for number, hand in enumerate(chunks(batches, world_size)):
        seat = rank if number % 2 == 0 else world_size - 1 - rank
        yield (hand[seat], False) if seat < len(hand) else (hand[-1], True)


# Under compilation, a batch is padded up to one of these: 32, 64, 128, 192, 256, 384, 512, 768, ...
COMPILED_WIDTHS = (32, 64, *(size << shift for shift in range(16) for size in (128, 192)))


def graph_widths(lengths: Lengths, rows_drawn: int) -> list[int]:
    """The GRAPH_WIDTHS widths that waste least, for batches as wide as the longest of `rows_drawn` rows."""
    shares = np.linspace(0, 1, 41)[1:]
    likely = np.quantile(lengths, shares ** (1 / rows_drawn), method="higher")
    likely = (likely + 7) // 8 * 8  # a GPU's kernels work in eights
    *lower, widest = np.unique(likely).tolist()
    options = ([*some, widest] for some in combinations(lower, min(len(lower), GRAPH_WIDTHS - 1)))
    return min(options, key=lambda widths: np.take(widths, np.searchsorted(widths, likely)).sum())
