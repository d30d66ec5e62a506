"""Minima, maxima, their indices, `topk`, `any` and `all`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.reduce import neutral_element
from shardwise._dispatch.call import Call
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.registry import DimLabels, decomposition
from shardwise._layout.arranging import after_reducing, one_range_each, one_row_each, with_split
from shardwise._layout.sizes import sym_min
from shardwise._ops.math.reductions import reduced_dims
from shardwise._ops.pieces import all_gather_results, global_indices, own_piece, wrap_result
from shardwise._ops.rules import along, rule
from shardwise._torch.functions import make_apply

ONE_OPERAND = "max.default min.default max.dim min.dim"


def any_all_labels(call: Call) -> DimLabels | None:
    """Label a reduction by `any` or `all`, for which an empty list of dims means none and not all."""
    return None if call.get("dim") == [] else along("dim")(call)


rule(f"{ONE_OPERAND} amax amin aminmax argmax argmin topk sort", along("dim"))
rule("any all", any_all_labels)


def _extreme(call: Call, x: Tensor, op: str) -> Tensor:
    """Return the minimum or the maximum of `x` over the call's dims. The result is not differentiable."""
    (dims, keepdim), layout = reduced_dims(call), call.layout.reduced
    local = never_empty(own_piece(x, layout), layout, dims, neutral_element(x.dtype, op))
    found = (torch.amax if op == "max" else torch.amin)(local, dims, keepdim)
    return wrap_result(call, found, after_reducing(layout, dims, keepdim, op))


class _SharedAmongTies(torch.autograd.Function):
    """Returns `find(x)`, which picks an element along `dims`, and shares its gradient evenly among ties.

    The ties may be spread over any ranks. With `nan_ties`, all NaNs tie with a result that is NaN.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, find: Callable[[Tensor], Tensor], dims: list[int], nan_ties: bool) -> Tensor:
        found = find(x)
        ctx.dims, ctx.nan_ties = dims, nan_ties
        ctx.save_for_backward(x, found)
        return found

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, found = ctx.saved_tensors
        shape = [1 if dim in ctx.dims else n for dim, n in enumerate(x.shape)]
        wins = x == found.reshape(shape)
        wins = wins | (x.isnan() & found.reshape(shape).isnan()) if ctx.nan_ties else wins
        return grad.reshape(shape) / wins.sum(ctx.dims, keepdim=True) * wins, None, None, None


shared_among_ties = make_apply(_SharedAmongTies)


@decomposition("amax amin aminmax max.default min.default")
def extreme(call: Call) -> Any:
    call.validate()
    dims, ops = reduced_dims(call)[0], [op for op in ("min", "max") if op in call.name]
    found = tuple(shared_among_ties(call.x, partial(_extreme, call, op=op), dims, call.name == op) for op in ops)
    return found if call.name == "aminmax" else found[0]


@decomposition("any all")
def any_or_all(call: Call) -> Any:
    dtype, truth = call.output.dtype, call.x != 0
    if call.get("dim") == []:
        return truth.to(dtype)
    dims, keepdim = reduced_dims(call)
    if call.name == "any":
        return (truth.sum(dims, keepdim) > 0).to(dtype)
    return (truth.logical_not().sum(dims, keepdim) == 0).to(dtype)


@decomposition("max.dim min.dim argmax argmin")
def first_extreme(call: Call) -> Any:
    """Find an extreme and its first index. The ranks gather one candidate each, and all choose alike among those."""
    x, dim, keepdim, name = call.x, call["dim"], call["keepdim"], call.name
    if dim is None:
        found = call.op(x.reshape(-1), 0)
        return found.view(call.output.shape)
    dim, op, layout = dim % x.ndim, name.removeprefix("arg"), call.layout.reduced
    call.validate()
    if not layout.on(dim):
        return NotImplemented
    pick = getattr(torch, op)
    local = own_piece(x if name == op else x.detach(), layout)
    values, index = pick(never_empty(local, layout, [dim], neutral_element(x.dtype, op)), dim, True)
    # An empty rank's candidate comes last, and so loses even a tie.
    index = torch.where(index < local.shape[dim], global_indices(index, layout, dim), x.shape[dim])
    rows = one_row_each(layout, [dim])
    index, order = all_gather_results(call, index, rows, [dim]).sort(dim)
    values, winner = pick(all_gather_results(call, values, rows, [dim]).gather(dim, order), dim, True)
    index = index.gather(dim, winner)
    found = [values, index] if name == op else [index]
    result = after_reducing(layout, [dim], keepdim).reduced
    results = tuple(wrap_result(call, t if keepdim else t.squeeze(dim), result) for t in found)
    return results if name == op else results[0]


@decomposition("topk")
def topk(call: Call) -> Any:
    """Gather each rank's best `k` elements, and choose the best `k` among those."""
    x, k, largest = call.x, call["k"], call["largest"]
    dim = call["dim"] % x.ndim
    call.validate()
    if not call.layout.on(dim):
        return NotImplemented
    layout, split = one_range_each(call.layout.reduced, dim, x.shape[dim])
    best = split._replace(sizes=tuple(sym_min(n, k) for n in split.sizes))
    values, index = own_piece(x, layout).topk(best.size(call.mesh), dim, largest)
    values, index = (
        all_gather_results(call, t, with_split(layout, best), [dim]) for t in (values, index + split.start(call.mesh))
    )
    values, winners = values.topk(k, dim, largest, call["sorted"])
    result = layout.without(dim)
    return wrap_result(call, values, result), wrap_result(call, index.gather(dim, winners), result)
