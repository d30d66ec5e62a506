"""Sorting and counting along a split dim."""

from typing import Any

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout.arranging import one_range_each
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.math.sample_sort import sorting_order
from shardwise._ops.pieces import joined, own_piece
from shardwise._tensor.local import layout_on


@decomposition("sort")
def sort(call: Call) -> Any:
    """Of a single row. Several rows are shared out whole, which takes one exchange."""
    x, shape = call.x, call.output.shape
    if not x.ndim or not guard_or_false(x.numel() == shape[call["dim"]]) or not guard_or_false(x.numel() > 1):
        return NotImplemented
    if x.is_complex() or x.dtype is torch.uint64:
        return NotImplemented
    row = x.reshape(-1)
    if not layout_on(call.mesh, row).splits:
        return NotImplemented
    layout, _ = one_range_each(layout_on(call.mesh, row).reduced, 0, row.shape[0])
    order = joined(call, sorting_order(own_piece(row.detach(), layout), layout, call["descending"]), layout)
    return row.index_select(0, order).view(shape), order.view(shape)


@decomposition("histc")
def histogram(call: Call) -> Any:
    """The sum of the pieces' counts."""
    x, layout, (low, high) = call.x.detach(), call.layout.reduced, (call["min"], call["max"])
    if guard_or_false(low == high):  # the range is that of the values
        if call.traced or not x.numel():
            return NotImplemented
        low, high = torch.stack(x.aminmax()).tolist()
        low, high = (low - 1, high + 1) if low == high else (low, high)
    counts = call.op(own_piece(x, layout), call["bins"], low, high)
    return joined(call, counts, call.mesh.whole.summed_over(layout.split_axes))


@decomposition("bincount")
def count_values(call: Call) -> Any:
    x, weights, layout = call.x, call["weights"], call.layout.reduced
    fits = x.ndim == 1 and (weights is None or (weights.shape == x.shape and not weights.requires_grad))
    if call.traced or not fits or not layout.splits or not x.numel() or x.is_floating_point():
        return NotImplemented
    low, high = torch.stack(x.aminmax()).tolist()
    if low < 0 or call["minlength"] < 0:
        return call.op(torch.full((1,), low, dtype=x.dtype), None, call["minlength"])  # raises torch's error
    # With a value of no weight, since an empty piece would get counts of another dtype.
    values = torch.constant_pad_nd(own_piece(x, layout), (0, 1), high)
    weights = weights if weights is None else torch.constant_pad_nd(own_piece(weights, layout), (0, 1))
    counts = call.op(values, weights, call["minlength"])
    counts[high] -= int(weights is None)
    return joined(call, counts, call.mesh.whole.summed_over(layout.split_axes))
