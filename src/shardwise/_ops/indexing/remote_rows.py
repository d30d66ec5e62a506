"""The differentiable gather and scatter of a split table's rows, by their global numbers.

Each is one exchange of ghost rows, along the routing of its indices (`routing.py`). A gather and a scatter of sums are
each other's backward, and use the same routing. A routing's sizes depend on data, so a graph cannot hold it, and passes
on a tensor that is a handle to it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.groups import MESHES
from shardwise._comm.observers import activity
from shardwise._comm.reduce import neutral_element
from shardwise._graph.multi_step_op import run_multi_step_single
from shardwise._layout import Shape, StaticLayout
from shardwise._ops.indexing.routing import SplitTable, new_handle, routing_of
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.functions import make_apply


def _gather(table: SplitTable, x: Tensor, indices: list[Tensor]) -> Tensor:
    """Read the local rows while the ghost rows travel, and then fill those in."""
    routing, ndim = routing_of(table, indices), len(indices)
    row_shape = x.shape[ndim:]

    def read(rows: Tensor) -> Tensor:
        if not routing.count:
            return x.new_empty(len(rows), *row_shape)
        # Flattening the dims would copy an expanded table.
        return x.index_select(0, rows) if ndim == 1 else x[torch.unravel_index(rows, x.shape[:ndim])]

    arriving = routing.from_owners(read(routing.asked)) if routing.travels else None
    found = read(routing.rows.clamp(max=routing.count - 1) if len(routing.remote) else routing.rows)
    ghosts = arriving.wait() if arriving else found[:0]
    if len(routing.remote):
        ghosts = torch.cat([ghosts, x.new_zeros(1, *row_shape)]) if table.replicated_axes else ghosts
        found[routing.remote] = ghosts[routing.slots]
    routing.note_use(found.nbytes)
    return found.contiguous().view((*routing.shape, *row_shape)).detach()


def _scatter(op: str, table: SplitTable, values: Tensor, indices: list[Tensor]) -> Tensor:
    """Reduce `values` by row, and then send the ghost rows to their owners, which reduce them into their own."""
    routing, dtype = routing_of(table, indices), values.dtype
    row_shape, count = values.shape[len(routing.shape) :], routing.count
    values = values.reshape(len(routing.rows), math.prod(row_shape))
    routing.note_use(values.nbytes)
    if op in ("sum", "prod") and dtype in (torch.float16, torch.bfloat16):
        values = values.float()

    def reduce(target: Tensor, rows: Tensor, parts: Tensor) -> Tensor:
        if op == "sum":
            return target.index_add_(0, rows, parts)
        return target.scatter_reduce_(0, rows[:, None].expand_as(parts), parts, op if op == "prod" else f"a{op}")

    # This rank's rows, its ghost rows, and one for the indices whose rows a replica serves.
    both = values.new_full((count + routing.ghosts + 1, values.shape[1]), neutral_element(values.dtype, op))
    own = reduce(both, routing.rows, values)[:count]
    if routing.travels:
        reduce(own, routing.asked, routing.to_owners(both[count:-1]).wait())
    return own.to(dtype).view((*table.layout.local_shape(table.shape), *row_shape)).detach()


def _route(lifetime: int, table: SplitTable, first: Tensor, indices: list[Tensor]) -> Tensor:
    return new_handle(table, indices, lifetime)


_Step = Callable[[SplitTable, Tensor, list[Tensor]], Tensor]


def _run(name: str, step: _Step, table: SplitTable, x: Tensor, indices: Sequence[Tensor], shape: Shape) -> Tensor:
    """Run `step`, whose result has `shape`, at once in eager code or as one op of a graph."""
    static_args = (table.layout.static, table.wraps, table.replicated_axes, len(indices))
    tensors = [x, *indices] if table.handle is None else [x, *indices, table.handle]
    return run_multi_step_single(
        name, partial(_resume, step, *static_args), tensors, [*table.shape, *table.layout.flat_sizes], shape
    )


def _resume(
    step: _Step,
    static: StaticLayout,
    wraps: bool,
    replicated_axes: tuple[int, ...],
    ndim: int,
    tensors: list[Tensor],
    sizes: list[int],
) -> Tensor:
    """Rebuild the table that `_run` has flattened, and run `step` with it."""
    layout = static.unflatten(MESHES[static.mesh], iter(sizes[ndim:]))
    table = SplitTable(tuple(sizes[:ndim]), layout, wraps, replicated_axes, *tensors[1 + ndim :])
    # A selective checkpoint must not keep a result that the ghost rows are then written to.
    with DisableAutocast(), outside_checkpoints(), activity("look-up"):
        return step(table, tensors[0], tensors[1 : 1 + ndim])


def with_routing(table: SplitTable, indices: Sequence[Tensor], lifetime: int = 0) -> SplitTable:
    """Return `table` with a handle to the routing of `indices`, so that its look-ups need not search for that."""
    if table.handle is not None:
        return table
    return table._replace(handle=_run("route", partial(_route, lifetime), table, indices[0], indices, (1,)))


def _for_backward(table: SplitTable, indices: Sequence[Tensor], row_shape: Sequence[int]) -> SplitTable:
    """Return the table that backward keeps, without its handle if the indices name single elements.

    Such a routing, as `gather` has, takes several times the memory of the elements, so backward works it out again.
    """
    return table._replace(handle=None) if len(indices) > 1 and not row_shape else table


class _DistributedGather(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: SplitTable, index_shape: Shape, *indices: Tensor) -> Tensor:
        table = with_routing(table, indices)
        ctx.table = _for_backward(table, indices, x.shape[len(indices) :])
        ctx.save_for_backward(*indices)
        return _run("fetch", _gather, table, x, indices, (*index_shape, *x.shape[len(indices) :]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        indices = ctx.saved_tensors
        return distributed_scatter(grad, ctx.table, "sum", *indices), None, None, *[None] * len(indices)


class _DistributedScatter(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, table: SplitTable, op: str, *indices: Tensor) -> Tensor:
        ndim, table = indices[0].ndim, with_routing(table, indices)
        ctx.reverse = _for_backward(table, indices, values.shape[ndim:]), tuple(values.shape[:ndim])
        ctx.save_for_backward(*indices)
        shape = (*table.layout.local_shape(table.shape), *values.shape[ndim:])
        return _run(op, partial(_scatter, op), table, values, indices, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        indices = ctx.saved_tensors
        return distributed_gather(grad, *ctx.reverse, *indices), None, None, *[None] * len(indices)


distributed_gather = make_apply(_DistributedGather)
"""`distributed_gather(piece, table, shape, *indices)` returns the rows at `indices`, which broadcast to `shape`."""
distributed_scatter = make_apply(_DistributedScatter)
"""`distributed_scatter(values, table, op, *indices)` returns this rank's piece of `values` reduced by row.

`op` is "sum", "prod", "max" or "min". Only "sum" has a gradient.
"""
