"""Planning a reshard: which blocks of its piece a rank keeps, sends and receives. All sizes are plain ints.

Every change of layout, with or without a reshape, is one such uneven exchange. Both layouts are rewritten over common
dims, in which each rank holds a list of ranges. What one rank sends another is the product of the overlaps of those
lists.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from shardwise._layout.layout import Layout, MeshInfo, Shape, Split


class Factor(NamedTuple):
    """A factor of a dim, cut over `axes` into `sizes`. One that is not cut has no axes and one size."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.sizes)


class Block(NamedTuple):
    """A box of elements, with its corner in the sender's piece and in the receiver's."""

    size: Shape
    source: Shape
    target: Shape
    run: int
    """How many trailing dims are contiguous in both pieces."""


@dataclass(frozen=True, eq=False)
class Route:
    """One rank's part in a reshard.

    Its piece is seen as `source_shape` before and as `target_shape` after. Dim 0 of both stacks the partial values that
    are to be reduced.
    """

    axes: tuple[int, ...]
    """The mesh axes that data may cross. If there are none, no rank communicates."""
    source_shape: Shape
    target_shape: Shape
    kept: list[Block]
    sent: dict[int, list[Block]]
    """The blocks for each peer, by its world rank."""
    received: dict[int, list[Block]]
    largest: int
    """A bound on the elements in any rank's piece, before or after. It is equal on all ranks."""


def plan_route(shape: Shape, source: Layout, new_shape: Shape, target: Layout) -> Route:
    """Plan the move from `source` to `target`, during which the tensor may also take `new_shape`.

    Partial values that `target` does not keep are stacked in dim 0, for the receiver to reduce.
    """
    mesh = source.mesh
    reduced = tuple(axis for axis, op in source.partials if (axis, op) not in target.partials)
    stack = mesh.count(reduced)
    dims = [([Factor(reduced, (1,) * stack)], [Factor((), (stack,))])]
    dims += _common_dims(_factors(shape, source), _factors(new_shape, target))
    before, after = [old for old, _ in dims], [new for _, new in dims]
    moving = {axis for old, new in dims if old != new for factor in old for axis in factor.axes}
    axes = tuple(axis for axis in sorted(moving) if mesh.shape[axis] > 1)
    # While tracing, one rank may know that nothing moves, and leave out a call that another rank makes.
    if axes and not reduced and all(_stays(before, after, mesh, at) for at in mesh.along(mesh.axes)):
        axes = ()

    have, want = _holdings(before, mesh, mesh.coordinate), _holdings(after, mesh, mesh.coordinate)
    sent, received = {}, {}
    for peer in mesh.along(axes):
        if peer != mesh.coordinate:
            sent[mesh.rank_at(peer)] = _blocks(have, _holdings(after, mesh, peer))
            received[mesh.rank_at(peer)] = _blocks(_holdings(before, mesh, peer), want)
    largest = max(math.prod(max(f.sizes) for dim in side for f in dim) for side in (before, after))
    return Route(axes, _extent(have), _extent(want), _blocks(have, want), sent, received, largest)


def offset_of(index: Sequence[int], stride: Sequence[int]) -> int:
    """The position in memory of the element at `index`."""
    return sum(i * step for i, step in zip(index, stride, strict=True))


def _factors(shape: Shape, layout: Layout) -> list[Factor]:
    """All dims of a tensor as one list of factors, outermost first, without the uncut ones of size 1."""
    factors = []
    for dim, size in enumerate(shape):
        splits: Sequence[Split] = layout.on(dim) or [Split(dim, (), (size,))]
        for split in splits:
            factors += [Factor((), (split.outer,)), Factor(split.axes, tuple(split.sizes))]
    return [factor for factor in factors if factor.axes or factor.total != 1]


def _common_dims(old: list[Factor], new: list[Factor]) -> list[tuple[list[Factor], list[Factor]]]:
    """Group two factorisations of one number into the shortest runs of equal product."""
    dims = []
    while old or new:
        groups: tuple[list[Factor], list[Factor]] = ([], [])
        if old and new and old[0].total == new[0].total:
            dims.append(([old.pop(0)], [new.pop(0)]))
            continue
        totals = [1, 1]
        while not any(groups) or totals[0] != totals[1]:
            side = int(totals[1] < totals[0]) if any(groups) else _opening_side(old, new)
            rest = (old, new)[side]
            factor = rest.pop(0)
            # Take no more of a whole factor than closes the group: long groups mean many small blocks.
            needed = totals[1 - side] // math.gcd(*totals)
            if not factor.axes and 1 < needed < factor.total and factor.total % needed == 0:
                rest.insert(0, Factor((), (factor.total // needed,)))
                factor = Factor((), (needed,))
            groups[side].append(factor)
            totals[side] *= factor.total
        dims.append(groups)
    return dims


def _opening_side(old: list[Factor], new: list[Factor]) -> int:
    """Which list starts the next group, 0 for `old` or 1 for `new`: the one whose next factor is smaller."""
    return int(not old or (bool(new) and new[0].total < old[0].total))


Ranges = list[tuple[int, int]]


def _holdings(dims: list[list[Factor]], mesh: MeshInfo, at: Sequence[int]) -> list[Ranges]:
    """For each common dim, the (start, stop) ranges that the rank at `at` holds, in its piece's order."""
    holdings = []
    for factors in dims:
        ranges = [(0, 1)]
        for factor in factors:
            index, total = mesh.index(factor.axes, at), factor.total
            start, size = sum(factor.sizes[:index]), factor.sizes[index]
            if size == total:
                ranges = [(a * total, b * total) for a, b in ranges]
            else:
                rows = (row * total + start for a, b in ranges for row in range(a, b))
                ranges = [(row, row + size) for row in rows] if size else []
        holdings.append(ranges)
    return holdings


def _stays(before: list[list[Factor]], after: list[list[Factor]], mesh: MeshInfo, at: Sequence[int]) -> bool:
    """Whether the rank at `at` holds the same elements before and after."""
    have, want = _holdings(before, mesh, at), _holdings(after, mesh, at)
    return have == want or not (all(have) or all(want))


def _extent(holdings: list[Ranges]) -> Shape:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in holdings)


def _overlaps(have: Ranges, want: Ranges) -> list[tuple[int, int, int]]:
    """For each range that both lists have: its length, and its offsets in the holder's and the receiver's piece."""
    found, i, j, source, target = [], 0, 0, 0, 0
    while i < len(have) and j < len(want):
        (a, b), (c, d) = have[i], want[j]
        start, stop = max(a, c), min(b, d)
        if start < stop:
            found.append((stop - start, source + start - a, target + start - c))
        if b <= d:
            i, source = i + 1, source + b - a
        else:
            j, target = j + 1, target + d - c
    return found


def _blocks(have: list[Ranges], want: list[Ranges]) -> list[Block]:
    """The boxes that a rank which holds `have` gives to one that needs `want`."""
    blocks, extents = [], (_extent(have), _extent(want))
    for box in product(*map(_overlaps, have, want)):
        size, source, target = zip(*box, strict=True)
        partial = [dim for dim, n in enumerate(size) if any(n != extent[dim] for extent in extents)]
        blocks.append(Block(size, source, target, len(size) - max(partial, default=0)))
    return blocks
