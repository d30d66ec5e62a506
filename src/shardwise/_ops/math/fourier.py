"""Fourier transforms.

A transform over several dims is one along each in turn, so the split is moved to a dim that is not being transformed. A
signal with no other long dim goes to `long_fourier.py`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout, Shape
from shardwise._layout.arranging import also_over, axes_on, longest
from shardwise._layout.sizes import guard_or_false, known
from shardwise._ops.math import long_fourier
from shardwise._ops.pieces import call_with, own_piece, wrap_result
from shardwise._ops.rules import along, dims_named, rule
from shardwise._tensor.local import layout_on, redistributed

aten = torch.ops.aten
TRANSFORMS = "_fft_c2c _fft_c2r _fft_r2c"

rule(TRANSFORMS, along("dim"))


@decomposition("fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft")
def move_before_padding(call: Call) -> Any:
    """Reshard before torch pads to the length `n`, or one rank would get all the zeros and send them on."""
    x, length = call.x, call["n"]
    if length is None or not -x.ndim <= call["dim"] < x.ndim:
        return NotImplemented
    dims = dims_named(call, "dim")
    if not call.layout.on(dims[0]) or not guard_or_false(length > x.shape[dims[0]]):
        return NotImplemented
    if _is_only_long_dim(call, tuple(x.shape), call.layout.reduced, dims[0]):
        size = length // 2 + 1 if call.name in ("fft_irfft", "fft_hfft") else length
        return (
            call_with(call, self=long_fourier.padded(call, x, dims[0], size))
            if size > x.shape[dims[0]]
            else NotImplemented
        )
    moved = _move_splits(call.layout.reduced, tuple(x.shape), dims, dims, dims, needs_row_per_rank=False)
    return NotImplemented if moved is None else call_with(call, self=redistributed(x, moved))


def _is_only_long_dim(call: Call, shape: Shape, layout: Layout, dim: int) -> bool:
    """Return whether moving the split of `dim` to another dim would leave a rank without work."""
    return (
        not call.traced
        and 0 not in shape
        and _move_splits(layout, shape, [dim], [dim], [dim], needs_row_per_rank=True) is None
    )


@decomposition(TRANSFORMS)
def transform(call: Call) -> Any:
    """Transform the dims that are whole, move the splits to other dims, and go on."""
    x, dims, stride = call.x, dims_named(call, "dim"), call.output.stride
    if not call["dim"]:
        return NotImplemented
    todo, layout = dims, call.layout.reduced
    if len(dims) == 1 and layout.on(dims[0]) and _is_only_long_dim(call, tuple(x.shape), layout, dims[0]):
        found = long_fourier.transform(call, dims[0])
        if found is not None:
            return wrap_result(call, own_piece(found, layout := layout_on(call.mesh, found)), layout, stride)
    while todo:
        ready = _ready(call, todo, layout)
        if ready:
            x, todo = _step(call, x, ready), [dim for dim in todo if dim not in ready]
            layout = layout_on(call.mesh, x)
            continue
        moved = _move_splits(layout, tuple(x.shape), todo, dims, todo, needs_row_per_rank=True)
        if moved is None:
            # A real transform starts with its last dim.
            first = [dim for dim in todo if layout.on(dim)][-1 if call.op is aten._fft_r2c.default else 0]
            moved = _move_splits(layout, tuple(x.shape), [first], dims, todo, needs_row_per_rank=False)
        if moved is None:
            return NotImplemented
        x, layout = redistributed(x, moved), moved
    return wrap_result(call, own_piece(x, layout), layout, stride)


def _ready(call: Call, todo: list[int], layout: Layout) -> list[int]:
    """Return the dims of `todo` that can be transformed now. The one between real and complex comes first or last."""
    whole, real = [dim for dim in todo if not layout.on(dim)], dims_named(call, "dim")[-1]
    if call.op is aten._fft_r2c.default and real in todo and real not in whole:
        return []
    if call.op is aten._fft_c2r.default and whole != todo:
        return [dim for dim in whole if dim != real]
    return whole


def _step(call: Call, x: Tensor, dims: list[int]) -> Any:
    """Transform `x` along `dims`, which are whole."""
    if call.op is aten._fft_c2c.default or dims_named(call, "dim")[-1] in dims:
        return call_with(call, self=x, dim=dims)
    return aten._fft_c2c(x, dims, call["normalization"], call.op is aten._fft_r2c.default)


def _move_splits(
    layout: Layout,
    shape: Shape,
    clear: Sequence[int],
    dims: Sequence[int],
    todo: Sequence[int],
    needs_row_per_rank: bool,
) -> Layout | None:
    """Return `layout` with the splits of the dims `clear` moved to other dims, or None if none can take them.

    `dims` are all dims of the transform, and `todo` those still to come. A transformed dim is the first choice, and a
    leading one the last: an inverse transform then brings the split back to the dim that it left, and batch and
    channels stay whole for the layers in between.
    """
    result = layout.without(*clear)
    for axes in filter(None, (axes_on(layout, [dim]) for dim in clear)):
        hosts: dict[tuple[bool, ...], list[int]] = {}
        for dim, size in enumerate(shape):
            if dim not in clear and longest(shape, [dim]) is not None:
                fits = not known(size) or guard_or_false(size >= layout.mesh.count((*axes, *axes_on(result, [dim]))))
                if fits or not needs_row_per_rank:
                    hosts.setdefault((fits, dim not in todo, dim in dims, dim > 1, not result.on(dim)), []).append(dim)
        host = longest(shape, hosts[max(hosts)]) if hosts else None
        if host is None:
            return None
        result = also_over(result, host, shape[host], axes)
    return result
