"""What look-ups and scatters share: which rows a call names, and which rank handles which of its indices."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.arranging import also_over, axes_on, longest
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._ops.indexing.index_cache import with_cached_routing
from shardwise._ops.indexing.remote_rows import with_routing
from shardwise._ops.indexing.routing import SplitTable
from shardwise._ops.pieces import own_piece
from shardwise._tensor.local import layout_on
from shardwise._torch.dispatcher import tracking_versions


class IndexExpr(NamedTuple):
    """Any indexing op, written as `x[indices]`. Its result has the dims of `shape` and the free dims of `x`.

    For `x.index_select(1, index)` with `x` of shape (2, 9, 4) and 5 indices, `dims` and `result_dims` are [1], `shape`
    is (5,), and the free dims are 0 and 2. For a scatter, the "result" is the values that are written.
    """

    x: Tensor
    dims: list[int]
    """The dims of `x` that are indexed. The others are free."""
    indices: list[Tensor]
    """One index for each of `dims`. They have as many dims as `shape`, and broadcast to it."""
    shape: Shape
    result_dims: list[int]
    """Where the dims of `shape` are in the result."""
    wraps: bool
    """Whether negative indices count from the end."""

    @property
    def free(self) -> list[int]:
        return [dim for dim in range(self.x.ndim) if dim not in self.dims]

    @property
    def free_result_dims(self) -> list[int]:
        return [dim for dim in range(len(self.result_dims) + len(self.free)) if dim not in self.result_dims]

    @property
    def result_shape(self) -> Shape:
        sizes = [*self.shape, *(self.x.shape[dim] for dim in self.free)]
        return tuple(
            n for _, n in sorted(zip(self.result_dims + self.free_result_dims, sizes, strict=True), key=lambda p: p[0])
        )

    def broadcasts(self, index: Tensor, dim: int) -> bool:
        """Return whether `index` has size 1 along `dim`, where `shape` has not."""
        return guard_or_false(index.shape[dim] == 1) and not guard_or_false(self.shape[dim] == 1)

    def index_splits(self, mesh: MeshInfo) -> list[list[Split]]:
        """Return the splits of each index, without those of dims along which it broadcasts."""
        return [[s for s in layout_on(mesh, i).splits if not self.broadcasts(i, s.dim)] for i in self.indices]


def index_select_expr(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> IndexExpr | None:
    """Return the expression for `x.index_select(dim, index)`, or None if the operands have the wrong dims."""
    if not x.ndim or index.ndim > 1:
        return None
    dim, index = dim % x.ndim, _with_dims(index, 1)
    return IndexExpr(x, [dim], [index], tuple(index.shape), [dim], wraps)


def gather_expr(call: Call) -> IndexExpr | None:
    """Return the expression for a call of `gather` or `scatter`, or None if the index does not fit.

    An index that is expanded along a dim names whole rows, and that dim is free.
    """
    x, index = call.x, call["index"]
    if not x.ndim or index.ndim != x.ndim or index.is_floating_point():
        return None
    dim, layout = call["dim"] % x.ndim, layout_on(call.mesh, index)

    def is_free(d: int) -> bool:
        repeats = statically_known_true(index.stride(d) == 0) or guard_or_false(index.shape[d] == 1)
        return (
            repeats
            and not layout.on(d)
            and guard_or_false(index.shape[d] == x.shape[d])
            and guard_or_false(x.shape[d] > 0)
        )

    dims = [d for d in range(x.ndim) if d == dim or not is_free(d)]
    with tracking_versions():  # the view's version tells whether its routing still holds
        for d in reversed(range(x.ndim)):
            index = index if d in dims else index.select(d, 0)
    indices = [index if d == dim else arange_along(index, at) for at, d in enumerate(dims)]
    return IndexExpr(x, dims, indices, tuple(index.shape), dims, False)


def advanced_index_expr(x: Tensor, lists: Sequence[Tensor | None]) -> IndexExpr | None:
    """Return the expression for `x[lists]`, or None unless all indices are integer tensors."""
    given = {dim: index for dim, index in enumerate(lists) if index is not None}
    if not given or any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return None
    shape, dims = tuple(torch.broadcast_shapes(*(index.shape for index in given.values()))), list(given)
    indices = [_with_dims(index, len(shape)) for index in given.values()]
    at = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    return IndexExpr(x, dims, indices, shape, list(range(at, at + len(shape))), True)


def _with_dims(index: Tensor, ndim: int) -> Tensor:
    while index.ndim < ndim:
        with tracking_versions():
            index = index.unsqueeze(0)
    return index


def arange_along(like: Tensor, dim: int) -> Tensor:
    """Return each element's position along `dim`, as a plain tensor that broadcasts to `like`."""
    return torch.arange(like.shape[dim], device=like.device).view([-1 if d == dim else 1 for d in range(like.ndim)])


class IndexPlan(NamedTuple):
    """The layouts in which the ranks evaluate an `IndexExpr`."""

    expr: IndexExpr
    source: Layout
    """The layout of `expr.x`."""
    index_layout: Layout
    """A layout for `expr.shape`, which says which rank handles which indices."""

    @classmethod
    def of(cls, expr: IndexExpr, layout: Layout, index_layout: Layout) -> "IndexPlan | None":
        """Plan `expr` for an `x` that lies as in `layout`. Return None if an index would have to be gathered."""
        for index, offer in zip(expr.indices, expr.index_splits(layout.mesh), strict=True):
            kept = {axis for s in index_layout.splits if not expr.broadcasts(index, s.dim) for axis in s.axes}
            if any(set(s.axes) - kept and not guard_or_false(s.extent == 1) for s in offer):
                return None
        # An axis cannot split both the indices and a free dim.
        lost = {axis for s in layout.off(*expr.dims) if set(s.axes) & index_layout.split_axes for axis in s.axes}
        return cls(expr, layout, index_layout).with_rows_split_over(lost)

    def with_rows_split_over(self, axes: Iterable[int]) -> "IndexPlan":
        """Return this plan with `axes` moved to the longest indexed dim of `x`."""
        shape, dims = tuple(self.expr.x.shape), self.expr.dims
        dim = longest(shape, dims) if axes else None
        dim = dims[0] if dim is None else dim
        return self._replace(source=also_over(self.source, dim, shape[dim], axes))

    @property
    def replicated_axes(self) -> tuple[int, ...]:
        """The mesh axes that split the rows but not the indices, so that their ranks name the same rows."""
        return tuple(axis for axis in axes_on(self.source, self.expr.dims) if axis not in self.index_layout.split_axes)

    @property
    def result_layout(self) -> Layout:
        """The layout of the result of `x[indices]`."""
        expr = self.expr
        free = dict(zip(expr.free, expr.free_result_dims, strict=True))
        splits = [s.at(expr.result_dims[s.dim]) for s in self.index_layout.splits]
        return self.index_layout.with_splits([*splits, *(s.at(free[s.dim]) for s in self.source.off(*expr.dims))])

    def route(self, replicated_axes: tuple[int, ...] = ()) -> tuple[SplitTable, list[Tensor]]:
        """Return the indexed dims as a table with a handle to its routing, and this rank's pieces of the indices."""
        expr, device = self.expr, self.expr.x.device
        indices = [own_piece(index, self._layout_of(index)).to(device) for index in expr.indices]
        table = SplitTable.of(expr.x.shape, self.source, expr.dims, expr.wraps, replicated_axes)
        if len(indices) > 1:
            return with_routing(table, indices), indices
        return with_cached_routing(table, expr.indices[0], self.index_layout, indices[0]), indices

    def _layout_of(self, index: Tensor) -> Layout:
        return self.index_layout.with_splits(
            s for s in self.index_layout.splits if not self.expr.broadcasts(index, s.dim)
        )


def to_front(x: Tensor, dims: list[int]) -> Tensor:
    """Move `dims` to the front of `x`, without an op if they are there already."""
    return x if dims == list(range(len(dims))) else x.movedim(dims, list(range(len(dims))))


def from_front(x: Tensor, dims: list[int]) -> Tensor:
    """Move the leading dims of `x` to `dims`, which undoes `to_front`."""
    return x if dims == list(range(len(dims))) else x.movedim(list(range(len(dims))), dims)
