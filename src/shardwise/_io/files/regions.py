"""A region of a stored array: which indices of each dim are wanted, and the reads that fetch them."""

import operator
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardwise._io.files.slabs import Unit, slabs
from shardwise._layout.held import Slices

Runs = list[tuple[int, range]]
"""Indices of a stored dim, each run with its first position in the result."""


class Part(NamedTuple):
    """Some values of one read."""

    take: Slices
    """Where they are among those read."""
    flipped: list[int]
    place: Slices
    """Where they go."""

    def of(self, values: Tensor) -> Tensor:
        return values[self.take].flip(self.flipped) if self.flipped else values[self.take]


class Region(NamedTuple):
    """As in xarray, each dim is indexed on its own, also by lists. A dim that is indexed by an int is dropped."""

    picks: tuple[int | range | tuple[int, ...], ...]

    @staticmethod
    def of(region: Any, shape: Sequence[int], names: Sequence[str] = ()) -> "Region":
        return Region(tuple(map(_picked, indices_by_dim(region, len(shape), names), shape, range(len(shape)))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(pick) for pick in self.picks if not isinstance(pick, int))

    @property
    def dropped(self) -> list[int]:
        return [dim for dim, pick in enumerate(self.picks) if isinstance(pick, int)]

    def narrowed(self, box: Slices) -> "Region":
        """To a box of the region's own shape."""
        rows = iter(box)
        return Region(tuple(pick if isinstance(pick, int) else pick[next(rows)] for pick in self.picks))

    def meets(self, box: Slices) -> bool:
        """Whether the region has an element in a box of the array."""
        return 0 not in self.shape and all(map(_within, map(_runs_of, self.picks), box))

    def as_box(self) -> Slices:
        runs = [_runs_of(pick) for pick in self.picks]
        if any(len(found) != 1 or found[0][1].step != 1 for found in runs):
            raise ValueError("a region to write must consist of ints, and of slices without a step")
        return tuple(slice(run.start, run.start + len(run)) for ((_, run),) in runs)

    def reads(self, shape: Sequence[int], unit: Unit | None, itemsize: int) -> Iterator[tuple[Slices, list[Part]]]:
        """Boxes of the array of which no two touch the same chunk. Dropped dims are kept, with a size of 1."""
        runs = [_runs_of(pick) for pick in self.picks]
        if 0 in self.shape:
            return
        for slab, _ in slabs(shape, unit, itemsize, tuple(map(_span, runs))):
            inside = list(map(_within, runs, slab))
            if all(inside):
                box = tuple(map(_span, inside))
                yield box, [_part(choice, box) for choice in product(*inside)]


def indices_by_dim(region: Any, ndim: int, names: Sequence[str]) -> list[Any]:
    """From a dict by a dim's name or position, or from what numpy takes between brackets."""
    if isinstance(region, Mapping):
        if unknown := [key for key in region if key not in names and key not in range(-ndim, ndim)]:
            known = f"the dims {tuple(names)}" if names else f"{ndim} dim(s) without names"
            raise ValueError(f"the region names {unknown}, but it has {known}")
        given = {(names.index(key) if key in names else key % ndim): index for key, index in region.items()}
        return [given.get(dim, slice(None)) for dim in range(ndim)]
    indices = [] if region is None else list(region) if isinstance(region, tuple) else [region]
    gap = next((at for at, index in enumerate(indices) if index is Ellipsis), len(indices))
    before, after = indices[:gap], indices[gap + 1 :]
    if len(before) + len(after) > ndim:
        raise ValueError(f"the region has {len(before) + len(after)} indices, but it has {ndim} dim(s)")
    return [*before, *[slice(None)] * (ndim - len(before) - len(after)), *after]


def as_builtins(region: Any) -> Any:
    """A region in Python's own types, whose `repr` neither abbreviates a long index nor names a device."""
    if isinstance(region, Mapping):
        return {key: as_builtins(region[key]) for key in sorted(region, key=str)}
    if isinstance(region, slice):
        return slice(*map(as_builtins, (region.start, region.stop, region.step)))
    if isinstance(region, tuple | list):
        return (tuple if isinstance(region, tuple) else list)(map(as_builtins, region))
    if isinstance(region, Tensor):
        return region.tolist()
    return np.asarray(region).tolist() if hasattr(region, "__array__") else region


def _picked(index: Any, size: int, dim: int) -> int | range | tuple[int, ...]:
    if isinstance(index, slice):
        return range(size)[index]
    wanted = np.asarray(index.tolist() if isinstance(index, Tensor) else index)
    if wanted.ndim > 1 or (wanted.size and wanted.dtype.kind not in "iu"):
        raise TypeError(f"the region has {index!r} for dim {dim}. Give positions: an int, a slice or a list of ints")
    if outside := [at for at in wanted.ravel().tolist() if not -size <= at < size]:
        raise IndexError(f"the region has the index {outside[0]} for dim {dim}, whose size is {size}")
    return tuple(at % size for at in wanted.tolist()) if wanted.ndim else int(wanted) % size


def _runs_of(pick: int | range | tuple[int, ...]) -> Runs:
    if isinstance(pick, range):
        return [(0, pick)]
    runs: Runs = []
    for position, index in enumerate([pick] if isinstance(pick, int) else pick):
        if runs and runs[-1][1].stop == index:
            runs[-1] = runs[-1][0], range(runs[-1][1].start, index + 1)
        else:
            runs.append((position, range(index, index + 1)))
    return runs


def _span(runs: Runs) -> slice:
    ends = [index for _, run in runs for index in (run[0], run[-1])]
    return slice(min(ends), max(ends) + 1)


def _within(runs: Runs, rows: slice) -> Runs:
    found = []
    for position, run in runs:
        if run.step > 0:
            first, last = bisect_left(run, rows.start), bisect_left(run, rows.stop)
        else:
            first, last = (bisect_left(run, 1 - edge, key=operator.neg) for edge in (rows.stop, rows.start))
        if last > first:
            found.append((position + first, run[first:last]))
    return found


def _part(choice: Sequence[tuple[int, range]], box: Slices) -> Part:
    spans = [_span([chosen]) for chosen in choice]
    return Part(
        tuple(
            slice(span.start - rows.start, span.stop - rows.start, abs(run.step))
            for span, rows, (_, run) in zip(spans, box, choice, strict=True)
        ),
        [dim for dim, (_, run) in enumerate(choice) if run.step < 0],
        tuple(slice(position, position + len(run)) for position, run in choice),
    )
