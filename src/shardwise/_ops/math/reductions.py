"""Sums, products, norms and scans. Along a split dim, only partial results travel."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.registry import Program, decomposition, lowering
from shardwise._layout.arranging import after_reducing, one_range_each, one_row_each, with_split
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.pieces import accumulation_dtype, all_gather_results, own_piece, readonly_piece, wrap_result
from shardwise._ops.rules import along, dims_named, rule
from shardwise._tensor.local import from_local

rule("sum", along("dim"), takes_empty=True, additive=True)
rule("mean nansum count_nonzero prod var std var_mean std_mean linalg_vector_norm norm", along("dim"))
rule("median nanmedian mode kthvalue hash_tensor", along("dim"))


def reduced_dims(call: Call) -> tuple[list[int], bool]:
    """Return the dims that a reduction reduces, and its `keepdim`."""
    return dims_named(call, "dim"), call.get("keepdim", False)


def _count(call: Call, dims: list[int]) -> int:
    return math.prod(call.x.shape[dim] for dim in dims)


@lowering("sum mean nansum")
def sum_or_mean(call: Call) -> Program:
    (dims, keepdim), layout, dtype = reduced_dims(call), call.layout.reduced, call.result_dtype
    add, read, wide = (
        torch.nansum if call.name == "nansum" else torch.sum,
        call["dtype"] or call.x.dtype,
        accumulation_dtype(dtype),
    )
    output = plan_result(call, call.output.shape, None, wide, after_reducing(layout, dims, keepdim))
    # Averaging the ranks' means would overweight short pieces and give NaN for an empty one.
    count = _count(call, dims) if call.name == "mean" else None

    def program(x: Tensor, *_: Any, **__: Any) -> Any:
        total = from_local(add(readonly_piece(x, layout).to(read), dims, keepdim, dtype=wide), *output)
        return (total if count is None else total / count).to(dtype)

    return program


@decomposition("count_nonzero")
def count_nonzero(call: Call) -> Any:
    return (call.x != 0).sum(dims_named(call, "dim"))


@decomposition("var std var_mean std_mean")
def variance(call: Call) -> Any:
    """Compute a variance in two passes, because the difference of the mean square and the squared mean cancels."""
    (dims, keepdim), dtype = reduced_dims(call), call.result_dtype
    x, correction = call.x.to(accumulation_dtype(call.x.dtype)), call.get("correction")
    correction = int(call.get("unbiased", True)) if correction is None else correction
    mean = x.mean(dims, keepdim=True)
    centred, freedom = x - mean, torch.sym_max(_count(call, dims) - correction, 0)
    if call.name.startswith("std"):  # through a norm, whose gradient at 0 is 0, as that of std is
        found = torch.linalg.vector_norm(centred, 2, dims, keepdim) / torch.sym_sqrt(torch.sym_float(freedom))
    else:
        found = (centred * centred.conj()).real.sum(dims, keepdim) / freedom
    if not call.name.endswith("mean"):
        return found.to(dtype)
    return found.to(dtype), (mean if keepdim else mean.squeeze(dims)).to(call.x.dtype)


@decomposition("prod")
def product(call: Call) -> Any:
    """Multiply the ranks' gathered products, so that torch's own gradient deals with zeros."""
    (dims, keepdim), layout, dtype = reduced_dims(call), call.layout.reduced, call.result_dtype

    def multiply(x: Tensor, keepdim: bool) -> Tensor:
        for dim in sorted(dims, reverse=True):
            x = x.prod(dim, keepdim)
        return x

    local = never_empty(own_piece(call.x, layout).to(dtype).to(accumulation_dtype(dtype)), layout, dims, 1)
    total = multiply(all_gather_results(call, multiply(local, True), one_row_each(layout, dims), dims), keepdim)
    return wrap_result(call, total.to(dtype), after_reducing(layout, dims, keepdim).reduced)


@decomposition("linalg_vector_norm norm")
def norm(call: Call) -> Any:
    (dims, keepdim), dtype = reduced_dims(call), call.result_dtype
    order = call["ord"] if call.name == "linalg_vector_norm" else 2 if call["p"] is None else call["p"]
    x = call.x.to(call.get("dtype") or call.x.dtype)
    x = x.to(accumulation_dtype(x.dtype))
    if guard_or_false(order == 0):
        return torch.linalg.vector_norm(x.unsqueeze(-1), 0, -1).sum(dims, keepdim).to(dtype)
    if guard_or_false(abs(order) == math.inf):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims, keepdim).to(dtype)
    powers = (x * x.conj()).real if guard_or_false(order == 2) else _power(x.abs(), order)
    return _power(powers.sum(dims, keepdim), 1 / order).to(dtype)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Return `x ** exponent`, with the gradient 0 and not NaN at 0, as a norm has."""
    zero = x == 0
    return x.masked_fill(zero, 1).pow(exponent).masked_fill(zero, 0 if exponent > 0 else math.inf)


@decomposition("dist")
def distance(call: Call) -> Any:
    return torch.linalg.vector_norm(call["self"] - call["other"], call["p"])


@decomposition("trace")
def trace(call: Call) -> Any:
    call.validate()
    return call.x.tril().triu().sum()


@decomposition("equal")
def equal(call: Call) -> bool:
    a, b = call["self"], call["other"]
    return a.shape == b.shape and bool((a == b).all())


@decomposition("allclose")
def allclose(call: Call) -> bool:
    return bool(torch.isclose(*call.args, **call.kwargs).all())


@decomposition("cosine_similarity", "first")
def cosine_similarity(call: Call) -> Any:
    """Normalise each operand at its own size.

    Torch first expands the operands to one shape, and so would work on a small plain one at the global size.
    """
    first, second, dim = call["x1"], call["x2"], call["dim"]
    if first.dtype is not second.dtype or not first.is_floating_point() or not (first.ndim or second.ndim):
        return NotImplemented
    call.validate()
    ndim = max(first.ndim, second.ndim)
    first, second = (x[(None,) * (ndim - x.ndim)] for x in (first, second))
    if not guard_or_false(first.shape[dim] == second.shape[dim]):
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, True)
        return x / torch.where(norm < call["eps"], call["eps"] + (norm - norm.detach()), norm)

    return (unit(first) * unit(second)).sum(dim)


rule("cumsum cumprod cummax cummin logcumsumexp", along("dim"))


@decomposition("cumsum cumprod")
def running_total(call: Call) -> Any:
    """Scan each piece, and combine that with the totals of the ranks before this one."""
    x, dtype, adds = call.x, call.result_dtype, call.name == "cumsum"
    dim = call["dim"] % x.ndim
    layout, split = one_range_each(call.layout.reduced, dim, x.shape[dim])
    local = own_piece(x, layout).to(dtype).to(accumulation_dtype(dtype))

    def total(t: Any) -> Any:
        return t.sum(dim, True, dtype=t.dtype) if adds else t.prod(dim, True, dtype=t.dtype)

    rows = with_split(layout, split._replace(sizes=(1,) * len(split.sizes)))
    partial = layout.without(dim).summed_over(split.axes)
    before = total(
        all_gather_results(call, total(local), rows, [dim], partial).narrow(dim, 0, call.mesh.index(split.axes))
    )
    scanned = call.op(local, dim, dtype=local.dtype)
    return wrap_result(call, (scanned + before if adds else scanned * before).to(dtype), layout)
