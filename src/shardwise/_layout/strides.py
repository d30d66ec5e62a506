"""Reading strides: whether channels come last, which dims repeat, and which views an `as_strided` amounts to.

An `as_strided` says nothing about dims, so no split can follow it. Views such as `slice` and `permute` do.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from shardwise._layout.sizes import guard_or_false, statically_known_true

ViewOp = tuple[Any, ...]
"""The name of an aten view, and its arguments."""


def looks_channels_last(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether torch's kernels would take a tensor for channels-last, as they do a slice of one too.

    All sizes must be plain ints.
    """
    if len(shape) not in (4, 5) or 0 in shape or stride[1] == 0:
        return False
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if stride[dim] < least or (dim == 0 and least == stride[1]):
            return False
        least = stride[dim] * shape[dim]
    return True


def as_strided_to_views(
    shape: Sequence[int],
    stride: Sequence[int],
    new_shape: Sequence[int],
    new_stride: Sequence[int],
    start: int,
) -> list[ViewOp] | None:
    """The views that give a tensor the new shape and strides, `start` elements further on, or None."""
    if start == 0 and (tuple(shape), tuple(stride)) == (tuple(new_shape), tuple(new_stride)):
        return []
    if 0 in new_shape:
        return [("slice", 0, 0, 0), ("view", list(new_shape))] if shape else None
    # Broadcast dims and dims of size 1 say nothing about memory. Drop them first, and add the new ones last.
    steps: list[ViewOp] = [("select", d, 0) for d in reversed(range(len(shape))) if shape[d] == 1 or stride[d] == 0]
    old = [(n, step) for n, step in zip(shape, stride, strict=True) if n != 1 and step != 0]
    order = sorted(range(len(old)), key=lambda d: -old[d][1])
    old = [old[d] for d in order]
    dims = sorted((d for d, n in enumerate(new_shape) if n != 1 and new_stride[d] != 0), key=lambda d: -new_stride[d])
    new = [(new_shape[d], new_stride[d]) for d in dims]
    steps.append(("permute", order))

    picked = _pick(old, new, start)
    if picked is None:
        picked = _pick_across_dims(old, new, start)
    if picked is None:
        return None
    steps += [*picked, ("permute", [dims.index(d) for d in sorted(dims)])]
    steps += [("unsqueeze", d) for d in range(len(new_shape)) if d not in dims]
    return [*steps, ("expand", list(new_shape))]


def _pick_across_dims(old: list[tuple[int, int]], new: list[tuple[int, int]], start: int) -> list[ViewOp] | None:
    """`_pick` after flattening neighbouring dims.

    It flattens as few as will do, since windows along a flattened dim cannot keep the split of an inner one.
    """
    for count in range(2, len(old) + 1):
        for first in range(len(old) - count + 1):
            run = old[first : first + count]
            if all(outer == n * step for (_, outer), (n, step) in pairwise(run)):
                flat = [*old[:first], (math.prod(n for n, _ in run), run[-1][1]), *old[first + count :]]
                if (picked := _pick(flat, new, start)) is not None:
                    return [("view", [n for n, _ in flat]), *picked]
    return None


def _pick(old: list[tuple[int, int]], new: list[tuple[int, int]], start: int) -> list[ViewOp] | None:
    """The views that turn the dims `old` into `new`, each a size and a stride, by falling stride. None if none do.

    Each new dim walks along the old dim with the largest stride that is not above its own.
    """
    steps: list[ViewOp] = []
    dim, rest = 0, list(new)
    for size, unit in old:
        first, start = start // unit, start % unit  # a SymInt has no `divmod`
        walks = [(n, step // unit) for n, step in rest if step >= unit]
        if any(step % unit for _, step in rest[: len(walks)]):
            return None
        rest = rest[len(walks) :]
        if not 0 <= first < size - sum((n - 1) * step for n, step in walks):
            return None
        if not walks:
            steps.append(("select", dim, first))
            continue
        # Windows, outermost first: each takes its rows from the span that the remaining walks cover.
        spans = [1 + sum((n - 1) * step for n, step in walks[i:]) for i in range(len(walks) + 1)]
        tiles = _tiles(size, walks, first, dim)
        if tiles is not None:
            steps += tiles
        else:
            steps.append(("slice", dim, first, first + spans[0]))
            for i, (_, step) in enumerate(walks[:-1]):
                steps += [("unfold", dim + i, spans[i + 1], step), ("movedim", -1, dim + i + 1)]
            steps.append(("slice", dim + len(walks) - 1, None, None, walks[-1][1]))
        dim += len(walks)
    return None if rest or start else steps


def _tiles(size: int, walks: list[tuple[int, int]], first: int, dim: int) -> list[ViewOp] | None:
    """Express several walks along one dim as slices of a reshape, which keeps a split where windows would gather it."""
    bounds = [size, *(step for _, step in walks), 1]
    if len(walks) < 2 or any(a % b for a, b in pairwise(bounds)):
        return None
    factors = [a // b for a, b in pairwise(bounds)]
    starts = [first // unit % n for unit, n in zip(bounds[1:], factors, strict=True)]
    if any(at + n > factor for (n, _), at, factor in zip(walks, starts, factors, strict=False)):
        return None
    slices = [("slice", dim + i, starts[i], starts[i] + n) for i, (n, _) in enumerate(walks)]
    return [("unflatten", dim, factors), *slices, ("select", dim + len(walks), starts[-1])]


def repeated_dims(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The dims along which a tensor repeats one row, as `expand` makes it: several rows, and a stride of 0."""
    dims = []
    for dim, step in enumerate(stride):
        if (step == 0 if type(step) is int else statically_known_true(step == 0)) and guard_or_false(shape[dim] > 1):
            dims.append(dim)
    return dims
