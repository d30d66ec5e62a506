"""How a tensor lies on a mesh. Every rank knows every piece's size, so all ranks plan and fail alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from shardwise._layout import cuts, formulas
from shardwise._layout.formulas import Sizes, StaticSizes, cut_of, flatten, same_sizes, static_part, total_of
from shardwise._layout.sizes import equal, statically_known_true

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class MeshInfo:
    """A mesh as plain data. There is one object per `key`, so meshes compare by identity."""

    key: str
    shape: Shape
    ranks: tuple[int, ...]
    """The world ranks of the mesh, in row-major order."""
    coordinate: tuple[int, ...]
    """This rank's coordinate."""
    groups: tuple[str, ...]
    """The name of this rank's process group along each axis."""
    names: tuple[str, ...] | None = None
    keeps_split: bool = False
    """Whether the tensors on it come from a split model, so that their large results stay split."""

    @cached_property
    def whole(self) -> Layout:
        """The layout of a plain tensor."""
        return Layout(self)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape)))

    def count(self, axes: Iterable[int]) -> int:
        """The number of ranks in a group along `axes`."""
        return math.prod(self.shape[axis] for axis in axes)

    def index(self, axes: Iterable[int], at: Sequence[int] | None = None) -> int:
        """The row-major position along `axes` of the rank at coordinate `at`, by default this rank."""
        at, index = at or self.coordinate, 0
        for axis in axes:
            index = index * self.shape[axis] + at[axis]
        return index

    def along(self, axes: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """The coordinates that differ from this rank's along `axes` only, in row-major order."""
        return product(*(range(n) if a in axes else (self.coordinate[a],) for a, n in enumerate(self.shape)))

    def rank_at(self, at: Sequence[int]) -> int:
        """The world rank at the coordinate `at`."""
        return self.ranks[self.index(self.axes, at)]


class StaticSplit(NamedTuple):
    """A `Split` without its numbers: the part that a compiled graph is specialised on."""

    dim: int
    axes: tuple[int, ...]
    strided: bool
    sizes: StaticSizes


class Split(NamedTuple):
    """How one dim is cut over the mesh axes `axes`, into pieces of `sizes` rows.

    The dim is seen as two factors (outer, sum(sizes)), of which the second is cut. `outer` exceeds 1 once a split dim
    is flattened into the dims before it: flattening a (2, 10) tensor whose last dim is cut into (7, 3) gives `outer=2`,
    and the first rank then holds rows 0 to 6 and 10 to 16. Flattening two split dims leaves two splits on one dim,
    whose size is then the product of both extents.
    """

    dim: int
    axes: tuple[int, ...]
    sizes: Sizes
    outer: int = 1

    @staticmethod
    def chunked(dim: int, axes: tuple[int, ...], total: int, mesh: MeshInfo) -> Split:
        """Split `total` rows as `torch.chunk` would."""
        return Split(dim, axes, cuts.chunks(total, mesh.count(axes)))

    @staticmethod
    def one_row(axes: tuple[int, ...], owner: int, mesh: MeshInfo) -> Split:
        """Split a dim 0 of size 1, so that the rank at position `owner` along `axes` has its only row."""
        return Split(0, axes, tuple(int(i == owner) for i in range(mesh.count(axes))))

    @property
    def total(self) -> int:
        return total_of(self.sizes)

    @property
    def extent(self) -> int:
        """The size of the dim, or of this split's factor of it."""
        return self.outer * self.total

    @property
    def strided(self) -> bool:
        """Whether a piece may be several ranges of the dim, because of an outer factor."""
        return not statically_known_true(self.outer == 1)

    def at(self, dim: int) -> Split:
        """The same split, on another dim."""
        return self if dim == self.dim else self._replace(dim=dim)

    def size(self, mesh: MeshInfo) -> int:
        """The size of this rank's piece, without the outer factor."""
        return self.sizes[mesh.index(self.axes)]

    def start(self, mesh: MeshInfo) -> int:
        """The row at which this rank's piece starts."""
        return cut_of(self.sizes, mesh.index(self.axes))

    def rows(self, index: int) -> slice:
        """The rows of piece `index`."""
        start = cut_of(self.sizes, index)
        return slice(start, start + self.sizes[index])

    def recut(self, total: int, shift: int = 0, times: int = 1, per: int = 1) -> Split:
        """The split of `total` rows that has each cut at ceil((cut * times + shift) / per)."""
        sizes = cuts.recut(self.sizes, total, shift, times, per)
        return self if sizes is self.sizes else self._replace(sizes=sizes)

    def scaled(self, factor: int) -> Split:
        return self._replace(sizes=cuts.scaled(self.sizes, factor))

    @property
    def static(self) -> StaticSplit:
        return StaticSplit(self.dim, self.axes, self.strided, static_part(self.sizes))

    @property
    def flat_sizes(self) -> Sequence[int]:
        """The numbers that `static` leaves out."""
        return [*flatten(self.sizes), self.outer] if self.strided else flatten(self.sizes)

    @staticmethod
    def unflatten(static: StaticSplit, numbers: Iterator[int], traced: bool = False) -> Split:
        """Rebuild a split from its static part and the front of `numbers`."""
        dim, axes, strided, sizes = static
        return Split(dim, axes, formulas.unflatten(sizes, numbers, traced), next(numbers) if strided else 1)


class Layout(NamedTuple):
    """How a tensor lies on a mesh: which dims are cut, and along which axes the ranks hold partial values.

    Along a mesh axis that is in neither `splits` nor `partials`, the ranks hold equal copies.
    """

    mesh: MeshInfo
    splits: tuple[Split, ...] = ()
    """The splits, sorted by dim, and within a dim from the outer factor to the inner."""
    partials: tuple[tuple[int, str], ...] = ()
    """Each axis along which the ranks hold partial values, with the op that reduces them, sorted by axis."""

    @property
    def is_whole(self) -> bool:
        """Whether every rank holds the whole tensor."""
        return not (self.splits or self.partials)

    @property
    def split_axes(self) -> set[int]:
        return axes_of(self.splits)

    @property
    def split_dims(self) -> list[int]:
        """The dims that are split, in rising order and each once."""
        return dims_of(self.splits)

    @property
    def reduced(self) -> Layout:
        """The layout with every reduction done. Gradients have this layout."""
        return self._replace(partials=()) if self.partials else self

    @property
    def as_sums(self) -> Layout:
        """The layout in which every pending reduction is a sum."""
        if not self.partials or all(op == "sum" for _, op in self.partials):
            return self
        return self.summed_over(axis for axis, _ in self.partials)

    def summed_over(self, axes: Iterable[int]) -> Layout:
        """The layout with partial sums along `axes`, in place of any partial values that it has."""
        return self._replace(partials=tuple((axis, "sum") for axis in sorted(axes)))

    def with_splits(self, splits: Iterable[Split]) -> Layout:
        return self._replace(splits=tuple(sorted(splits, key=lambda split: split.dim)))

    def on(self, dim: int) -> tuple[Split, ...]:
        """The splits of `dim`."""
        return tuple([split for split in self.splits if split.dim == dim])

    def off(self, *dims: int) -> tuple[Split, ...]:
        """The splits of all dims but `dims`."""
        return tuple(split for split in self.splits if split.dim not in dims)

    def without(self, *dims: int) -> Layout:
        """The layout in which `dims` are whole."""
        return self._replace(splits=self.off(*dims))

    def plain_split(self, dim: int) -> Split | None:
        """The split of `dim`, if it gives each rank one range of that dim."""
        found = self.on(dim)
        return found[0] if len(found) == 1 and not found[0].strided else None

    def local_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of this rank's piece of a tensor of `shape`."""
        local, last = list(shape), None
        for split in self.splits:
            size = split.outer * split.size(self.mesh)
            local[split.dim] = size * local[split.dim] if split.dim == last else size
            last = split.dim
        return tuple(local)

    def whole_shape(self, local_shape: Sequence[int]) -> Shape:
        """The shape of the tensor of which this rank's piece has `local_shape`."""
        shape, last = list(local_shape), None
        for split in self.splits:
            shape[split.dim] = shape[split.dim] * split.extent if split.dim == last else split.extent
            last = split.dim
        return tuple(shape)

    def matches(self, other: Layout) -> bool:
        """Whether two layouts on one mesh are equal. Unlike `==`, this is safe on SymInts."""
        return self is other or (self.partials == other.partials and same_splits(self.splits, other.splits))

    @property
    def static(self) -> StaticLayout:
        return StaticLayout(self.mesh.key, tuple([split.static for split in self.splits]), self.partials)

    @property
    def flat_sizes(self) -> list[int]:
        """The numbers that `static` leaves out."""
        return [n for split in self.splits for n in split.flat_sizes]


class StaticLayout(NamedTuple):
    """A layout without its sizes: the part that a compiled graph is specialised on.

    A graph takes the sizes as a flat list of symbols, `Layout.flat_sizes`, so that one graph serves every split. `mesh`
    is the mesh's key.
    """

    mesh: str
    splits: tuple[StaticSplit, ...]
    partials: tuple[tuple[int, str], ...]

    def unflatten(self, mesh: MeshInfo, numbers: Iterator[int], traced: bool = False) -> Layout:
        """Rebuild the layout, taking its sizes from the front of `numbers`."""
        return Layout(mesh, tuple(Split.unflatten(static, numbers, traced) for static in self.splits), self.partials)


def axes_of(splits: Iterable[Split]) -> set[int]:
    return {axis for split in splits for axis in split.axes}


def dims_of(splits: Iterable[Split]) -> list[int]:
    return list(dict.fromkeys(split.dim for split in splits))


def same_splits(ours: Sequence[Split], theirs: Sequence[Split]) -> bool:
    """Whether two lists of splits are equal. This is safe on SymInts."""
    if [(s.dim, s.axes) for s in ours] != [(s.dim, s.axes) for s in theirs]:
        return False
    differing = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not b]
    return all(same_sizes(a.sizes, b.sizes) and equal([a.outer], [b.outer]) for a, b in differing)


def only_cuts(source: Layout, target: Layout) -> bool:
    """Whether `target` keeps every split of `source`, and adds splits on whole dims only."""
    return all(same_splits(source.on(split.dim), target.on(split.dim)) for split in source.splits)
