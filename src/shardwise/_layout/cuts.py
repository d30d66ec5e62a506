"""The ways in which the sizes of one split follow from those of others.

Each function returns the new sizes. Its `Formula` class says where a cut lies, given the cut's index, so that tracing
need not work out the sizes of all ranks.
"""

from typing import Any

from shardwise._layout import formulas
from shardwise._layout.formulas import Chunks, Formula, Sizes, chunk_cut, is_constant, total_of
from shardwise._layout.sizes import bounded, ceil_div, equal, guard_or_false, statically_known_true, sym_min


def chunks(total: int, count: int) -> Sizes:
    """`torch.chunk`'s sizes, with empty pieces at the end to make up `count`."""
    return Chunks.of(count, total)


class _Subdivided(Formula):
    def inner_cut(self, index: int) -> int:
        (source,) = self.sources
        count = self.pieces // len(source)
        piece, part = divmod(index, count)
        return self.source_cut(piece) + (chunk_cut(part, count, source[piece]) if part else 0)


def subdivided(sizes: Sizes, count: int) -> Sizes:
    """Cut each piece into `count` chunks. For 2 chunks, (5, 2) becomes (3, 2, 1, 1)."""
    return chunks(sizes[0], count) if len(sizes) == 1 else _Subdivided.of(len(sizes) * count, total_of(sizes), (sizes,))


class _Even(Formula):
    def inner_cut(self, index: int) -> int:
        return index * (self.total // self.pieces) + sym_min(self.total % self.pieces, index)


def even(total: int, count: int) -> Sizes:
    """`count` sizes that add up to `total` and differ by at most 1, larger ones first."""
    return _Even.of(count, total)


class _Recut(Formula):
    def inner_cut(self, index: int) -> int:
        shift, times, per = self.params
        return bounded(ceil_div(self.source_cut(index) * times + shift, per), 0, self.total)


def recut(sizes: Sizes, total: int, shift: int = 0, times: int = 1, per: int = 1) -> Sizes:
    """The sizes of `total` rows with each cut at ceil((cut * times + shift) / per), or as near as it can be."""
    # A formula's kind must not depend on which symbols tracing has fixed so far.
    test = statically_known_true if type(sizes) is tuple else guard_or_false
    if test(shift == 0) and test(times == per) and test(total == total_of(sizes)):
        return sizes
    return _Recut.of(len(sizes), total, (sizes,), shift, times, per)


class _Padded(Formula):
    def inner_cut(self, index: int) -> int:
        return self.source_cut(index) + self.params[0]


def padded(sizes: Sizes, before: int, after: int) -> Sizes:
    """`sizes` with `before` rows added to the first piece, and `after` rows to the last."""
    return _Padded.of(len(sizes), total_of(sizes) + before + after, (sizes,), before)


class _Summed(Formula):
    def inner_cut(self, index: int) -> int:
        return sum(self.source_cut(index, source) for source in range(len(self.sources)))


def summed(*sizes: Sizes) -> Sizes:
    """Add the sizes of several splits piece by piece."""
    return _Summed.of(len(sizes[0]), sum(map(total_of, sizes)), sizes)


class _Scaled(Formula):
    """Sizes times a factor. They are given as products, since sympy would not reduce a difference of cuts to one."""

    def inner_cut(self, index: int) -> int:
        return self.source_cut(index) * self.params[0]

    def __getitem__(self, index: Any) -> Any:
        return self.listed()[index] if isinstance(index, slice) else self.sources[0][index] * self.params[0]

    def listed(self) -> tuple[int, ...]:
        return tuple(size * self.params[0] for size in self.sources[0])


def scaled(sizes: Sizes, factor: int) -> Sizes:
    """Multiply each size by `factor`."""
    if type(sizes) is _Scaled:
        return scaled(sizes.sources[0], sizes.params[0] * factor)
    if type(sizes) is not tuple and guard_or_false(factor == 1):
        return sizes
    return _Scaled.of(len(sizes), total_of(sizes) * factor, (sizes,), factor)


def divided(sizes: Sizes, total: int, times: int, per: int) -> Sizes | None:
    """Multiply each size by `times / per`, for a new sum of `total`. None unless all are known to divide evenly."""
    if type(sizes) is _Scaled and guard_or_false(sizes.params[0] * times % per == 0):
        return scaled(sizes.sources[0], sizes.params[0] * times // per)
    listed = type(sizes) is tuple and (len(sizes) <= formulas.LISTED or not is_constant(sizes))
    if not listed and not (is_constant(sizes) and is_constant((times, per))):
        return None
    if not equal([size * times % per for size in sizes], [0] * len(sizes)):
        return None
    return recut(sizes, total, 0, times, per)
