"""These rules cover the compiled kernels of torch_scatter.

Reductions by offsets run the library's kernel on whole segments. Those by an index are routed as a graph's edges are.
`scatter_sum` and `scatter_mean` are written in torch's own ops, and need no entry.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall, mesh_of
from shardwise._api.kernels.table import register_handler
from shardwise._layout import Layout
from shardwise._layout.arranging import also_over, axes_on
from shardwise._layout.guessing import is_large
from shardwise._ops.indexing.plan import arange_along
from shardwise._ops.indexing.segments import allows_partial_sums, on_segments, reduce_segments, segments_of
from shardwise._ops.pieces import global_indices, wrap_eager_result
from shardwise._tensor.local import layout_on, redistributed


def _csr_kernel(reduce: str, x: Tensor, offsets: Tensor) -> Any:
    return getattr(torch.ops.torch_scatter, f"segment_{reduce}_csr")(x, offsets, None)


@torch.compiler.disable
def _by_offsets(reduce: str, call: KernelCall) -> Any:
    x, offsets = call["src"], call["indptr"]
    dim = offsets.ndim - 1
    segments = (
        segments_of(mesh_of(call), x, dim, offsets, is_sum=allows_partial_sums(reduce, x))
        if call["out"] is None
        else None
    )
    if segments is None:
        return NotImplemented
    if reduce in ("sum", "mean"):
        return reduce_segments(_csr_kernel, reduce, segments, x, dim, 1)
    values, places = on_segments(partial(_csr_kernel, reduce), segments, x, dim)
    is_empty = places == segments.packed.local_shape(x.shape)[dim]
    if segments.packed.on(dim):
        places = global_indices(places, segments.packed, dim).masked_fill(is_empty, x.shape[dim])
    return wrap_eager_result(values, segments.reduced), wrap_eager_result(places, segments.reduced)


@torch.compiler.disable
def _by_index(reduce: str, call: KernelCall) -> Any:
    x, index, mesh = call["src"], call["index"], mesh_of(call)
    dim = call.get("dim", index.ndim - 1)
    if call["out"] is not None or not x.numel() or not -x.ndim <= dim < x.ndim or index.ndim > x.ndim:
        return NotImplemented
    dim %= x.ndim
    count = int(index.max()) + 1 if call["dim_size"] is None else call["dim_size"]
    before = dim if index.ndim == 1 else 0
    index = index[(*[None] * before, ..., *[None] * (x.ndim - index.ndim - before))].expand(x.shape)
    shape, edges = [count if d == dim else n for d, n in enumerate(x.shape)], layout_on(mesh, x).reduced
    nodes = edges.without(dim)
    if is_large(shape, x.itemsize):
        nodes = also_over(nodes, dim, count, axes_on(edges, [dim]))

    def filled(value: float, dtype: torch.dtype = x.dtype) -> Tensor:
        return wrap_eager_result(torch.full(nodes.local_shape(shape), value, dtype=dtype, device=x.device), nodes)

    if reduce == "sum":
        return filled(0).scatter_add(dim, index, x)
    if reduce == "mean":
        return filled(0).scatter_reduce(dim, index, x, "mean", include_self=False)
    # The library passes over NaN and over the number that it starts from. Of equal values, the first gets the gradient.
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    start, none = limits.min if reduce == "max" else limits.max, x.shape[dim]
    counts = x > start if reduce == "max" else x < start
    best = filled(start).scatter_reduce(dim, index, torch.where(counts, x.detach(), start), f"a{reduce}")
    numbers = redistributed(arange_along(x, dim), Layout(mesh, edges.on(dim)))
    places = torch.where(counts & (x == best.gather(dim, index)), numbers, none)
    first = filled(none, torch.int64).scatter_reduce(dim, index, places, "amin")
    chosen = (places == first.gather(dim, index)) & counts
    return filled(0).scatter_add(dim, index, torch.where(chosen, x, 0)), first


for _name in ("sum", "add", "mean", "min", "max"):
    _reduce = "sum" if _name == "add" else _name
    register_handler(f"torch_scatter.segment_csr:segment_{_name}_csr", "src indptr out")(partial(_by_offsets, _reduce))
    register_handler(f"torch_scatter.segment_coo:segment_{_name}_coo", "src index out dim_size")(
        partial(_by_index, _reduce)
    )
for _name in ("min", "max"):
    register_handler(f"torch_scatter.scatter:scatter_{_name}", "src index dim out dim_size")(partial(_by_index, _name))
