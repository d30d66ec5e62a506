"""Layouts for large tensors that nobody has placed. Any layout gives the same values, so a guess can only cost time.

All ranks must guess alike, also from different graphs. So each choice rests on global sizes, and adds a guard.
"""

import math
from collections.abc import Iterable, Sequence

from shardwise._layout.arranging import also_over, longest
from shardwise._layout.layout import Layout, Shape, Split
from shardwise._layout.sizes import ceil_div, guard_or_false, known

LARGE = 1 << 20
"""The bytes from which a tensor is worth splitting. Below, a copy on every rank costs less than the collectives."""
LOPSIDED = 1.75
"""A tensor is rebalanced if that makes its largest piece this many times smaller."""


def is_large(shape: Iterable[int], itemsize: int) -> bool:
    return guard_or_false(math.prod(shape) * itemsize >= LARGE)


def dims_like(shape: Sequence[int], like: Layout) -> list[int]:
    """The dims of `shape` that are as long as one that `like` splits."""
    lengths = [split.extent for split in like.splits if guard_or_false(split.extent > 1)]
    return [dim for dim, size in enumerate(shape) if any(guard_or_false(size == length) for length in lengths)]


def guess_layout(shape: Shape, like: Layout) -> Layout:
    """Choose a layout for a tensor of `shape`, over the mesh axes that `like` splits.

    A dim as long as a split one gets its cuts. Failing that, the dim in the same place is cut if it is at most twice as
    long or short, as a count of chunks or of frames is. Otherwise the longest dim is cut.
    """
    layout, left = like.mesh.whole, list[int]()
    for split in like.splits:
        alike = [dim for dim in dims_like(shape, like.with_splits([split])) if not layout.on(dim)]
        if alike and not split.strided:
            layout = layout.with_splits([*layout.splits, split.at(alike[0])])
        elif _is_about_as_long(shape, split) and not layout.on(split.dim):
            layout = also_over(layout, split.dim, shape[split.dim], split.axes)
        else:
            left += split.axes
    return over_longest(layout, shape, left)


def _is_about_as_long(shape: Shape, split: Split) -> bool:
    if split.dim >= len(shape) or not guard_or_false(shape[split.dim] >= len(split.sizes)):
        return False
    return guard_or_false(split.extent <= 2 * shape[split.dim]) and guard_or_false(shape[split.dim] <= 2 * split.extent)


def over_longest(layout: Layout, shape: Shape, axes: Iterable[int]) -> Layout:
    """`layout`, with the longest dim split over `axes` too."""
    dim = longest(shape, range(len(shape)))
    return layout if dim is None or not axes else also_over(layout, dim, shape[dim], axes)


def balanced_layout(layout: Layout, shape: Shape, traced: bool) -> Layout | None:
    """A layout with much smaller pieces if a few ranks have most of the tensor, and otherwise None.

    While tracing, the pieces' sizes are not looked at. Only a split dim with at most half as many rows as ranks counts.
    """
    mesh = layout.mesh
    if not layout.splits or not known(*shape) or guard_or_false(math.prod(shape) == 0):
        return None
    for split in layout.splits:
        ranks, rest = mesh.count(split.axes), layout.with_splits(s for s in layout.splits if s is not split)
        if len(layout.on(split.dim)) > 1 or (traced and not guard_or_false(2 * split.extent <= ranks)):
            continue
        dim = longest(shape, [dim for dim in range(len(shape)) if not rest.on(dim)])
        if dim is None:
            continue
        if traced:
            gains = guard_or_false(shape[dim] >= 2 * ranks)
        else:
            gains = max(split.sizes) / split.total >= LOPSIDED * ceil_div(shape[dim], ranks) / shape[dim]
        if gains:
            return also_over(rest, dim, shape[dim], split.axes)
    return None
