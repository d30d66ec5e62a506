"""Joining, rolling, flipping and repeating. Along a split dim, rows move only if they change owner."""

from collections.abc import Hashable
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from shardwise._collectives.adjoint import exchange_rows
from shardwise._collectives.halo import exchange_halo
from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.gather import gather_warning_for
from shardwise._dispatch.propagation import is_omitted_result
from shardwise._dispatch.registry import DimLabels, decomposition, lowering
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import axes_on, in_ranges, one_range_each, with_split
from shardwise._layout.cuts import chunks, padded, summed
from shardwise._layout.halo import HaloSpec
from shardwise._layout.sizes import cuts_of, equal, guard_or_false, known
from shardwise._ops.pieces import own_piece, wrap_result
from shardwise._ops.rules import along, dims_named, independent_except, on_cpu, rule
from shardwise._ops.spatial.windows import Windows, splits_of
from shardwise._ops.views.appending import appended
from shardwise._tensor.local import from_local, redistributed
from shardwise._tensor.scope import SCOPE


def stack_labels(call: Call) -> DimLabels:
    labels: list[Hashable | None] = list(range(call.x.ndim))
    dim = call["dim"] % (len(labels) + 1)
    return DimLabels([labels] * len(call.operands), [[*labels[:dim], None, *labels[dim:]]])


def repeat_labels(call: Call) -> DimLabels:
    repeats, ndim = call["repeats"], call.x.ndim
    labels = [dim if guard_or_false(n == 1) else None for dim, n in enumerate(repeats)]
    return DimLabels([labels[len(repeats) - ndim :]], [labels])


rule("cat", along("dim"), takes_empty=True, additive=True)
rule("stack", stack_labels, takes_empty=True, additive=True)
rule("roll", along("dims"), takes_empty=True, channels_last=lambda call: on_cpu(call) and bool(call["dims"]))
rule("flip", lambda call: independent_except(call, dims_named(call, "dims") if call["dims"] else ()), takes_empty=True)
rule("repeat", repeat_labels, takes_empty=True)


@decomposition("cat", "first", when=lambda tensors, *_: SCOPE.is_decoding or any(x.ndim == 1 for x in tensors))
def cat_without_a_program(call: Call) -> Any:
    """Handle the calls of `cat` that need no cached program: a KV cache's, and those with empty operands."""
    tensors = call["tensors"]
    found = appended(tensors[0], tensors[1], call["dim"]) if SCOPE.is_decoding and len(tensors) == 2 else None
    return _without_placeholders(call) if found is None else found


def _without_placeholders(call: Call) -> Any:
    """Run `cat` without its operands of shape (0,), which torch ignores whatever the shape of the others."""
    kept = [x for x in call["tensors"] if not is_omitted_result(x.shape)]
    if len(kept) in (0, len(call["tensors"])) or kept[0].ndim == 1:
        return NotImplemented
    zero = sum(x.sum() for x in call["tensors"] if x.requires_grad and is_omitted_result(x.shape))
    found = torch.cat(kept, call["dim"]).to(call.result_dtype)
    return found + zero if isinstance(zero, Tensor) else found


def _has_a_long_end(layout: Layout, dim: int, total: int) -> bool:
    """Return whether the first or the last rank has a quarter more than its share of `total` rows.

    A loop that drops rows at one end and joins new ones to the other would move all of them to that rank.
    """
    sizes = split.sizes if (split := layout.plain_split(dim)) else (0,)
    first, last = (4 * len(sizes) * sizes[at] > 5 * total for at in (0, len(sizes) - 1))
    return guard_or_false(first | last)


def _body_of(call: Call, dim: int, lengths: list[int]) -> int | None:
    """Return the position of the split operand to which the others are a thin halo, or None if there is none.

    Thin means that together they have less than half a rank's share of the rows.
    """
    axes = set().union(*(operand.layout.split_axes for operand in call.operands))
    for i, (operand, length) in enumerate(zip(call.operands[1:-1], lengths[1:-1], strict=True), 1):
        is_long = 2 * call.mesh.count(axes) * (sum(lengths) - length) <= sum(lengths)
        if operand.layout.split_axes == axes and known(*lengths) and guard_or_false(is_long):
            return None if _has_a_long_end(operand.layout, dim, sum(lengths)) else i
    return None


@lowering("cat")
def concatenate(call: Call) -> Any:
    """Plan a `cat` along a split dim, after which each rank has as many rows as it had in all operands together.

    An operand between two thin ones stays where it is instead. The first and the last rank get those, as from `pad`.
    """
    mesh, dim = call.mesh, call["dim"] % len(call.output.shape)
    lead = next((operand.layout.reduced for operand in call.operands if operand.layout.on(dim)), None)
    if lead is None:
        return NotImplemented
    lengths = [operand.tensor.shape[dim] for operand in call.operands]
    if (body := _body_of(call, dim, lengths)) is not None:
        lead, result = one_range_each(call.operands[body].layout.reduced, dim, lengths[body])
        result = result._replace(sizes=padded(result.sizes, sum(lengths[:body]), sum(lengths[body + 1 :])))
    else:
        axes = axes_on(lead, [dim])
        shares = [
            s.sizes if (s := o.layout.plain_split(dim)) and s.axes == axes else chunks(n, mesh.count(axes))
            for o, n in zip(call.operands, lengths, strict=True)
        ]
        result = Split(dim, axes, summed(*shares))

    def cut_as(split: Split) -> Layout:
        return with_split(lead, split) if split.axes else lead.without(dim)

    layouts = [cut_as(result.recut(n, -start)) for start, n in zip(cuts_of(lengths), lengths, strict=False)]
    warn = gather_warning_for(call, zip(call.operands, layouts, strict=True), to_align=True)
    output = plan_result(call, call.output.shape, call.output.stride, call.output.dtype, cut_as(result))

    def program(tensors: list[Tensor], *_: Any) -> Any:
        if warn:
            warn()
        pieces = [own_piece(x, layout) for x, layout in zip(tensors, layouts, strict=True)]
        # `cat` would cut a piece of shape (0,) off the graph of second derivatives, on this rank alone.
        local = torch.cat(pieces, dim) if pieces[0].ndim > 1 else torch.cat([p.unsqueeze(0) for p in pieces], 1)[0]
        torch._check(local.shape[dim] == result.size(mesh))
        return from_local(local, *output)

    return program


@decomposition("pad_sequence")
def pad_sequence(call: Call) -> Any:
    """Pad and stack the sequences, which torch would copy into a plain tensor.

    The first sequence gives the dtype and the trailing dims.
    """
    dim, first = 0 if call["batch_first"] else 1, call.x
    length, padded_rows = call.output.shape[1 - dim], []
    for x in call["sequences"]:
        if x.ndim != first.ndim:
            return NotImplemented
        x = x.to(first.device, first.dtype)
        x = x if equal(x.shape[1:], first.shape[1:]) else x.expand(-1, *first.shape[1:])
        if not guard_or_false(x.shape[0] == length):
            margins = [length - x.shape[0], 0] if call["padding_side"] == "left" else [0, length - x.shape[0]]
            x = torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1) + margins, call["padding_value"])
        padded_rows.append(x)
    return torch.stack(padded_rows, dim).contiguous()


@decomposition("roll")
def roll(call: Call) -> Any:
    """Roll along split dims as a circular halo, so that only the rows that cross a cut travel."""
    x, shifts, dims = call.x, call["shifts"], call["dims"]
    if guard_or_false(x.numel() == 0) or len(shifts) != max(len(dims), 1):
        call.validate()
        return x.clone()
    if not dims:
        return x.reshape(-1).roll(shifts, 0).view(x.shape)
    total = dict.fromkeys(dims_named(call, "dims"), 0)
    for shift, dim in zip(shifts, dims_named(call, "dims"), strict=True):
        total[dim] += shift
    layout, halo_specs = in_ranges(call.layout, x.shape, list(total)), []
    for _, split in splits_of(layout, list(total)):
        shift = total.pop(split.dim)
        halo_specs.append(HaloSpec(split, split, -shift, -shift, edge="circular"))
    windows = Windows(call, layout, halo_specs)
    local = exchange_halo(windows.piece(call.x), windows.halo, None)
    return windows.wrap_result(
        call, local.roll(list(total.values()), list(total)) if total else local, call.output.stride
    )


@decomposition("flip")
def flip(call: Call) -> Any:
    """Cut the tensor at the mirror images of its cuts, and swap pieces with the rank at the other end.

    Nothing moves along a dim of which one rank has all rows, as it has of a thin slice at the border.
    """
    x, mesh, dims = call.x, call.mesh, dims_named(call, "dims")
    call.validate()
    layout, splits = call.layout.reduced, []
    for dim in dims:
        if layout.on(dim):
            layout, split = one_range_each(layout, dim, x.shape[dim])
            has_one_owner = reduce(or_, [n == split.total for n in split.sizes])  # one guard, whichever rank it is
            if not (known(*split.sizes) and guard_or_false(has_one_owner)):
                splits.append(split)
    mirrored: Layout = layout
    for split in splits:
        mirrored = with_split(mirrored, split._replace(sizes=split.sizes[::-1]))
    local = own_piece(x, mirrored).flip(dims)
    for split in splits:
        partner = len(split.sizes) - 1 - mesh.index(split.axes)
        rows = (local.shape[split.dim], split.size(mesh))
        sent, got = ([n if i == partner else 0 for i in range(len(split.sizes))] for n in rows)
        local = exchange_rows(local.movedim(split.dim, 0), mesh, split.axes, sent, got, True).movedim(0, split.dim)
    return wrap_result(call, local, layout, call.output.stride)


@decomposition("repeat")
def repeat(call: Call) -> Any:
    """Let each rank repeat its own piece, and reshard the result so that each has one range of that many rows."""
    x, repeats, shape = call.x, call["repeats"], call.output.shape
    extra = len(repeats) - x.ndim
    layout = in_ranges(call.layout, x.shape, call.layout.split_dims)
    if not all(guard_or_false(n > 0) for n in repeats):
        return NotImplemented
    interleaved = [s._replace(dim=s.dim + extra, outer=repeats[s.dim + extra]) for s in layout.splits]
    local = from_local(
        own_piece(x, layout).repeat(repeats), *plan_result(call, shape, None, x.dtype, layout.with_splits(interleaved))
    )
    return redistributed(local, layout.with_splits(s._replace(outer=1).scaled(s.outer) for s in interleaved))
