"""The tiles, each one call of a kernel, that cover the blocks which are seen."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwise._ops.attention.blocks import FULL, Integers, States
from shardwise._ops.attention.kernels import Window

ALL = slice(None)
_EDGE = 32
"""Reading a row and merging its result costs as much as this many scores."""


class Tile(NamedTuple):
    rows: slice
    """Within a run of queries."""
    keys: slice
    """Within a run of keys."""
    masked: bool = False
    """Whether it needs a bias."""
    triangle: bool = False
    """Whether it is a square on the diagonal, which a kernel masks causally by itself."""
    samples: slice = ALL
    window: Window | None = None
    """What a kernel that knows windows and documents masks by itself."""


Tiler = Callable[[slice, slice], list[Tile]]
"""From a range of queries and one of keys in the whole matrix, to tiles that need no bias and hold all that is seen."""


class Costs(NamedTuple):
    call: float
    """Of one more tile, in scores of every sample and head."""
    bias: float
    """How much dearer a score is with a bias."""


def cover(states: States, heights: Integers, widths: Integers, costs: Costs) -> list[Tile]:
    """Tiles for all samples at once or for each by itself, whichever is cheaper. Blocks have these sizes."""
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


def _cheapest(states: States, top: int, left: int, edges: list[list[int]], costs: Costs) -> tuple[float, list[Tile]]:
    """One tile round all that is seen, or the cheapest tiles of its two halves. `top` and `left` count blocks."""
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


def under_the_diagonal(rows: slice, keys: slice) -> list[Tile]:
    """The square that the diagonal crosses, and what lies before and after it. The arguments are global."""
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
