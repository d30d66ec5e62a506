"""Where attention's operands lie while it runs: as they are, with heads exchanged, or ready for a ring.

Layouts here count dims as the scores do: batch dims, then rows, then columns. Choices rest on global sizes only.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwise._sharding import Layout, Shape, Split
from shardwise._sharding.arranging import adopting, axes_on, one_range_each, with_split
from shardwise._sharding.layout import axes_of
from shardwise._sharding.sizes import ceil_div, guard_or_false, known

IMBALANCE = 4, 3
"""Heads are exchanged only if no rank gets more than this fraction of an equal share."""


class Aligned(NamedTuple):
    """An operand, with dims of size 1 in front to make up the scores' number."""

    shape: Shape
    layout: Layout

    @classmethod
    def of(cls, shape: Sequence[int], layout: Layout, ndim: int) -> "Aligned":
        extra = ndim - len(shape)
        # Sharing the one row of a dim of size 1 is no gather, and that dim may broadcast.
        splits = [s.at(s.dim + extra) for s in layout.splits if not guard_or_false(shape[s.dim] == 1)]
        return cls((1,) * extra + tuple(shape), Layout(layout.mesh, tuple(splits)))

    def taking(self, splits: Iterable[Split]) -> Layout:
        """The layout with those of `splits` along which this operand does not broadcast."""
        return self.layout.with_splits(split for split in splits if not guard_or_false(self.shape[split.dim] == 1))


class Strategy(NamedTuple):
    home: Layout
    """Of the result."""
    rows: Layout
    """Of the queries and the result, during the work."""
    keys: Layout
    columns: tuple[Split, ...]
    """The splits of the mask's last dim."""

    @property
    def working(self) -> set[int]:
        return self.rows.split_axes | self.keys.split_axes


def choose_strategy(shape: Shape, group: int, q: Aligned, k: Aligned, v: Aligned, mask: Aligned | None) -> Strategy:
    """`shape` is that of the scores. `group` query heads share each head of `k` and `v`, which have one batch shape."""
    row, head = len(shape) - 2, len(shape) - 3
    grouped = not guard_or_false(group == 1)

    def per_query(split: Split) -> Split:
        return split.scaled(group) if grouped and split.dim == head else split

    home = q.layout.without(row + 1)
    if q.layout.on(row + 1) and not guard_or_false(shape[row] == 1):
        home = with_split(home, _chunked(q.layout, row, shape[row], axes_on(q.layout, [row, row + 1])))
    for part in (k, v):
        home = adopting(home, [per_query(split) for split in part.layout.off(row, row + 1)])
    home = rows = adopting(home, mask.layout.off(row + 1) if mask else ())

    batch = rows.without(row)
    if grouped and rows.on(head):  # cut between groups only
        rows, split = one_range_each(rows, head, shape[head])
        split = split.recut(k.shape[head], 1 - group, 1, group)
        rows, batch = with_split(rows, per_query(split)), with_split(batch, split)
    keys = k.taking(batch.splits)

    # No split of the keys is given up: the mesh axes that no batch dim has taken split their rows.
    columns = [split.at(row) for split in mask.layout.on(row + 1)] if mask else []
    axes = (k.layout.split_axes | v.layout.split_axes) - keys.split_axes
    axes |= axes_of(columns) - rows.split_axes
    if not axes or guard_or_false(shape[-1] == 1):
        return Strategy(home, rows, keys, ())

    if axes == set(axes_on(rows, [row])) and _exchange_is_cheaper(rows.mesh.count(axes), q, k, v):
        for dim in reversed(range(row)):
            if split_of_keys := _shares(rows, dim, axes, k, mask):
                rows = with_split(rows.without(row), per_query(split_of_keys))
                return Strategy(home, rows, with_split(keys, split_of_keys), ())

    offers = (splits for splits in (k.layout.on(row), v.layout.on(row), columns) if axes_of(splits) == axes)
    cuts = next(offers, None) or [_chunked(keys, row, shape[-1], axes)]
    goes_round = bool(axes & rows.split_axes)
    return Strategy(
        home, rows, keys.with_splits([*keys.splits, *cuts]), () if goes_round else tuple(s.at(row + 1) for s in cuts)
    )


def _chunked(layout: Layout, dim: int, size: int, axes: Iterable[int]) -> Split:
    return Split.chunked(dim, tuple(sorted(axes)), size, layout.mesh)


def _exchange_is_cheaper(ranks: int, q: Aligned, k: Aligned, v: Aligned) -> bool:
    """In a training step, an exchange sends q, k, v and the result once each way. A ring sends k and v to every
    rank twice, and their gradients once."""
    lengths = (q.shape[-2], k.shape[-2]) if known(q.shape[-2], k.shape[-2]) else (1, 1)
    heads = [math.prod(x.shape[:-2]) for x in (q, k)] if known(*q.shape[:-2], *k.shape[:-2]) else (1, 1)
    queries, keys = lengths[0] * heads[0], lengths[1] * heads[1]
    return guard_or_false(2 * queries <= (3 * ranks - 2) * keys)


def _shares(rows: Layout, dim: int, axes: set[int], k: Aligned, mask: Aligned | None) -> Split | None:
    """A split of the keys' batch dim `dim` over `axes` too, if it gives each rank a fair share of the work."""
    size, joint = k.shape[dim], (*axes_on(rows, [dim]), *sorted(axes))
    count = rows.mesh.count(joint)
    if not known(size) or not guard_or_false(size >= max(count, 2)):
        return None
    if not guard_or_false(ceil_div(size, count) * count * IMBALANCE[1] <= size * IMBALANCE[0]):
        return None
    if (
        mask
        and guard_or_false(mask.shape[dim] == 1)
        and not (guard_or_false(mask.shape[-1] == 1) or guard_or_false(mask.shape[-2] == 1))
    ):
        return None  # every rank would keep a whole matrix
    return Split(dim, joint, (1,) * count).recut(size, 1 - count, size, count)
