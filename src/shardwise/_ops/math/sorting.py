"""Sorting and counting along a split dim.

One long vector is sorted by a stable sample sort: the ranks sort their pieces, agree on splitters from samples of
those, and exchange the ranges between the splitters. Each element travels twice at most, and no rank sees them all.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._collectives.rows import send_rows
from shardwise._collectives.send_plan import all_gather_rows
from shardwise._comm.groups import MESHES
from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._graph.multi_step_op import run_multi_step_single
from shardwise._layout import Layout, MeshInfo, StaticLayout
from shardwise._layout.arranging import one_range_each
from shardwise._layout.sizes import cuts_of, guard_or_false, sizes_between
from shardwise._ops.pieces import own_piece, wrap_result
from shardwise._plan_seam import replaced_in_plan
from shardwise._tensor.local import layout_on


@decomposition("sort")
def sort(call: Call) -> Any:
    """Sort a tensor that has a single row. Several rows are shared out whole by the op's rule, in one exchange."""
    x, shape = call.x, call.output.shape
    if not x.ndim or not guard_or_false(x.numel() == shape[call["dim"]]) or not guard_or_false(x.numel() > 1):
        return NotImplemented
    if x.is_complex() or x.dtype is torch.uint64:
        return NotImplemented
    row = x.reshape(-1)
    if not layout_on(call.mesh, row).splits:
        return NotImplemented
    layout, _ = one_range_each(layout_on(call.mesh, row).reduced, 0, row.shape[0])
    order = wrap_result(call, sorting_order(own_piece(row.detach(), layout), layout, call["descending"]), layout)
    return row.index_select(0, order).view(shape), order.view(shape)


@decomposition("histc")
def histogram(call: Call) -> Any:
    """Add up the histograms of the pieces."""
    x, layout, (low, high) = call.x.detach(), call.layout.reduced, (call["min"], call["max"])
    if guard_or_false(low == high):  # the range is that of the values
        if call.traced or not x.numel():
            return NotImplemented
        low, high = torch.stack(x.aminmax()).tolist()
        low, high = (low - 1, high + 1) if low == high else (low, high)
    counts = call.op(own_piece(x, layout), call["bins"], low, high)
    return wrap_result(call, counts, call.mesh.whole.summed_over(layout.split_axes))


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
    return wrap_result(call, counts, call.mesh.whole.summed_over(layout.split_axes))


SAMPLES = 64
"""The number of samples from each rank. A rank holds up to about 2 / SAMPLES of the vector more than its share."""
_LABEL = "sort", ""


def sorting_order(local: Tensor, layout: Layout, descending: bool) -> Tensor:
    """Return this rank's piece of the indices that sort the vector. `layout` gives each rank one range of it."""
    keys = to_sort_keys(local.detach()).long()
    work = partial(_sample_sort, layout.static)
    return run_multi_step_single("sort", work, [~keys if descending else keys], layout.flat_sizes, local.shape)


def to_sort_keys(x: Tensor) -> Tensor:
    """Return integers that are ordered as torch sorts `x`, with NaN last and the two zeros equal."""
    if not x.is_floating_point():
        return x.int() if x.itemsize < 4 or x.dtype is torch.int32 else x.long()
    wide, dtype = (x, torch.int64) if x.dtype is torch.float64 else (x.float(), torch.int32)
    bits = wide.abs().view(dtype)
    return torch.where(x < 0, -bits, bits).masked_fill_(x.isnan(), torch.iinfo(dtype).max)


def from_sort_keys(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of `dtype` for which `to_sort_keys` gives `keys`."""
    if not dtype.is_floating_point:
        return keys.to(dtype)
    values = keys.abs().view(torch.float64 if dtype is torch.float64 else torch.float32)
    return torch.where(keys < 0, -values, values).to(dtype)


def _sample_sort(static: StaticLayout, tensors: list[Tensor], flat_sizes: list[int]) -> Tensor:
    """Do the work of `sorting_order` at run time, given this rank's keys."""
    layout = static.unflatten(MESHES[static.mesh], iter(flat_sizes))
    (split,), mesh = layout.splits, layout.mesh
    sizes, here = list(split.sizes), mesh.index(split.axes)
    keys, order = tensors[0].sort(stable=True)
    table = send_counts(keys, sizes, mesh, split.axes)
    pairs = torch.stack([keys, order + split.start(mesh)], 1)
    pairs = send_rows(pairs, mesh, split.axes, table[here], [row[here] for row in table], label=_LABEL)
    # They come in the order of the ranks, and so ties stay in order.
    order = pairs[:, 1].index_select(0, pairs[:, 0].argsort(stable=True))
    held, wanted = cuts_of(map(sum, zip(*table, strict=True))), cuts_of(sizes)
    return send_rows(
        order, mesh, split.axes, _overlaps(held, here, wanted), _overlaps(wanted, here, held), label=_LABEL
    )


@replaced_in_plan
def send_counts(keys: Tensor, sizes: list[int], mesh: MeshInfo, axes: tuple[int, ...]) -> list[list[int]]:
    """Return how many of its sorted keys each rank sends to each rank."""
    bounds = _bounds(keys, sizes, mesh, axes)
    return all_gather_rows(bounds.diff()[None], [1] * len(sizes), mesh, axes, "sort").tolist()


def _overlaps(cuts: list[int], piece: int, others: list[int]) -> list[int]:
    """Return how many rows the range `piece` of `cuts` shares with each range of the cuts `others`."""
    return list(sizes_between(min(max(cut, cuts[piece]), cuts[piece + 1]) for cut in others))


def _bounds(keys: Tensor, sizes: list[int], mesh: MeshInfo, axes: tuple[int, ...]) -> Tensor:
    """Return where to cut this rank's sorted `keys`, so that each rank gets about as many as it has."""
    here, counts = mesh.index(axes), [min(size, SAMPLES) for size in sizes]
    # A sample is its rank, its place there, and how many elements it stands for.
    runs = [
        (rank, i * size // n, (i + 1) * size // n)
        for rank, (size, n) in enumerate(zip(sizes, counts))
        for i in range(n)
    ]
    owner, start, stop = keys.new_tensor(runs).view(-1, 3).unbind(1)
    first = sum(counts[:here])
    own = keys.index_select(0, start[first : first + counts[here]])
    samples, order = all_gather_rows(own[:, None], counts, mesh, axes, "sort").flatten().sort(stable=True)
    before = (stop - start)[order].cumsum(0)
    chosen = torch.searchsorted(before, keys.new_tensor(cuts_of(sizes)[1:-1]), right=True).clamp(max=len(runs) - 1)
    splitters, owner, start = samples[chosen], owner[order[chosen]], start[order[chosen]]
    left, right = (torch.searchsorted(keys, splitters, right=right) for right in (False, True))
    inner = torch.where(owner == here, start, torch.where(owner < here, left, right))
    return torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), len(keys))])
