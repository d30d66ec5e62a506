"""Adaptive pooling. The whole dims are pooled first, so that less is left to travel, and then each split dim."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import HaloSpec
from shardwise._layout.sizes import ceil_div, guard_or_false, sym_max
from shardwise._ops.pieces import accumulation_dtype, broadcast_along, own_piece, wrap_result
from shardwise._ops.rules import rule
from shardwise._ops.spatial.pooling import in_all_dims, pooled_dims, ravelled, unravelled
from shardwise._ops.spatial.taps import gather_taps, weighted_sum
from shardwise._ops.spatial.windows import Windows, cropped, splits_of
from shardwise._tensor.local import layout_on

_AVERAGES, _MAXIMA = "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d", "adaptive_max_pool{0}d"

for _n in (1, 2, 3):
    rule(f"{_AVERAGES} {_MAXIMA}".format(_n), "..." + " _" * _n)


def _whole_dims_pooled(call: Call, layout: Layout, dtype: torch.dtype) -> tuple[Any, Tensor]:
    """Return this rank's piece pooled along its whole dims, or None if there are none, and the piece itself."""
    dims = pooled_dims(call)
    local = never_empty(own_piece(call.x, layout), layout, layout.split_dims, 0).to(dtype)
    if all(map(layout.on, dims)):
        return None, local
    return call.op(local, [(local if layout.on(dim) else call.output).shape[dim] for dim in dims]), local


def _read(call: Call, x: Tensor, split: Split) -> tuple[Windows, Tensor, Tensor, Tensor]:
    """Read the halo along `split`, and return the `Windows`, the rows read, and an index and a mask into those rows.

    The index has one row for each of this rank's windows. Windows differ in length, so the mask is False where a short
    one has been filled up.
    """
    layout, rows, count = layout_on(call.mesh, x), split.total, call.output.shape[split.dim]
    halo_spec = HaloSpec(split, split.recut(count, 0, count, rows), 0, count - 1, rows, count)
    windows, row = (
        Windows(call, layout, [halo_spec], piece=layout.local_shape(x.shape)),
        halo_spec.result.start(call.mesh),
    )
    results = torch.arange(sym_max(halo_spec.result.size(call.mesh), 1), device=x.device).unsqueeze(1) + row
    index = results * rows // count + torch.arange(ceil_div(rows, count) + 1, device=x.device)
    ends = ((results + 1) * rows + count - 1) // count
    return windows, windows.read(windows.piece(x)), index.minimum(ends - 1) - halo_spec.first(row), index < ends


@decomposition(in_all_dims(_AVERAGES))
def average(call: Call) -> Any:
    x, dims, dtype = call.x, pooled_dims(call), call.result_dtype
    if guard_or_false(x.numel() == 0) or any(guard_or_false(n == 0) for n in call.output.shape):
        return NotImplemented
    if ones := [
        dim for dim in dims if guard_or_false(call.output.shape[dim] == 1) and not guard_or_false(x.shape[dim] == 1)
    ]:
        x = x.mean(ones, keepdim=True, dtype=accumulation_dtype(dtype))
        if len(ones) == len(dims):
            return x.to(dtype)
        y = call.op(x, *call.args[1:]).to(dtype)
        layout = layout_on(call.mesh, y)
        return wrap_result(call, own_piece(y, layout), layout, call.output.stride)
    layout = in_ranges(call.layout, x.shape, dims)
    pooled, local = _whole_dims_pooled(call, layout, accumulation_dtype(dtype))
    y = wrap_result(call, cropped(local if pooled is None else pooled, layout), layout)
    for _, split in splits_of(layout, dims):
        windows, read, index, real = _read(call, y, split)
        weights = real.to(y.dtype) / real.sum(1, keepdim=True)
        y = windows.wrap_result(call, weighted_sum(read, split.dim, index, weights), call.output.stride)
    return y.to(dtype)


@decomposition(in_all_dims(_MAXIMA))
def maximum(call: Call) -> Any:
    x, dims, mesh = call.x, pooled_dims(call), call.mesh
    if guard_or_false(x.numel() == 0) or any(guard_or_false(n == 0) for n in call.output.shape):
        return NotImplemented
    layout = in_ranges(call.layout, x.shape, dims)
    pooled, local = _whole_dims_pooled(call, layout, call.result_dtype)
    if pooled is None:
        places = [broadcast_along(torch.arange(local.shape[dim], device=x.device), dim, x.ndim) for dim in dims]
    else:
        local, places = pooled[0], unravelled(pooled[1], [local.shape[dim] for dim in dims])
    for i, split in splits_of(layout, dims):
        places[i] = places[i] + split.start(mesh)
    index = ravelled(places, [x.shape[dim] for dim in dims]).expand(local.shape)
    y, index = (wrap_result(call, cropped(t, layout), layout) for t in (local, index))
    for _, split in splits_of(layout, dims):
        dim = split.dim
        if guard_or_false(call.output.shape[dim] == 1):
            y, index = (t.unsqueeze(dim).clone() for t in _first_largest(y, index, dim))
            continue
        (windows, values, rows, real), (_, indices, _, _) = _read(call, y, split), _read(call, index, split)
        real = real.view(*real.shape, *[1] * (x.ndim - 1 - dim))
        found = _first_largest(gather_taps(values, dim, rows), gather_taps(indices, dim, rows), dim + 1, real)
        y, index = (windows.wrap_result(call, t, call.output.stride) for t in found)
    return y, index


def _first_largest(x: Tensor, index: Tensor, dim: int, real: Any = True) -> tuple[Tensor, Tensor]:
    """Return the maximum of `x` along `dim`, and its `index`.

    Among ties the lowest index wins, and among NaNs the highest, as in torch's kernels.
    """
    never = torch.iinfo(index.dtype).max
    rank = torch.where(x.isnan(), -1 - index, index.masked_fill(x != x.detach().amax(dim, keepdim=True), never))
    best = rank.amin(dim, keepdim=True)
    largest = x.masked_fill(~((rank == best) & real), 0).sum(dim, dtype=x.dtype)
    return largest, torch.where(best < 0, -1 - best, best).squeeze(dim)
