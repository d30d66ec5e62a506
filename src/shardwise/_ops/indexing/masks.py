"""Indexing by boolean masks.

A result whose size depends on the data stays split, in pieces as uneven as the data makes them. A graph cannot hold
such a result, so there the op gathers.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.gather import warn_of_gathers
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout
from shardwise._layout.arranging import one_range_each, with_split
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._ops.pieces import own_piece, split_from_counts, wrap_result
from shardwise._plan_seam import replaced_in_plan
from shardwise._tensor.local import layout_on, redistributed


class Masked:
    """A tensor and a mask over its dims from `dim` on, with those dims flattened into one and split alike in both."""

    def __init__(self, call: Call, x: Tensor, mask: Tensor, dim: int) -> None:
        mesh = call.mesh
        self.call, self.dim = call, dim
        self.flat, mask = x.flatten(dim, dim + mask.ndim - 1), mask.flatten()
        layout, theirs = layout_on(mesh, self.flat).reduced, layout_on(mesh, mask)
        if not layout.on(dim) and theirs.splits and not theirs.split_axes & layout.split_axes:
            layout = layout.with_splits([*layout.splits, *(split.at(dim) for split in theirs.splits)])
        # Rank order must be the order of the result.
        self.layout = one_range_each(layout, dim, mask.shape[0])[0] if layout.on(dim) else layout
        wanted = Layout(mesh, tuple(split.at(0) for split in self.layout.on(dim)))
        warn_of_gathers(call, [(o, wanted) for o in call.operands if o.name in ("mask", "indices")], to_align=True)
        self.mask = own_mask(mask, wanted)
        self.index = (slice(None),) * dim + (self.mask,)

    @replaced_in_plan
    def picked_layout(self, count: int) -> Layout:
        """Return the layout of the rows that the mask selects, of which this rank has `count`."""
        if not self.layout.on(self.dim):
            return self.layout
        axes = self.layout.on(self.dim)[0].axes
        split = split_from_counts(str(self.call.op), self.call.mesh, self.dim, axes, count, self.mask)
        return with_split(self.layout, split)

    @replaced_in_plan
    def own_count(self) -> int:
        """Return how many rows this rank's piece of the mask selects."""
        return int(self.mask.sum())

    def picked(self) -> Tensor:
        """Return the rows that the mask selects, as a split tensor."""
        local = own_piece(self.flat, self.layout)[self.index]
        return wrap_result(self.call, local, self.picked_layout(local.shape[self.dim]))


@replaced_in_plan
def own_mask(mask: Tensor, layout: Layout) -> Tensor:
    """Return this rank's piece of `mask`. It is a function of its own so that `plan` can replace it."""
    return own_piece(mask, layout)


def _only_mask(call: Call) -> tuple[Tensor, int] | None:
    """Return the mask and the first dim that it covers, if the call's `indices` are a single mask that fits."""
    given = [(index, dim) for dim, index in enumerate(call["indices"]) if index is not None]
    if len(given) != 1 or given[0][0].dtype is not torch.bool:
        return None
    mask, dim = given[0]
    return given[0] if mask.ndim and mask.shape == call.x.shape[dim : dim + mask.ndim] else None


def index_by_mask(call: Call) -> Any:
    """Compute `x[mask]`, or return NotImplemented for any other kind of index."""
    found = _only_mask(call)
    return Masked(call, call.x, *found).picked() if found and not call.traced else NotImplemented


@decomposition("masked_select")
def masked_select(call: Call) -> Any:
    x, mask = torch.broadcast_tensors(call["self"], call["mask"])
    if call.traced or mask.dtype is not torch.bool or not x.ndim:
        return NotImplemented
    return Masked(call, x, mask, 0).picked()


@decomposition("nonzero")
def nonzero(call: Call) -> Any:
    if call.traced or not call.layout.splits:
        return NotImplemented
    truth = call.x != 0
    masked = Masked(call, truth, truth, 0)
    flat = masked.mask.nonzero().squeeze(1) + masked.layout.splits[0].start(call.mesh)
    shape = [max(n, 1) for n in truth.shape]
    return wrap_result(call, torch.stack(torch.unravel_index(flat, shape), 1), masked.picked_layout(flat.shape[0]))


def assign_by_mask(call: Call) -> Any:
    """Compute `x[mask] = values` out of place, or return NotImplemented for any other kind of index."""
    found, x, values = _only_mask(call), call.x, call["values"]
    if found is None or values.dtype is not x.dtype:
        return NotImplemented
    mask, dim = found
    if values.ndim == 0:
        where = mask.reshape(*mask.shape, *[1] * (x.ndim - dim - mask.ndim))
        return torch.where(where, x + values if call["accumulate"] else values, x)
    if call.traced:
        return NotImplemented
    masked = Masked(call, x, mask, dim)
    own = masked.own_count()
    layout = masked.picked_layout(own)
    count = layout.on(dim)[0].total if layout.on(dim) else own
    shape = [count if d == dim else n for d, n in enumerate(masked.flat.shape)]
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values.squeeze(0)
    indices = [None] * dim + [masked.mask]
    local = call.op(
        own_piece(masked.flat, masked.layout), indices, own_piece(values.expand(shape), layout), call["accumulate"]
    )
    return wrap_result(call, local, masked.layout).reshape(x.shape)


@decomposition("masked_scatter")
def masked_scatter(call: Call) -> Any:
    """Fill each selected position by a look-up in the source, at the number of selected positions before it.

    A mask that is expanded along its last dims takes whole rows of the source, which makes the index that much smaller.
    """
    x, mask, source = call["self"], call["mask"], call["source"]
    shape = call.output.shape
    fits = mask.dtype is torch.bool and source.dtype is x.dtype and guard_or_false(source.numel() > 0)
    if not fits or not shape or not any(operand.layout.splits for operand in call.operands[:2]):
        return NotImplemented
    mask, width = mask.expand(shape), 1
    for dim in reversed(range(1, len(shape))):
        repeats = statically_known_true(mask.stride(dim) == 0) and not layout_on(call.mesh, mask).on(dim)
        if (
            not repeats
            or not guard_or_false(shape[dim] > 0)
            or not guard_or_false(source.numel() % (width * shape[dim]) == 0)
        ):
            break
        mask, width = mask.select(dim, 0), width * shape[dim]
    rows = source.reshape(-1, *shape[mask.ndim :])
    if not layout_on(call.mesh, mask).splits:
        mask = redistributed(mask, call.layout.reduced.with_splits(s for s in call.layout.splits if s.dim < mask.ndim))
    index = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)
    layout = layout_on(call.mesh, mask).reduced
    picked = torch.ops.aten.index(rows, [redistributed(index, layout) if layout.splits else index])
    return torch.where(mask[(..., *[None] * (len(shape) - mask.ndim))], picked, x).contiguous()
