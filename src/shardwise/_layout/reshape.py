"""Where the splits of a tensor end up when it is reshaped."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardwise._layout.cuts import divided, recut, scaled
from shardwise._layout.formulas import Sizes
from shardwise._layout.layout import Layout, Split
from shardwise._layout.sizes import equal, guard_or_false, statically_known_true


class _Position(NamedTuple):
    """Where a split's cut factor stands in the flattened tensor, which a reshape does not change."""

    split: Split
    before: int
    """The product of all factors before it."""
    after: int
    """The product of all factors after it."""


def reshaped(shape: Sequence[int], layout: Layout, new_shape: Sequence[int]) -> tuple[Layout, bool]:
    """The layout for `new_shape`, and whether each rank's piece there is the piece that it has now.

    If it is not, the layout is the nearest one: each cut moves to the closest boundary that the new shape has.
    """
    if not layout.splits or equal(shape, new_shape):
        return layout, True
    if not new_shape or any(statically_known_true(n == 0) for n in shape):
        return _evenly(layout, new_shape), bool(new_shape)

    positions, new_dims = _positions(shape, layout), []
    for _, before, after in positions:
        # Asking only what is true of all sizes comes first, since that adds no guard.
        dim = _new_dim(before, after, new_shape, statically_known_true)
        dim = _new_dim(before, after, new_shape, guard_or_false) if dim is None else dim
        if dim is None:
            return _evenly(layout, new_shape), False
        new_dims.append(dim)

    splits, stays = [], True
    for i, (dim, (split, before, after)) in enumerate(zip(new_dims, positions, strict=True)):
        if i and new_dims[i - 1] == dim:
            outer = before // (positions[i - 1].before * positions[i - 1].split.total)
        else:
            outer = before // math.prod(new_shape[:dim])
        sizes, unit = split.sizes, math.prod(new_shape[dim + 1 :])
        if (i + 1 < len(new_dims) and new_dims[i + 1] == dim) or guard_or_false(after == unit):
            pass
        elif guard_or_false(after % unit == 0):
            sizes = scaled(sizes, after // unit)
        else:
            last = new_shape[dim] // (before // math.prod(new_shape[:dim]))
            exact: Sizes | None = divided(sizes, last, after, unit) if stays else None
            stays, sizes = exact is not None, exact or recut(sizes, last, -((unit - 1) // 2), after, unit)
        if statically_known_true(split.total == 1):
            # One rank has all of it, which is one range whatever the outer factor.
            sizes, outer = scaled(sizes, outer), 1
        splits.append(Split(dim, split.axes, sizes, 1 if guard_or_false(outer == 1) else outer))
    return layout.with_splits(splits), stays


def _positions(shape: Sequence[int], layout: Layout) -> list[_Position]:
    """The position of each split of `layout`, from the outermost to the innermost."""
    positions = []
    for dim in range(len(shape)):
        splits = layout.on(dim)
        spans = [split.extent for split in splits]
        for i, split in enumerate(splits):
            before = math.prod((*shape[:dim], *spans[:i], split.outer))
            positions.append(_Position(split, before, math.prod((*spans[i + 1 :], *shape[dim + 1 :]))))
    return positions


def _new_dim(before: int, after: int, shape: Sequence[int], test: Callable[[Any], bool]) -> int | None:
    """The dim of `shape` in which a factor starts that has `before` rows before it and `after` elements after it."""
    bounds = [(math.prod(shape[:dim]), math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
    for dim, (rows, unit) in enumerate(bounds):
        if test(rows == before) and test(unit == after):
            return dim
    for dim, (rows, unit) in enumerate(bounds):
        if test(before % rows == 0):
            through = rows * shape[dim]
            if (test(through > before) and test(through % before == 0)) or test(after % unit == 0):
                return dim
    return None


def _evenly(layout: Layout, shape: Sequence[int]) -> Layout:
    """Chunk one dim over all split axes: the first that has no rows, or else the first that has several."""
    if not shape:
        return layout.with_splits(())
    dims = [d for d, n in enumerate(shape) if statically_known_true(n == 0)] or [
        d for d, n in enumerate(shape) if not statically_known_true(n == 1)
    ]
    dim, axes = (dims or [0])[0], tuple(sorted(layout.split_axes))
    return layout.with_splits([Split.chunked(dim, axes, shape[dim], layout.mesh)])
