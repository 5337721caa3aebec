"""The batch plan. It follows from lengths, seeds and sizes alone, so every rank computes the same one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from typing import TypeVar

import numpy as np

from . import prefixes

T = TypeVar("T")
Lengths = Sequence[int] | np.ndarray
Ids = Sequence[np.ndarray]  # each row's tokens


FLAT_PADDING_COST = 0.1  # of a real token's; a token that another row has already costs as much
GRAPH_WIDTHS = 4  # the shapes that get a CUDA graph, in training and again in evaluation
LIKE_LENGTH = 0.2  # the share of its first row's work that a row which joins a batch may waste


@dataclass(frozen=True)
class PassCosts:
    """Which sizes of a pass through the model suit a device, in tokens."""

    pass_cost: float  # the fixed cost of one more training pass
    busy_tokens: int = 0  # an evaluation batch of this size keeps the device busy
    max_tokens: float = float("inf")  # larger passes take more memory and are no faster
    is_flat: bool = False  # then only attention sees the padding
    groups_by_prefix: bool = False  # rows that begin alike go together, as their prefix is held once

    @property
    def padding_cost(self) -> float:
        return FLAT_PADDING_COST if self.is_flat else 1

    def tokens(self, widths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """For each number of these rows, the work of a pass. Each shares some with the row before it."""
        real = (widths - shared).cumsum() + shared[0]
        places = np.arange(1, len(widths) + 1) * np.maximum.accumulate(widths)
        return real + self.padding_cost * (places - real)

    def rows_that_fit(self, widths: np.ndarray, shared: np.ndarray, tokens: float | None = None) -> int:
        # A long prefix must leave room for the rows that share it.
        room = (tokens or self.max_tokens) + 2 * (shared[1] if len(shared) > 1 else 0)
        return max(1, int((self.tokens(widths, shared) <= room).sum()))


CPU = PassCosts(pass_cost=64, busy_tokens=1024, max_tokens=1024)
GPU = PassCosts(pass_cost=8192, busy_tokens=4096)  # a smaller training pass would not fill the device
WHOLE_BATCHES = PassCosts(pass_cost=1e12)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def longest_first(lengths: Lengths) -> list[int]:
    return np.argsort(-np.asarray(lengths), kind="stable").tolist()


def _in_order(lengths: Lengths, ids: Ids | None) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The order that passes are cut from, and in it each row's length and what it shares with the last."""
    order = longest_first(lengths) if ids is None else prefixes.in_families(ids)
    widths = np.asarray(lengths, dtype=int)[order]
    shared = 0 * widths if ids is None else prefixes.shared_with_previous([ids[n] for n in order])
    return order, widths, shared


def split_step(
    lengths: Lengths, world_size: int, max_rows: int, costs: PassCosts | None, ids: Ids | None = None
) -> list[list[int]]:
    """Cut a step's rows into passes. In each pass, rank r takes `positions[r::world_size]`.

    With no `costs`, the rows keep their order, and passes are as large as `max_rows` allows. Given their
    `ids`, rows that begin alike go together.
    """
    if costs is None:
        return list(chunks(range(len(lengths)), max_rows * world_size))
    order, widths, shared = _in_order(lengths, ids)
    hands = np.arange(0, len(order), world_size)  # each is reckoned by its costliest row
    widths, shared = np.maximum.reduceat(widths, hands), np.minimum.reduceat(shared, hands)
    cuts = _cheapest_cuts(widths, shared, max_rows, costs)
    return [order[start * world_size : end * world_size] for start, end in pairwise(cuts)]


def _cheapest_cuts(widths: np.ndarray, shared: np.ndarray, max_rows: int, costs: PassCosts) -> list[int]:
    """The cuts through the rows with the least work plus pass costs."""
    cost = np.zeros(len(widths) + 1)  # cost[i] is the least for rows i and after
    next_cut = [0] * len(widths)
    for start in reversed(range(len(widths))):
        rows = widths[start : start + max_rows], shared[start : start + max_rows]
        sizes = np.arange(1, costs.rows_that_fit(*rows) + 1)
        options = costs.pass_cost + costs.tokens(*rows)[: len(sizes)] + cost[start + sizes]
        cost[start], next_cut[start] = options.min(), start + int(sizes[options.argmin()])
    cuts = [0]
    while cuts[-1] < len(widths):
        cuts.append(next_cut[cuts[-1]])
    return cuts


def evaluation_batches(
    lengths: Lengths, rows: int, costs: PassCosts, grow: bool, ids: Ids | None = None
) -> Iterator[list[int]]:
    """Batches of up to `rows` rows, longest first. With `grow`, short rows of like length join in."""
    (order, widths, shared), start = _in_order(lengths, ids), 0
    while start < len(order):
        end = start + costs.rows_that_fit(widths[start : start + rows], shared[start : start + rows])
        if grow and costs.busy_tokens and widths[start]:
            following = widths[start : start + costs.busy_tokens]
            alike = following[(widths[start] - following) * costs.padding_cost <= LIKE_LENGTH * widths[start]]
            # Shared tokens count in full here, since a loss may ask for the logits of each.
            end = max(end, start + costs.rows_that_fit(alike, 0 * alike, costs.busy_tokens))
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
