"""The matrix of scores as a grid of blocks, each of which is hidden, partly seen or wholly seen. Host arrays only."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise._ops.ring import Place, length_of

EMPTY, PARTIAL, FULL = 0, 1, 2
States = NDArray[np.uint8]
"""One of those three for each sample, block of queries and block of keys. One sample may stand for all."""
Integers = NDArray[np.int64]
Chosen = slice | Integers
"""Some blocks of queries."""
StatesOf = Callable[[Chosen], States]
"""Gives the states of some blocks of queries, so that the whole grid is never held."""

SMALLEST_BLOCK, LARGE_BLOCK = 16, 256
BLOCKS_PER_RANK = 32
"""Work is shared out in whole blocks, so this bounds how uneven it stays."""
MOST_BLOCKS = 4096


class Run(NamedTuple):
    """Consecutive blocks of one rank's piece."""

    owner: int
    rows: slice
    """Within that piece."""
    blocks: slice


class Blocks(NamedTuple):
    """The pieces of the queries or of the keys, one after another, each cut into blocks."""

    owner: Integers
    start: Integers
    """Within the owner's piece."""
    size: Integers
    first: Integers
    """The lowest index in the whole dim."""
    last: Integers

    @staticmethod
    def of(places: Sequence[Place]) -> "Blocks":
        total = sum(map(length_of, places))
        count = min(max(BLOCKS_PER_RANK * len(places), total // LARGE_BLOCK), MOST_BLOCKS)
        step = max(-(-total // (count * SMALLEST_BLOCK)), 1) * SMALLEST_BLOCK
        found = []
        for owner, place in enumerate(places):
            start = np.arange(0, length_of(place), step)
            stop = np.minimum(start + step, length_of(place))
            ends = (at + place.start if isinstance(place, slice) else place.numpy()[at] for at in (start, stop - 1))
            found.append(np.stack([np.full_like(start, owner), start, stop - start, *ends]))
        return Blocks(*np.concatenate(found, 1))

    def runs(self, numbers: Integers) -> list[Run]:
        """The blocks with these rising numbers, in as few runs as hold them."""
        breaks = np.flatnonzero((np.diff(numbers) > 1) | (np.diff(self.owner[numbers]) > 0)) + 1
        edges = [0, *breaks, len(numbers)] if len(numbers) else []
        return [self._run(int(numbers[a]), int(numbers[b - 1])) for a, b in pairwise(edges)]

    def _run(self, first: int, last: int) -> Run:
        rows = slice(int(self.start[first]), int(self.start[last] + self.size[last]))
        return Run(int(self.owner[first]), rows, slice(first, last + 1))


class Grid(NamedTuple):
    queries: Blocks
    keys: Blocks

    def filled(self, state: int, chosen: Chosen) -> States:
        return np.full((1, len(self.queries.size[chosen]), len(self.keys.size)), state, np.uint8)

    def band(self, lowest: Integers, highest: Integers) -> States:
        """Each query sees one range of keys, whose ends do not fall from one query to the next.

        The arguments have a row for each block of queries: that end, for its first query and for its last.
        """
        first, last = self.keys.first, self.keys.last
        some = (last >= lowest[:, :1]) & (first <= highest[:, 1:])
        every = (first >= lowest[:, 1:]) & (last <= highest[:, :1])
        return states_of(some, every)[None]

    def causal(self, chosen: Chosen) -> States:
        ends = np.stack([self.queries.first[chosen], self.queries.last[chosen]], 1)
        return self.band(np.zeros_like(ends), ends)


def grouped(labels: Integers, count: int) -> list[Integers]:
    """For each label from 0 to `count` - 1, the rising positions that have it. Negative labels are left out."""
    order = np.argsort(labels, kind="stable")
    return [order[start:stop] for start, stop in pairwise(labels[order].searchsorted(np.arange(count + 1)).tolist())]


def states_of(some: NDArray[np.bool_], every: NDArray[np.bool_]) -> States:
    """From whether some pair of a block is seen, and whether every pair is."""
    return some.astype(np.uint8) + (some & every)


def readers(states: States) -> NDArray[np.uint8]:
    """For each block, a number that is proportional to how many samples compute it."""
    if len(states) == 1:
        return (states[0] != EMPTY).astype(np.uint8)
    counts = np.count_nonzero(states, 0)
    return (counts if len(states) < 256 else -(-counts * 255 // len(states))).astype(np.uint8)
