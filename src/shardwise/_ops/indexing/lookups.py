"""Ops that read a split tensor by global indices. The result is split as the index is, and only named rows travel."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout
from shardwise._layout.arranging import also_over, axes_on, longest, merge_splits
from shardwise._layout.sizes import guard_or_false, known
from shardwise._ops.indexing.masks import index_by_mask
from shardwise._ops.indexing.plan import (
    IndexExpr,
    IndexPlan,
    advanced_index_expr,
    from_front,
    gather_expr,
    index_select_expr,
    to_front,
)
from shardwise._ops.indexing.remote_rows import distributed_gather
from shardwise._ops.indexing.rules import gather_labels
from shardwise._ops.pieces import call_with, shared_piece, wrap_result
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local


def look_up(call: Call, expr: IndexExpr | None) -> Any:
    """Return the result of `call`, which computes `expr`, by fetching rows from their owners.

    It returns NotImplemented if no indexed dim is split, or if an index would have to be gathered.
    """
    layout = call.layout.reduced
    if expr is None or not axes_on(layout, expr.dims):
        return NotImplemented
    index_layout = merge_splits(call.mesh, expr.shape, expr.index_splits(call.mesh))
    plan = IndexPlan.of(expr, layout, index_layout if index_layout.splits else _cut_like_rows(expr, layout))
    if plan is None:
        return NotImplemented
    local = to_front(shared_piece(expr.x, plan.source, plan.index_layout), expr.dims)
    table, indices = plan.route()
    found = distributed_gather(local, table, plan.index_layout.local_shape(expr.shape), *indices)
    result = plan_result(call, call.output.shape, call.output.stride, found.dtype, plan.result_layout)
    if plan.replicated_axes:  # of the ranks that fetch the same rows, one returns the gradient
        result = result._replace(grad=result.grad.summed_over(plan.replicated_axes))
    return from_local(from_front(found, expr.result_dims), *result)


def _cut_like_rows(expr: IndexExpr, layout: Layout) -> Layout:
    """Return a layout that shares out a replicated index, so that each rank gets a part in proportion to its rows.

    An index that is roughly in the rows' order, as sorted edges are, then names few remote rows.
    """
    index_layout, shape = layout.mesh.whole, expr.shape
    for split in (split for split in layout.splits if split.dim in expr.dims):
        open_dims = [dim for dim in range(len(shape)) if not index_layout.on(dim)]
        alike = [
            dim for dim in open_dims if known(shape[dim], split.total) and guard_or_false(shape[dim] == split.total)
        ]
        dim = longest(shape, alike or open_dims)
        if (
            dim is not None
            and not split.strided
            and known(shape[dim], *split.flat_sizes)
            and guard_or_false(split.total > 0)
        ):
            part = split if alike else split.recut(shape[dim], 1 - split.total, shape[dim], split.total)
            index_layout = index_layout.with_splits([*index_layout.splits, part.at(dim)])
        elif (dim := longest(shape, range(len(shape)))) is not None:
            index_layout = also_over(index_layout, dim, shape[dim], split.axes)
    return index_layout


@decomposition("index_select")
def index_select(call: Call) -> Any:
    call.validate()
    return look_up(call, index_select_expr(call.x, call["dim"], call["index"]))


@decomposition("index.Tensor _unsafe_index.Tensor")
def index(call: Call) -> Any:
    expr = advanced_index_expr(call.x, call["indices"])
    return index_by_mask(call) if expr is None else look_up(call, expr)


@decomposition("take")
def take(call: Call) -> Any:
    call.validate()
    return torch.ops.aten.index(call.x.reshape(-1), [call["index"]])


@decomposition("take_along_dim")
def take_along_dim(call: Call) -> Any:
    """Wrap negative indices before expanding them. Torch does that after, which hides that they name whole rows."""
    x, index, dim = call.x, call["indices"], call["dim"]
    if dim is None or not call.layout.on(dim % max(x.ndim, 1)):
        return NotImplemented
    shape = list(call.output.shape)
    index = index.remainder(x.shape[dim]).expand(shape)
    shape[dim] = x.shape[dim]
    return x.expand(shape).gather(dim, index)


@decomposition("gather")
def gather(call: Call) -> Any:
    if call["sparse_grad"] and type(call.x) is ShardTensor:  # its gradient is a ShardTensor, and so dense
        return call_with(call, sparse_grad=False)
    if gather_labels(call) is None:
        return NotImplemented
    call.validate()
    found = _gather_few(call)
    return look_up(call, gather_expr(call)) if found is None else found


def _gather_few(call: Call) -> Tensor | None:
    """Gather a few elements from each row, as a loss does, or return None if there are many.

    Each rank gives the elements that it has, and zeros for the others. The result is their sum, and needs no routing.
    """
    x, index, dim, mesh = call.x, call["index"], call["dim"] % max(call.x.ndim, 1), call.mesh
    layout = call.layout.reduced
    split, rest = layout.plain_split(dim), layout.without(dim)
    if split is None or call.operands[1].layout.split_axes - rest.split_axes:
        return None
    few = guard_or_false(index.shape[dim] == 1) or guard_or_false(
        index.shape[dim] * len(split.sizes) ** 2 <= x.shape[dim]
    )
    if not few or any(not guard_or_false(index.shape[s.dim] == x.shape[s.dim]) for s in rest.splits):
        return None
    local = never_empty(shared_piece(x, layout, layout), layout, [dim], 0)
    mine, wanted = own_rows(
        shared_piece(index, rest, rest), split.start(mesh), split.size(mesh), split.total, local.shape[dim]
    )
    return wrap_result(call, local.gather(dim, wanted).masked_fill(~mine, 0), rest.summed_over(split.axes))


def own_rows(index: Tensor, start: int, count: int, total: int, beyond: int) -> tuple[Tensor, Tensor]:
    """Return a mask of the indices that lie in this rank's `count` rows from `start` on, and local indices for all.

    An index that no rank has becomes `beyond`, which is out of range, so that every rank raises torch's error.
    """
    mine = (index >= start) & (index < start + count)
    return mine, torch.where(mine, index - start, ((index < 0) | (index >= total)) * beyond)
