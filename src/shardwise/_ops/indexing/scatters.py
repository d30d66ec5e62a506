"""Ops that write or reduce into a tensor by global indices. The result lies as the target does.

Each rank first reduces its own values by row, so one row travels for each remote row that it names. Where the ranks
hold copies of the target, each has a partial value of all of it, and those are summed.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call, Operand
from shardwise._dispatch.registry import Handler, decomposition
from shardwise._layout import Layout
from shardwise._layout.arranging import also_over, axes_on, longest, merge_splits
from shardwise._layout.sizes import equal, guard_or_false, statically_known_true
from shardwise._ops.indexing.masks import assign_by_mask
from shardwise._ops.indexing.plan import (
    IndexExpr,
    IndexPlan,
    advanced_index_expr,
    arange_along,
    from_front,
    gather_expr,
    index_select_expr,
    to_front,
)
from shardwise._ops.indexing.remote_rows import distributed_gather, distributed_scatter
from shardwise._ops.pieces import accumulation_dtype, own_piece, shared_piece, wrap_result
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, redistributed

_OPS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}
_COMBINE: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def _scatter_decomposition(ops: str) -> Any:
    """Register a handler for `ops`, and also for their in-place forms with a whole target."""

    def register(handler: Handler) -> Handler:
        return decomposition(ops)(decomposition(ops, "into whole")(handler))

    return register


@_scatter_decomposition("index_add index_reduce index_copy")
def into_rows(call: Call) -> Any:
    call.validate()
    expr, values = index_select_expr(call.x, call["dim"], call["index"]), call["source"]
    if not expr or not equal(values.shape, expr.result_shape):
        return NotImplemented
    return _scatter(call, expr, values, "put" if call.name == "index_copy" else call.get("reduce", "sum"))


@_scatter_decomposition("index_fill.int_Scalar")
def fill_rows(call: Call) -> Any:
    call.validate()
    return _fill(call, index_select_expr(call.x, call["dim"], call["index"], wraps=True), call["value"])


@_scatter_decomposition("scatter.src scatter_add scatter_reduce")
def into_elements(call: Call) -> Any:
    call.validate()
    expr, values = gather_expr(call), call["src"]
    if not expr or values.ndim != call.x.ndim:
        return NotImplemented
    if type(call.x) is not ShardTensor and not any(o.layout.on(call["dim"] % values.ndim) for o in call.operands):
        return NotImplemented
    for dim, size in enumerate(expr.result_shape):
        values = values if guard_or_false(values.shape[dim] == size) else values.narrow(dim, 0, size)
    return _scatter(call, expr, values, "put" if call.name == "scatter" else call.get("reduce", "sum"))


@_scatter_decomposition("scatter.value")
def fill_elements(call: Call) -> Any:
    call.validate()
    expr = gather_expr(call)
    if not expr or not any(operand.layout.on(call["dim"] % call.x.ndim) for operand in call.operands):
        return NotImplemented
    return _fill(call, expr, call["value"])


@decomposition("index_put _unsafe_index_put")
def assign_by_any_index(call: Call) -> Any:
    found = assign_by_mask(call)
    return assign(call) if found is NotImplemented else found


@decomposition("index_put", "into whole")
def assign(call: Call) -> Any:
    x, values = call.x, call["values"]
    expr = advanced_index_expr(x, call["indices"])
    if expr is None:
        return NotImplemented
    call.validate()
    if values.dtype is not x.dtype or len(call["indices"]) > x.ndim:
        return NotImplemented
    if not (call["accumulate"] or values.ndim or _needs_grad(values)):
        return _fill(call, expr, values)
    shape = expr.result_shape
    while values.ndim > len(shape) and guard_or_false(values.shape[0] == 1):
        values = values.squeeze(0)
    values = values if values.ndim else values.to(x.device)
    return _scatter(call, expr, values.expand(shape), "sum" if call["accumulate"] else "put")


def _needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _plan_scatter(call: Call, expr: IndexExpr, values: Tensor | None = None) -> IndexPlan | None:
    """Return the plan of a scatter, in which the indices are split as `values` are where that is possible.

    Return None if neither the indices nor the rows are split, or if an operand would have to be gathered.
    """
    layout, index_splits = call.layout.reduced, expr.index_splits(call.mesh)
    theirs = call.mesh.whole if values is None else layout_on(call.mesh, values)
    free = set(axes_on(layout, expr.free))
    offer = [s.at(expr.result_dims.index(s.dim)) for s in theirs.splits if s.dim in expr.result_dims]
    index_layout = merge_splits(call.mesh, expr.shape, [[s for s in offer if not free & set(s.axes)], *index_splits])
    if not index_layout.splits and not axes_on(layout, expr.dims):
        return None
    lost = (
        {a for s in theirs.splits if not guard_or_false(s.extent == 1) for a in s.axes} - free - index_layout.split_axes
    )
    if values is not None and lost:
        dim = longest(
            expr.shape,
            [d for d, at in enumerate(expr.result_dims) if not statically_known_true(values.stride(at) == 0)],
        )
        if dim is None:
            return None
        index_layout = also_over(index_layout, dim, expr.shape[dim], lost)
    return IndexPlan.of(expr, layout, index_layout)


def _target_replica_axes(plan: IndexPlan) -> set[int]:
    """Return the mesh axes that split the indices but not the target."""
    return plan.index_layout.split_axes - plan.source.split_axes


def _reduced(call: Call, plan: IndexPlan, local: Tensor, op: str, layout: Layout) -> Tensor:
    """Reduce all ranks' `local` values by row, and return this rank's piece of that in `layout`."""
    if op != "sum":  # no all-reduce takes products, or carries NaN through a maximum
        plan = plan.with_rows_split_over(_target_replica_axes(plan))
    table, indices = plan.route(plan.replicated_axes)
    rows = from_front(distributed_scatter(local, table, op, *indices), plan.expr.dims)
    source = plan.source.with_splits(s for s in plan.source.splits if s.dim in plan.expr.dims or layout.on(s.dim))
    partial = source.summed_over(_target_replica_axes(plan))
    return rows if partial.matches(layout) else own_piece(wrap_result(call, rows, partial), layout)


def _counts(call: Call, plan: IndexPlan) -> Tensor:
    """Return how often each row of this rank's piece is named, in a shape that broadcasts to the piece."""
    expr, source = plan.expr, plan.source
    shape = (*plan.index_layout.local_shape(expr.shape), *[1] * len(expr.free))
    ones = torch.ones(shape, dtype=torch.int64, device=expr.x.device)
    return _reduced(call, plan, ones, "sum", source.without(*expr.free))


def _result(call: Call, plan: IndexPlan, local: Tensor) -> Tensor:
    return wrap_result(call, local.to(call.x.dtype), plan.source, call.output.stride)


def _fill(call: Call, expr: IndexExpr | None, value: Any) -> Any:
    """Return the target with the scalar `value` in every row that `expr` names."""
    plan = expr and _plan_scatter(call, expr)
    if not plan or type(value) is ShardTensor:
        return NotImplemented
    return _result(call, plan, own_piece(call.x, plan.source).masked_fill(_counts(call, plan) > 0, value))


def _scatter(call: Call, expr: IndexExpr, values: Tensor, reduce: str) -> Any:
    """Return the target with `values` reduced into the rows that `expr` names. The reduction "put" overwrites."""
    x, plan = call.x, _plan_scatter(call, expr, values)
    if plan is None or values.dtype is not x.dtype or reduce not in (*_OPS, "put"):
        return NotImplemented
    if reduce == "put" and _target_replica_axes(plan):  # every copy of the target gets all values: a gather
        return NotImplemented
    op = _OPS.get(reduce, reduce)
    if op != "sum" and _needs_grad(x, values):
        return _by_torchs_formula(call, plan)

    own = own_piece(x, plan.source)
    local = to_front(shared_piece(values, plan.result_layout, plan.source), expr.result_dims)
    if op == "put":
        return _result(call, plan, _put(plan, own, local))
    if op in ("sum", "prod"):
        local = local.to(torch.int64 if x.dtype is torch.bool else accumulation_dtype(x.dtype))
    found = _reduced(call, plan, local, op, plan.source)
    if not guard_or_false(call.get("alpha", 1) == 1):
        found = found * call["alpha"]
    include_self = call.get("include_self", True)
    if include_self:
        found = _COMBINE[op](own, found)
    if reduce == "mean" or not include_self:
        counts = _counts(call, plan)
        if reduce == "mean":
            exact = x.is_floating_point() or x.is_complex()
            found = found.div((counts + int(include_self)).clamp(min=1), rounding_mode=None if exact else "floor")
        found = found if include_self else torch.where(counts > 0, found, own)
    return _result(call, plan, found)


def _put(plan: IndexPlan, own: Tensor, local: Tensor) -> Tensor:
    """Write `local` into this rank's piece `own`. Of several values for one row the last stays, as on one CPU."""
    expr, (table, indices) = plan.expr, plan.route(plan.replicated_axes)
    shape, like = plan.index_layout.local_shape(expr.shape), own.new_empty(()).expand(expr.shape)
    turn = torch.zeros((), dtype=torch.int64, device=own.device)
    for dim, size in enumerate(expr.shape):
        turn = turn * size + own_piece(
            arange_along(like, dim), plan.index_layout.with_splits(plan.index_layout.on(dim))
        )
    turn = (turn + 1).view((*shape, *[1] * len(expr.free)))
    last = distributed_scatter(turn, table, "max", *indices)
    rows = distributed_scatter(
        local.masked_fill(distributed_gather(last, table, shape, *indices) != turn, 0), table, "sum", *indices
    )
    return torch.where(from_front(last, expr.dims) > 0, from_front(rows, expr.dims), own)


def _by_torchs_formula(call: Call, plan: IndexPlan) -> Tensor:
    """Run the op as a write to a copy, so that autograd applies its own formula to the split tensors.

    That formula is made of look-ups and sums, and has its own ways with ties, zeros and repeated indices.
    """
    expr = plan.expr

    def prepared(operand: Operand) -> Tensor:
        if operand is call.operands[0]:
            return redistributed(call.x, plan.source).clone()
        if operand.name != "index" or operand.layout.splits or not plan.index_layout.splits:
            return operand.tensor
        # With a plain index, the formula would make the whole of the picked tensor on every rank.
        index: Tensor = redistributed(expr.indices[expr.dims.index(call["dim"] % call.x.ndim)], plan.index_layout)
        if call.get("source") is not None:
            return index
        for dim in expr.free:
            index = index.unsqueeze(dim)
        return index.expand(operand.tensor.shape)

    args, kwargs = call.map_operands(prepared)
    name = call.name.removeprefix("_unsafe_")
    written = getattr(torch.ops.aten, f"{name}_")(*args, **kwargs)
    return _result(call, plan, own_piece(written, plan.source))
