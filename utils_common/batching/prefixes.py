"""Which rows begin alike. In a causal model, tokens with the same whole prefix have the same states."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

FAMILY_SHARE = 0.25  # of a row. Less, such as a template's first words, is not worth more padding.


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def shared_with_previous(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([0, *(common_length(*pair) for pair in pairwise(rows))][: len(rows)], dtype=int)


def by_prefix(rows: Sequence[np.ndarray]) -> list[int]:
    """An order in which each row shares the most with the one before it, as in a dictionary."""
    return sorted(range(len(rows)), key=lambda number: rows[number].tobytes())


def in_families(rows: Sequence[np.ndarray]) -> list[int]:
    """An order with the longest rows first, except that rows with much in common stay together."""
    order, families = by_prefix(rows), list[list[int]]()
    for number, shared in zip(order, shared_with_previous([rows[one] for one in order]), strict=True):
        if not families or shared < FAMILY_SHARE * max(len(rows[number]), len(rows[families[-1][-1]])):
            families.append([])
        families[-1].append(number)
    families.sort(key=lambda family: (-max(len(rows[number]) for number in family), family[0]))
    return [number for family in families for number in family]


def first_places(ids: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """For each place of a flattened batch, the first place with the same token and whole prefix."""
    places = np.arange(ids.size).reshape(ids.shape)
    rows = [line[kept] for line, kept in zip(ids, is_real, strict=True)]
    for before, row in pairwise(by_prefix(rows)):
        length = common_length(rows[before], rows[row])
        places[row, np.flatnonzero(is_real[row])[:length]] = places[before][is_real[before]][:length]
    _, firsts, kinds = np.unique(places.ravel(), return_index=True, return_inverse=True)
    return firsts[kinds]
