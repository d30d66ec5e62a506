"""Ops that cut an image into patches, or put it together from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._collectives.halo import Halo
from shardwise._collectives.move import move
from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import ViewPlan, decomposition, lowering
from shardwise._layout.arranging import in_ranges, with_split
from shardwise._layout.halo import sliding, spreading
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._ops.rules import rule
from shardwise._ops.spatial.windows import Windows, cropped, overlap_add, per_dim, splits_of
from shardwise._tensor.local import layout_on

aten = torch.ops.aten

rule("pixel_shuffle pixel_unshuffle im2col", "... _ _ _")
rule("col2im", "... _ _")
rule("channel_shuffle native_channel_shuffle", "batch _ ... -> batch _ ...", channels_last=lambda call: True)


@decomposition("pixel_shuffle pixel_unshuffle")
def shuffle(call: Call) -> Any:
    x, shape, factor = call.x, call.output.shape, call.args[1]
    if guard_or_false(x.numel() == 0):
        return NotImplemented
    dims = range(x.ndim - 2, x.ndim)
    layout = in_ranges(call.layout, x.shape, dims, whole=[x.ndim - 3])
    halo_spec = spreading if call.op is aten.pixel_shuffle.default else sliding
    windows = Windows(call, layout, [halo_spec(s, shape[s.dim], factor, factor, 0) for _, s in splits_of(layout, dims)])
    return windows.wrap_result(call, call.op(windows.read(windows.piece(x)), factor), call.output.stride)


class _Patches(NamedTuple):
    """The number of patches along the height or the width, and their geometry."""

    total: int
    span: int
    stride: int
    padding: int


def _geometry(call: Call, image: Sequence[int]) -> list[_Patches]:
    found = []
    settings = (per_dim(call[name], 2) for name in ("kernel_size", "dilation", "stride", "padding"))
    for size, kernel, dilation, stride, padding in zip(image, *settings):
        span = (kernel - 1) * dilation + 1
        found.append(_Patches((size + 2 * padding - span) // stride + 1, span, stride, padding))
    return found


@decomposition("im2col")
def to_columns(call: Call) -> Any:
    call.validate()
    x = call.x
    if guard_or_false(x.numel() == 0):
        return NotImplemented
    dims, geometry = range(x.ndim - 2, x.ndim), _geometry(call, x.shape[-2:])
    layout = in_ranges(call.layout, x.shape, dims, whole=[x.ndim - 3])
    windows = Windows(call, layout, [sliding(split, *geometry[i]) for i, split in splits_of(layout, dims)])
    padding = [0 if layout.on(dim) else found.padding for dim, found in zip(dims, geometry, strict=True)]
    columns = call.op(windows.read(windows.piece(x)), call["kernel_size"], call["dilation"], padding, call["stride"])
    counts = [
        sym_max(windows.result.on(dim)[0].size(call.mesh), 1) if layout.on(dim) else found.total
        for dim, found in zip(dims, geometry, strict=True)
    ]
    return windows.wrap_result(call, columns.unflatten(-1, counts)).flatten(-2)


@decomposition("col2im")
def from_columns(call: Call) -> Any:
    shape = call.output.shape
    if guard_or_false(call.x.numel() == 0):
        return NotImplemented
    geometry = _geometry(call, shape[-2:])
    x = call.x.unflatten(-1, [found.total for found in geometry])
    dims = range(x.ndim - 2, x.ndim)
    layout = in_ranges(layout_on(call.mesh, x), x.shape, dims, whole=[x.ndim - 3])
    padding = [0 if layout.on(dim) else found.padding for dim, found in zip(dims, geometry, strict=True)]

    def add_up(local: Tensor, size: Any) -> Tensor:
        return call.op(local.flatten(-2), size[-2:], call["kernel_size"], call["dilation"], padding, call["stride"])

    return overlap_add(call, x, layout, shape, {s.dim: geometry[i][1:] for i, s in splits_of(layout, dims)}, add_up)


@lowering("unfold")
def windows_of(call: Call) -> ViewPlan | None:
    """Plan the view `unfold`. Windows that overlap view a copy with a halo, and the others need new cuts at most."""
    shape, mesh, size, step = tuple(call.x.shape), call.mesh, call["size"], call["step"]
    dim = call["dimension"] % max(len(shape), 1)
    if not call.layout.on(dim) or guard_or_false(size == 0):
        return None
    source = in_ranges(call.layout, shape, [dim])._replace(partials=call.layout.partials)
    halo_spec = sliding(source.on(dim)[0], call.output.shape[dim], size, step, 0)
    result = with_split(source, halo_spec.result)

    def take(local: Tensor) -> Tensor:
        if guard_or_false(halo_spec.result.size(mesh) == 0):
            empty = local.narrow(dim, 0, 0)
            return empty.unsqueeze(-1).expand(*empty.shape, size)
        return cropped(local.unfold(dim, size, step), result)

    if guard_or_false(size <= step):
        layout = with_split(source, halo_spec.result.recut(shape[dim], 0, step))
        return ViewPlan([result], take, None if layout.matches(call.layout) else (shape, layout))
    spans = halo_spec.source._replace(sizes=tuple(halo_spec.span(0, sym_max(n, 1)) for n in halo_spec.result.sizes))
    halo, start = Halo(mesh, [halo_spec], source.local_shape(shape)), call.layout
    return ViewPlan(
        [result],
        take,
        ((*shape[:dim], spans.total, *shape[dim + 1 :]), with_split(source, spans)),
        lambda local: halo.exchange(move(local, shape, start, source)),
    )


@decomposition("unfold_backward")
def add_windows(call: Call) -> Any:
    x, shape, size, step = call.x, call["input_sizes"], call["size"], call["step"]
    if not shape or guard_or_false(x.numel() == 0):
        return NotImplemented
    dim = call["dim"] % len(shape)
    layout = in_ranges(call.layout, x.shape, [dim], whole=[x.ndim - 1])
    return overlap_add(call, x, layout, shape, {dim: (size, step, 0)}, lambda g, n: call.op(g, n, dim, size, step))
