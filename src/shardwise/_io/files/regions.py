"""This module has the index arithmetic of stored arrays: regions, boxes, slabs and channels.

A `Region` says which indices of each dim the user wants, and plans the reads that fetch them. `slabs` divides a box
into parts of a bounded size. `Channels` place variables along the first dim of a tensor. Beside a variable without
levels, one with levels has a channel for each level: `t2m(lat, lon)` and `t(level, lat, lon)` with 3 levels make 4.
"""

import operator
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from shardwise._layout.held import Slices
from shardwise._layout.sizes import ceil_div

T = TypeVar("T")

SLAB_BYTES = 1 << 22
"""One read or write spans at most this many bytes of the array, unless a single chunk is larger."""


Chunking = Sequence[int | tuple[int, ...]]
"""A chunking has for each dim the length of a stored chunk, or the lengths of all chunks, as dask has them."""

Runs = list[tuple[int, range]]
"""Runs are the wanted indices of one stored dim, as ranges, each with its first position in the result."""


class Selection(NamedTuple):
    """A selection says which of the values of one read are wanted, and where they go in the result."""

    take: Slices
    """This box of the values that were read is wanted."""
    flipped: list[int]
    """The region goes backwards along these dims."""
    place: Slices
    """The values go to this box of the result."""

    def of(self, values: Tensor) -> Tensor:
        return values[self.take].flip(self.flipped) if self.flipped else values[self.take]


class Region(NamedTuple):
    """A region is the part of a stored array that the user has asked for, with the wanted indices of each dim.

    As in xarray, each dim is indexed on its own, also by lists. A dim that is indexed by an int is dropped.
    """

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
        """Return the part of the region within `box`, which indexes the region's own shape and not the array's."""
        rows = iter(box)
        return Region(tuple(pick if isinstance(pick, int) else pick[next(rows)] for pick in self.picks))

    def meets(self, box: Slices) -> bool:
        """Return whether the region has an element in a box of the array."""
        return 0 not in self.shape and all(map(_runs_within, map(_runs_of, self.picks), box))

    def as_box(self) -> Slices:
        """Return the region as a box of the array, or raise if it has gaps."""
        runs = [_runs_of(pick) for pick in self.picks]
        if any(len(found) != 1 or found[0][1].step != 1 for found in runs):
            raise ValueError("a region to write must consist of ints, and of slices without a step")
        return tuple(slice(run.start, run.start + len(run)) for ((_, run),) in runs)

    def reads(
        self, shape: Sequence[int], chunking: Chunking | None, itemsize: int
    ) -> Iterator[tuple[Slices, list[Selection]]]:
        """Yield the boxes of the array to read, each with the selections from it.

        No two boxes touch the same chunk. Dropped dims are kept, with a size of 1.
        """
        runs = [_runs_of(pick) for pick in self.picks]
        if 0 in self.shape:
            return
        for slab in slabs(shape, chunking, itemsize, tuple(map(_span, runs))):
            inside = list(map(_runs_within, runs, slab))
            if all(inside):
                box = tuple(map(_span, inside))
                yield box, [_selection(choice, box) for choice in product(*inside)]


def indices_by_dim(region: Any, ndim: int, names: Sequence[str]) -> list[Any]:
    """Return an index for each dim, from a dict by a dim's name or position, or from a numpy-style index."""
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
    """Convert a region to Python's own types, whose `repr` neither abbreviates a long index nor names a device."""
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
    """Check the user's index of one dim, and return it with no negative positions."""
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


def _runs_within(runs: Runs, rows: slice) -> Runs:
    """Return the parts of the runs whose indices lie within `rows`."""
    found = []
    for position, run in runs:
        if run.step > 0:
            first, last = bisect_left(run, rows.start), bisect_left(run, rows.stop)
        else:
            first, last = (bisect_left(run, 1 - edge, key=operator.neg) for edge in (rows.stop, rows.start))
        if last > first:
            found.append((position + first, run[first:last]))
    return found


def _selection(choice: Sequence[tuple[int, range]], box: Slices) -> Selection:
    """Return the selection of one run for each dim from the values of `box`."""
    spans = [_span([chosen]) for chosen in choice]
    return Selection(
        tuple(
            slice(span.start - rows.start, span.stop - rows.start, abs(run.step))
            for span, rows, (_, run) in zip(spans, box, choice, strict=True)
        ),
        [dim for dim, (_, run) in enumerate(choice) if run.step < 0],
        tuple(slice(position, position + len(run)) for position, run in choice),
    )


def extent_of(box: Slices) -> list[int]:
    return [rows.stop - rows.start for rows in box]


def overlap(a: Slices, b: Slices) -> Slices | None:
    """Return the intersection of two boxes, or None if it is empty."""
    box = tuple(slice(max(i.start, j.start), min(i.stop, j.stop)) for i, j in zip(a, b, strict=True))
    return box if all(rows.start < rows.stop for rows in box) else None


def within(box: Slices, outer: Slices) -> Slices:
    """Return `box` with its indices counted from the start of `outer`."""
    return tuple(slice(i.start - j.start, i.stop - j.start) for i, j in zip(box, outer, strict=True))


def slabs(shape: Sequence[int], chunking: Chunking | None, itemsize: int, box: Slices) -> Iterator[Slices]:
    """Divide a box into slabs of about `SLAB_BYTES`, with every cut on a boundary between stored chunks."""
    if any(rows.stop <= rows.start for rows in box):
        return
    chunking, budget = chunking or [1] * len(shape), SLAB_BYTES // itemsize
    longest = [n if isinstance(n, int) else max(n) for n in chunking]
    for n in longest:
        budget //= n
    ranges: list[list[slice]] = []
    for dim in reversed(range(len(shape))):
        count = max(min(budget, ceil_div(shape[dim], longest[dim])), 1)
        ranges, budget = [_ranges(box[dim], chunking[dim], count), *ranges], budget // count
    yield from product(*ranges)


def _ranges(rows: slice, chunks: int | tuple[int, ...], count: int) -> list[slice]:
    """Divide `rows` after every `count` chunks."""
    if isinstance(chunks, int):
        step = chunks * count
        cuts: Sequence[int] = range((rows.start // step + 1) * step, rows.stop, step)
    else:
        cuts = sorted({cut for cut in list(accumulate(chunks, initial=0))[::count] if rows.start < cut < rows.stop})
    return [slice(start, stop) for start, stop in pairwise([rows.start, *cuts, rows.stop])]


class Channels(NamedTuple):
    """One variable takes this range of indices along the first dim of a stacked tensor."""

    start: int
    stop: int
    level: int | None = None
    """If the variable has levels, this is their position among its dims."""

    def within(self, rows: slice) -> "Channels":
        """Return the channels that are among `rows`, counted from the first of `rows`."""
        start, stop = (min(max(n, rows.start), rows.stop) - rows.start for n in (self.start, self.stop))
        return Channels(start, stop, self.level)

    def of(self, x: Tensor) -> Tensor:
        """Return a view of the variable's values in `x`, with the dims in the variable's own order."""
        return x[self.start] if self.level is None else x[self.start : self.stop].movedim(0, self.level)


def level_dims(dims: Sequence[Sequence[str]]) -> list[int | None]:
    """Return for each variable the position of its dim of levels, or None. `dims` has each one's dim names.

    The levels are the one dim that a variable has beyond the variable with the fewest dims.
    """
    fewest = min(dims, key=len)
    extra = [[at for at, name in enumerate(names) if name not in fewest] for names in dims]
    has_levels = [bool(fewest) and len(found) == len(names) - len(fewest) == 1 for found, names in zip(extra, dims)]
    return [found[0] if has else None for found, has in zip(extra, has_levels, strict=True)]


def without_level(dims: Sequence[T], level: int | None) -> tuple[T, ...]:
    """Return a variable's shape, or the names of its dims, without its dim of levels."""
    return tuple(dim for at, dim in enumerate(dims) if at != level)


def channels_of(counts: Sequence[int], levels: Sequence[int | None]) -> list[Channels]:
    """Lay out variables that have these numbers of channels one after another."""
    return [Channels(stop - n, stop, level) for stop, n, level in zip(accumulate(counts), counts, levels, strict=True)]
