"""Torch's padding ops. Along a split dim, the first and the last rank get the new rows."""

from typing import Any

import torch
from torch import Tensor

from shardwise._collectives.halo import Halo, exchange_halo
from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.registry import DimLabels, decomposition, lowering
from shardwise._layout import Split
from shardwise._layout.arranging import axes_on, in_ranges, one_range_each, with_split
from shardwise._layout.cuts import padded
from shardwise._layout.guessing import is_large
from shardwise._layout.halo import HaloSpec, Rows
from shardwise._layout.sizes import dense_strides, guard_or_false, sym_max
from shardwise._ops.pieces import own_piece, readonly_piece, wrap_result
from shardwise._ops.rules import independent_except, on_cpu, rule
from shardwise._ops.spatial.halo_buffer import from_halo_buffer, rows_to_reserve
from shardwise._ops.spatial.windows import Windows, splits_of
from shardwise._tensor.local import from_local
from shardwise._tensor.spec import order_of
from shardwise._torch.dispatcher import cpp_binding_of

EDGE_PADS = " ".join(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3))


def _margins(call: Call) -> dict[int, tuple[int, int]]:
    """Return how many rows a pad adds before and after each dim that it changes."""
    pad = call.args[1]
    pairs = {call.x.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    return {
        dim: pair for dim, pair in pairs.items() if not (guard_or_false(pair[0] == 0) and guard_or_false(pair[1] == 0))
    }


def _pad_list(call: Call, margins: dict[int, tuple[int, int]]) -> list[int]:
    """Return `margins` in the form of the op's own argument, which starts with the last dim."""
    dims = range(call.x.ndim - 1, call.x.ndim - 1 - len(call.args[1]) // 2, -1)
    return [n for dim in dims for n in margins.get(dim, (0, 0))]


def _cropped(x: Tensor, margins: dict[int, tuple[int, int]]) -> tuple[Tensor, dict[int, tuple[int, int]]] | None:
    """If a margin is negative, return `x` without those rows and the margins that are left. Otherwise return None."""
    crops = {
        dim: (sym_max(-a, 0), sym_max(-b, 0))
        for dim, (a, b) in margins.items()
        if guard_or_false(a < 0) or guard_or_false(b < 0)
    }
    for dim, (a, b) in crops.items():
        x = x.narrow(dim, a, x.shape[dim] - a - b)
    return (x, {dim: (sym_max(a, 0), sym_max(b, 0)) for dim, (a, b) in margins.items()}) if crops else None


def _except_margins(call: Call) -> DimLabels:
    return independent_except(call, _margins(call))


rule("constant_pad_nd _pad_circular", _except_margins)
rule(EDGE_PADS, _except_margins, channels_last=lambda call: on_cpu(call) and len(call.args[1]) == 2 * (call.x.ndim - 2))


@lowering(f"constant_pad_nd {EDGE_PADS}")
def pad_before_a_convolution(call: Call) -> Any:
    """Add a few rows of padding round thick pieces of an image. Each rank runs the op once, and nothing is sent.

    A convolution without padding of its own is likely to follow. So at each cut, the op also adds as many rows as that
    would read there, which makes its result a halo buffer.
    """
    margins, layout, mesh, shape = _margins(call), call.layout, call.mesh, call.output.shape
    reserved = None if call.traced else rows_to_reserve(call.x.shape, call.x.dtype, layout, margins)
    if reserved is None:
        return NotImplemented
    dim, front, back = reserved
    (split,), (before, after) = layout.on(dim), margins[dim]
    result, here = split._replace(sizes=padded(split.sizes, before, after)), mesh.index(split.axes)
    margins[dim] = front if here else before, back or after
    op, sides, own = cpp_binding_of(call.op), _pad_list(call, margins), Rows(dim, front, result.size(mesh))
    output = plan_result(call, shape, call.output.stride, call.result_dtype, with_split(layout, result))
    repeats = call.name != "constant_pad_nd"

    def program(x: Tensor, pad: list[int], *value: Any, **named: Any) -> Any:
        local = op(readonly_piece(x, layout), sides, *value, **named)
        return from_halo_buffer(local, output.spec, own, repeats) if front or back else from_local(local, *output)

    return program


def _would_swamp(call: Call, dim: int, rows: int) -> bool:
    """Return whether `rows` new rows along `dim` are more than one rank should get."""
    ranks, shape = call.mesh.count(axes_on(call.layout, [dim])), call.output.shape
    if ranks == 1 or not guard_or_false(2 * rows * ranks > shape[dim]) or not is_large(shape, call.x.itemsize):
        return False
    # The result must be contiguous. Its strides were worked out apart from the graph, which cannot compare them.
    return (
        order_of(call.x.shape, call.x.stride()) is None if call.traced else call.output.stride == dense_strides(shape)
    )


@decomposition("constant_pad_nd")
def pad_with_constant(call: Call) -> Any:
    """Let the first and the last rank pad their own pieces. Wide margins are shared out among all ranks."""
    x, margins = call.x, _margins(call)
    call.validate()
    if cropped := _cropped(x, margins):
        return call.op(cropped[0], _pad_list(call, cropped[1]), call["value"])
    layout = result = call.layout.reduced
    for dim, (before, after) in margins.items():
        if _would_swamp(call, dim, before + after):
            x = call.op(x, _pad_list(call, {d: pair for d, pair in margins.items() if d != dim}), call["value"])
            value = torch.full((), call["value"], dtype=x.dtype, device=x.device)
            sides = [value.expand(*x.shape[:dim], n, *x.shape[dim + 1 :]) for n in (before, after)]
            return torch.cat([sides[0], x, sides[1]], dim)
    for dim, (before, after) in margins.items():
        if layout.on(dim):
            layout, split = one_range_each(layout, dim, x.shape[dim])
            sizes, here = padded(split.sizes, before, after), call.mesh.index(split.axes)
            result = with_split(result, split._replace(sizes=sizes))
            margins[dim] = (before if here == 0 else 0, after if here == len(sizes) - 1 else 0)
    local = call.op(own_piece(x, layout), _pad_list(call, margins), call["value"])
    return wrap_result(call, local, result, call.output.stride)


@decomposition(f"_pad_circular {EDGE_PADS}")
def pad_with_own_rows(call: Call) -> Any:
    """Pad by reflecting, replicating or wrapping round. The repeated rows may be a peer's, so they are a halo."""
    x, shape, margins = call.x, call.output.shape, _margins(call)
    edge = next(edge for edge in ("circular", "reflect", "replicate") if edge[:7] in call.op.name())
    if edge == "circular" and (cropped := _cropped(x, {d: m for d, m in margins.items() if call.layout.on(d)})):
        return call.op(cropped[0], _pad_list(call, margins | cropped[1]))  # this one crops first
    layout, halo_specs = in_ranges(call.layout, x.shape, list(margins)), []
    for _, split in splits_of(layout, list(margins)):
        before = margins.pop(split.dim)[0]
        halo_specs.append(HaloSpec(split, split.recut(shape[split.dim], before), -before, -before, edge=edge))
    windows = Windows(call, layout, halo_specs)
    halo = windows.halo
    if edge == "circular" and all(guard_or_false(n >= 0) for pair in margins.values() for n in pair):
        for dim, (before, _) in margins.items():  # the same copy wraps the dims that are not split
            source, result = (Split(dim, (), (sizes[dim],)) for sizes in (x.shape, shape))
            halo_specs.append(HaloSpec(source, result, -before, -before, edge=edge))
        halo, margins = Halo(call.mesh, halo_specs, halo.shape), {}
    local = exchange_halo(windows.piece(call.x), halo, None).to(call.result_dtype)
    return windows.wrap_result(call, call.op(local, _pad_list(call, margins)) if margins else local, call.output.stride)
