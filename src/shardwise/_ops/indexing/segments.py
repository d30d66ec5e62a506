"""Ops on packed rows, which offsets or lengths divide into segments.

The cuts are moved to the ends of segments, so only the rows of a segment that a cut divides travel. Each rank then runs
the kernel itself, with offsets that start at its own piece.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._dispatch.scaling import warn_of_scaling
from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.arranging import also_over, axes_on, one_range_each, with_free_splits, with_split
from shardwise._layout.guessing import is_large
from shardwise._layout.sizes import cuts_of, sizes_between
from shardwise._ops.indexing.index_cache import cached_by_values
from shardwise._ops.pieces import broadcast_along, own_piece, split_from_counts, wrap_eager_result
from shardwise._plan_seam import in_plan_returns
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import as_ordinary
from shardwise._tensor.local import layout_on, traced, whole


class Segments(NamedTuple):
    """This rank's share of the segments of a tensor."""

    packed: Layout
    """The layout in which the kernel takes the tensor."""
    reduced: Layout
    """The layout of a result with one row for each segment."""
    offsets: Tensor
    """Where this rank's segments start in its piece, and where the last one ends."""
    lengths: Tensor | None = None
    """The lengths of all segments, if the cuts divide segments and each rank gives a part of every sum."""


@in_plan_returns(None)
def segments_of(
    mesh: MeshInfo,
    x: Tensor,
    dim: int,
    bounds: Tensor,
    are_lengths: bool = False,
    like: Split | None = None,
    is_sum: bool = False,
) -> Segments | None:
    """Share out the segments of `x` along `dim`. Return None if `bounds` is not valid, or differs within a batch.

    The segments are split as in `like`, or else as `bounds` is, or else so that the fewest rows move. `is_sum` allows a
    few long segments to stay divided by the cuts.
    """
    fits = 0 < bounds.ndim <= dim + 1 <= x.ndim and all(n in (1, m) for n, m in zip(bounds.shape[:-1], x.shape))
    if not fits or not bounds.numel() or bounds.dtype not in (torch.int32, torch.int64):
        return None
    if traced(x) or traced(bounds):
        return None
    layout, total = layout_on(mesh, x).reduced, x.shape[dim]
    theirs = layout_on(mesh, bounds).plain_split(bounds.ndim - 1)
    if like is None and theirs is not None and axes_on(layout, [dim]) in ((), theirs.axes):
        like = None if set(theirs.axes) & layout.without(dim).split_axes else theirs
        like = like if like is None or are_lengths else like.recut(like.total - 1, -1)
    if like is not None:
        layout = also_over(layout.without(dim), dim, total, like.axes)
    elif layout.on(dim):
        layout, _ = one_range_each(layout, dim, total)
    share = partial(_plan_segments, layout, dim, total, are_lengths, like, is_sum)
    if type(bounds) is ShardTensor:
        return share(whole(bounds))
    bounds = as_ordinary(bounds)
    return cached_by_values([bounds], ("segments", *share.args), partial(share, bounds))


def _plan_segments(
    layout: Layout, dim: int, total: int, are_lengths: bool, like: Split | None, is_sum: bool, bounds: Tensor
) -> Segments | None:
    mesh, batch = layout.mesh, bounds.reshape(-1, bounds.shape[-1])
    offsets = (
        torch.cat([batch.new_zeros(1), batch[0].cumsum(0, dtype=batch.dtype)]) if are_lengths else batch[0].clone()
    )
    count, lengths = len(offsets) - 1, offsets.diff()
    ends_well = offsets[-1] == total if are_lengths else offsets[-1] <= total
    if not ((batch == batch[0]).all() & (lengths >= 0).all() & (offsets[0] >= 0) & ends_well):
        return None
    rows = layout.plain_split(dim)
    if rows is None:
        return Segments(layout, layout, offsets)
    if is_sum and like is None and count * count < total:  # a few long segments, as in pooling
        own = (offsets - rows.start(mesh)).clamp(0, rows.size(mesh))
        return Segments(layout, layout.without(dim).summed_over(rows.axes), own, lengths)
    inner = offsets.new_tensor(cuts_of((like or rows).sizes)[1:-1])
    inner = inner if like else torch.searchsorted(offsets[:-1], inner)
    firsts, starts = torch.stack([inner, offsets[inner]]).tolist()
    segments, rows = (
        rows._replace(sizes=sizes_between([0, *cuts, n])) for cuts, n in ((firsts, count), (starts, total))
    )
    own = offsets.narrow(0, segments.start(mesh), segments.size(mesh) + 1) - rows.start(mesh)
    return Segments(with_split(layout, rows), with_split(layout, segments), own)


def on_segments(kernel: Callable[[Tensor, Tensor], Any], segments: Segments, x: Tensor, dim: int) -> list[Tensor]:
    """Return this rank's pieces of the results of `kernel(x, offsets)`, where `offsets` has `dim + 1` dims."""
    rows = segments.packed.plain_split(dim)
    if rows and len(rows.sizes) > 1 and max(rows.sizes) == rows.total and is_large(x.shape, x.itemsize):
        problem = f"runs on one rank alone, which gets all the rows of {tuple(x.shape)}. Split another dim."
        warn_of_scaling("alone", "A reduction over segments", problem)
    local, count = own_piece(x, segments.packed), len(segments.offsets) - 1
    offsets = segments.offsets if count else segments.offsets.repeat(2)  # kernels want at least one segment
    found = kernel(local, offsets.expand(*local.shape[:dim], -1).contiguous())
    return [y if count else y.narrow(dim, 0, 0) for y in (found if isinstance(found, tuple) else [found])]


def reduce_segments(
    kernel: Callable[[str, Tensor, Tensor], Tensor], reduce: str, segments: Segments, x: Tensor, dim: int, least: int
) -> Tensor:
    """Return the global result of `kernel(reduce, x, offsets)`. A mean divides by no less than `least`."""
    lengths = segments.lengths
    (local,) = on_segments(partial(kernel, reduce if lengths is None else "sum"), segments, x, dim)
    result = wrap_eager_result(local, segments.reduced)
    if lengths is None or reduce == "sum":
        return result
    return result / broadcast_along(lengths.clamp(min=least), dim, x.ndim)


def allows_partial_sums(reduce: str, x: Tensor) -> bool:
    """Return whether the ranks may each reduce a part of a segment. In half precision the parts would be rounded."""
    return reduce in ("sum", "mean") and x.dtype in (torch.float32, torch.float64)


@decomposition("segment_reduce")
def segment_reduce(call: Call) -> Any:
    x, reduce, initial, are_lengths = call["data"], call["reduce"], call["initial"], call["offsets"] is None
    bounds = call["lengths"] if are_lengths else call["offsets"]
    if bounds is None or call["indices"] is not None:
        return NotImplemented
    dim = bounds.ndim - 1
    if call["axis"] not in (dim, dim - x.ndim) or bounds.shape[:-1] != x.shape[:dim]:
        return NotImplemented
    segments = segments_of(
        call.mesh, x, dim, bounds, are_lengths, is_sum=initial is None and allows_partial_sums(reduce, x)
    )
    if segments is None:
        return NotImplemented

    def kernel(reduce: str, local: Tensor, offsets: Tensor) -> Tensor:
        return torch.segment_reduce(local, reduce, offsets=offsets, axis=dim, unsafe=True, initial=initial)

    return reduce_segments(kernel, reduce, segments, x, dim, 0)


@decomposition("repeat_interleave.self_Tensor")
@in_plan_returns(NotImplemented)
def repeat_rows(call: Call) -> Any:
    """Let each rank repeat its own rows, if the counts are split. The result's pieces are as uneven as the counts."""
    x, repeats, mesh = call["self"], call["repeats"], call.mesh
    if call.traced or repeats.ndim != 1 or not layout_on(mesh, repeats).splits:
        return NotImplemented
    x, dim = (x.flatten(), 0) if call["dim"] is None else (x, call["dim"])
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != len(repeats):
        return NotImplemented
    dim %= x.ndim
    layout = with_free_splits(layout_on(mesh, x).reduced, [split.at(dim) for split in layout_on(mesh, repeats).splits])
    if not layout.on(dim):
        return NotImplemented
    layout, split = one_range_each(layout, dim, len(repeats))
    local = own_piece(x, layout).repeat_interleave(own_piece(repeats, Layout(mesh, (split.at(0),))), dim)
    split = split_from_counts(str(call.op), mesh, dim, split.axes, local.shape[dim], local)
    if call["output_size"] not in (None, split.total):
        raise RuntimeError(f"repeat_interleave: output_size is {call['output_size']}, but should be {split.total}")
    return wrap_eager_result(local, with_split(layout, split))
