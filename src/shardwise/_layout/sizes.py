"""Arithmetic on sizes. Every `int` here may be a SymInt, also one whose value is unknown while tracing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, sym_eq

_min, _max = (cast(Callable[[int, int], int], bound) for bound in (torch.sym_min, torch.sym_max))


def guard_or_false(condition: Any) -> bool:
    """Whether `condition` is true for this call. Tracing guards on the answer; unknown counts as false."""
    return condition if type(condition) is bool else symbolic_shapes.guard_or_false(condition)


def statically_known_true(condition: Any) -> bool:
    """Whether `condition` is true for every call that a graph may serve. Adds no guard."""
    return condition if type(condition) is bool else symbolic_shapes.statically_known_true(condition)


def equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two lists of sizes are equal for this call. Tracing guards on the answer."""
    # One guard for the whole sequence: a guard per entry would tie the graph to which entries differ.
    return a is b or (len(a) == len(b) and guard_or_false(sym_eq(tuple(a), tuple(b))))


def known(*sizes: int) -> bool:
    """Whether tracing knows these sizes' values. A choice that changes the traffic may rest on known sizes only."""
    return not has_free_unbacked_symbols([n for n in sizes if type(n) is not int])


def sym_min(a: int, b: int) -> int:
    return a if statically_known_true(a <= b) else b if statically_known_true(b <= a) else _min(a, b)


def sym_max(a: int, b: int) -> int:
    return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else _max(a, b)


def clamp(n: int, low: int, high: int) -> int:
    return sym_min(sym_max(n, low), high)


def bounded(n: int, low: int, high: int) -> int:
    """Clamp `n`, by guards where the values are known, since nested minima and maxima make tracing very slow."""
    if not known(n, low, high):
        return clamp(n, low, high)
    return low if guard_or_false(n < low) else high if guard_or_false(n > high) else n


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def cuts_of(sizes: Iterable[int]) -> list[int]:
    """Where each piece starts, and where the last one ends."""
    return list(accumulate(sizes, initial=0))


def sizes_between(cuts: Iterable[int]) -> tuple[int, ...]:
    """The inverse of `cuts_of`. The symbolic sum of the sizes is exactly the last cut minus the first."""
    return tuple(b - a for a, b in pairwise(cuts))


def independent_sizes(sizes: Sequence[int], own: int) -> list[int]:
    """The sizes that do not follow from the piece `own` and the total: all but that one and the next."""
    return [n for i, n in enumerate(sizes) if i not in (own, (own + 1) % len(sizes))]


def complete_sizes(essentials: Iterator[int], count: int, own: int, size: int, total: int) -> tuple[int, ...]:
    """The inverse of `independent_sizes`. The next piece gets the rest, so the symbolic sum is exactly `total`."""
    peer = (own + 1) % count
    sizes = [0 if i == peer else size if i == own else next(essentials) for i in range(count)]
    sizes[peer] = total - sum(sizes)
    return tuple(sizes)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor without gaps. `order` lists the dims from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        size = shape[dim]
        step = step * (size or 1 if type(size) is int else _max(size, 1))
    return tuple(strides)
