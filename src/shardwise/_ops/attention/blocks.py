"""This module divides the score matrix into a grid of blocks, and covers the visible blocks with tiles.

A *block* is the unit of masking and of load balancing. It is `EMPTY` if the mask hides all its scores, `FULL` if it
hides none, and `PARTIAL` otherwise. A *tile* is a rectangle of blocks that one kernel call computes. Everything here
works on NumPy arrays on the host.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise._ops.attention.kernels import Window
from shardwise._ops.attention.places import Place, length_of

EMPTY, PARTIAL, FULL = 0, 1, 2
States = NDArray[np.uint8]
"""This array has the state of each sample, block of queries and block of keys. One sample may stand for all."""
Integers = NDArray[np.int64]
BlockSelection = slice | Integers
"""A selection is a slice or an array of the numbers of blocks of queries."""
StatesOf = Callable[[BlockSelection], States]
"""This function gives the states of some blocks of queries, so that the whole grid is never held."""

SMALLEST_BLOCK, LARGE_BLOCK = 16, 256
BLOCKS_PER_RANK = 32
"""Work is shared out in whole blocks, so this number bounds how uneven it stays."""
MOST_BLOCKS = 4096


class BlockRun(NamedTuple):
    """A run is a range of consecutive blocks in one rank's piece."""

    owner: int
    rows: slice
    """These are the run's rows within the owner's piece."""
    blocks: slice


class Blocks(NamedTuple):
    """These arrays describe each block of the queries or of the keys, with the ranks' pieces one after another."""

    owner: Integers
    start: Integers
    """This is each block's first row within its owner's piece."""
    size: Integers
    first: Integers
    """This is each block's lowest global index, as `last` is its highest."""
    last: Integers

    @staticmethod
    def of(places: Sequence[Place]) -> "Blocks":
        """Cut the pieces at `places` into blocks. No block spans two pieces."""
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

    def runs(self, numbers: Integers) -> list[BlockRun]:
        """Group the blocks with these rising numbers into as few runs as possible."""
        breaks = np.flatnonzero((np.diff(numbers) > 1) | (np.diff(self.owner[numbers]) > 0)) + 1
        edges = [0, *breaks, len(numbers)] if len(numbers) else []
        return [self._run(int(numbers[a]), int(numbers[b - 1])) for a, b in pairwise(edges)]

    def _run(self, first: int, last: int) -> BlockRun:
        rows = slice(int(self.start[first]), int(self.start[last] + self.size[last]))
        return BlockRun(int(self.owner[first]), rows, slice(first, last + 1))


class BlockGrid(NamedTuple):
    """The grid has a row for each block of queries, and a column for each block of keys."""

    queries: Blocks
    keys: Blocks

    def uniform(self, state: int, chosen: BlockSelection) -> States:
        """Return states in which all blocks of the chosen queries have `state`."""
        return np.full((1, len(self.queries.size[chosen]), len(self.keys.size)), state, np.uint8)

    def band(self, lowest: Integers, highest: Integers) -> States:
        """Return the states of a mask in which each query sees one range of keys, whose ends never fall.

        `lowest` and `highest` have a row for each block of queries, with that end of the range for the block's first
        query and for its last.
        """
        first, last = self.keys.first, self.keys.last
        some = (last >= lowest[:, :1]) & (first <= highest[:, 1:])
        every = (first >= lowest[:, 1:]) & (last <= highest[:, :1])
        return states_of(some, every)[None]

    def causal(self, chosen: BlockSelection) -> States:
        ends = np.stack([self.queries.first[chosen], self.queries.last[chosen]], 1)
        return self.band(np.zeros_like(ends), ends)


def positions_by_label(labels: Integers, count: int) -> list[Integers]:
    """Return the rising positions of each label from 0 to `count` - 1. Negative labels are left out."""
    order = np.argsort(labels, kind="stable")
    return [order[start:stop] for start, stop in pairwise(labels[order].searchsorted(np.arange(count + 1)).tolist())]


def states_of(some: NDArray[np.bool_], every: NDArray[np.bool_]) -> States:
    """Return the states of blocks, from whether some score of each is visible, and whether every score is."""
    return some.astype(np.uint8) + (some & every)


def readers(states: States) -> NDArray[np.uint8]:
    """Return, for each block, a byte that is proportional to the number of samples that compute it."""
    if len(states) == 1:
        return (states[0] != EMPTY).astype(np.uint8)
    counts = np.count_nonzero(states, 0)
    return (counts if len(states) < 256 else -(-counts * 255 // len(states))).astype(np.uint8)


ALL = slice(None)
_EDGE = 32
"""Reading a row of a tile and merging its result costs as much as this many scores."""


class Tile(NamedTuple):
    """A tile is a rectangle of scores that one kernel call computes."""

    rows: slice
    """The rows count from the start of a run of queries."""
    keys: slice
    """The keys count from the start of a run of keys."""
    masked: bool = False
    """This is true if the tile needs a bias."""
    triangle: bool = False
    """This is true for a square on the diagonal, which a kernel masks causally by itself."""
    samples: slice = ALL
    window: Window | None = None
    """A kernel that supports windows and packed documents applies this mask by itself."""


Tiler = Callable[[slice, slice], list[Tile]]
"""A tiler covers the visible scores of global ranges of queries and keys with tiles that need no bias."""


class TileCosts(NamedTuple):
    """This cost model decides between a few large tiles and many that fit the mask closely."""

    call: float
    """One more tile costs as much as this many scores of every sample and head."""
    bias: float
    """A score with a bias costs this many times as much as one without."""


def cover_with_tiles(states: States, heights: Integers, widths: Integers, costs: TileCosts) -> list[Tile]:
    """Cover the visible blocks with tiles, for all samples at once or for each alone, whichever is cheaper.

    `heights` and `widths` are the sizes of the blocks.
    """
    edges = [np.concatenate([[0], sizes.cumsum()]).tolist() for sizes in (heights, widths)]
    shared = np.where(states.min(0) == FULL, FULL, states.max(0).clip(max=1))
    cost, tiles = _cheapest(shared, 0, 0, edges, costs)
    count = len(states)
    if count == 1 or cost <= costs.call * count or (states == states[0]).all():
        return tiles
    apart = [_cheapest(sample, 0, 0, edges, costs._replace(call=costs.call * count)) for sample in states]
    if sum(cost for cost, _ in apart) >= cost * count:
        return tiles
    return [tile._replace(samples=slice(i, i + 1)) for i, (_, tiles) in enumerate(apart) for tile in tiles]


def _cheapest(
    states: States, top: int, left: int, edges: list[list[int]], costs: TileCosts
) -> tuple[float, list[Tile]]:
    """Return the cost and tiles of the cheaper cover: one bounding tile, or the best tiles of its two halves.

    `top` and `left` count blocks, and `edges` has the row and the key at which each block starts.
    """
    rows, columns = (np.flatnonzero(states.any(dim)) for dim in (1, 0))
    if not len(rows):
        return 0, []
    states = states[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    top, left, (down, across) = top + rows[0], left + columns[0], states.shape
    lowest, highest = states.min(), states.max()
    tile = Tile(
        slice(edges[0][top], edges[0][top + down]), slice(edges[1][left], edges[1][left + across]), bool(lowest < FULL)
    )
    height, width = tile.rows.stop - tile.rows.start, tile.keys.stop - tile.keys.start
    cost = costs.call + _EDGE * (height + width) + height * width * (costs.bias if tile.masked else 1)
    if lowest == highest or cost < 2 * costs.call:
        return cost, [tile]
    if 2 * across >= 3 * down:
        halves = (states[:, : across // 2], top, left), (states[:, across // 2 :], top, left + across // 2)
    else:
        halves = (states[: down // 2], top, left), (states[down // 2 :], top + down // 2, left)
    (a, first), (b, second) = (_cheapest(*half, edges, costs) for half in halves)
    return (a + b, first + second) if a + b < cost else (cost, [tile])


def causal_tiles(rows: slice, keys: slice) -> list[Tile]:
    """Tile global ranges under a causal mask: the square on the diagonal, and the full tiles left of and below it."""
    start, stop = max(rows.start, keys.start), min(rows.stop, keys.stop)
    rectangles = [
        (rows.start, rows.stop, keys.start, min(rows.start, keys.stop), False),
        (start, stop, start, stop, True),
        (max(start, stop), rows.stop, start, stop, False),
    ]
    return [
        Tile(slice(top - rows.start, bottom - rows.start), slice(left - keys.start, right - keys.start), False, square)
        for top, bottom, left, right, square in rectangles
        if top < bottom and left < right
    ]
