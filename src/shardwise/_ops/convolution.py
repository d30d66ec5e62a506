"""Convolution and transposed convolution."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.halo import Halo, extend, fold
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import sliding, spreading
from shardwise._layout.sizes import ceil_div, holds, most
from shardwise._ops.forms import on_cpu, rule
from shardwise._ops.pieces import shared_piece
from shardwise._ops.windows import Windows, per_dim, splits_of
from shardwise._tensor.call import Call
from shardwise._tensor.gather import announce_gathers
from shardwise._tensor.rules import Dims, across, keeps_channels_last
from shardwise._torch.dispatcher import applier, without_modes

aten = torch.ops.aten

COPY_BYTES = 1 << 18
"""Up to this size, copying a piece into its halo costs less than convolving the edges apart."""


def convolution(call: Call) -> Dims:
    x, weight, transposed = call.x, call["weight"], call["transposed"]

    def pointwise(dim: int) -> bool:
        stride, padding = (values[dim % len(values)] for values in (call["stride"], call["padding"]))
        return holds(weight.shape[2 + dim] == 1) and holds(stride == 1) and holds(padding == 0)

    space: list[Hashable | None] = [dim if pointwise(dim) else None for dim in range(x.ndim - 2)]
    made = "out" if holds(call["groups"] == 1) else None
    kernel = [None, made] if transposed else [made, None]
    inputs: list[Any] = [["batch", None, *space], kernel + [None] * len(space), [made]]
    return Dims(inputs[: len(call.operands)], [["batch", made, *space]], broadcasts=False)


rule("convolution", convolution)
keeps_channels_last.add(
    "convolution", lambda call: call.x.dtype is not torch.float64 or (on_cpu(call) and call.x.ndim == 4)
)


class _Kernel(NamedTuple):
    """The arguments of `convolution` after the tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def span(self, weight: Tensor, i: int) -> int:
        return (weight.shape[2 + i] - 1) * self.dilation[i] + 1

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.convolution(x, weight, bias, *self)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, ...]) -> Any:
        return aten.convolution_backward.default(grad, x, weight, [weight.shape[0]], *self, wanted)


@across("convolution")
def convolve(call: Call) -> Any:
    x, weight, shape, dtype = call.x, call["weight"], call.output.shape, call.result_dtype
    space = range(2, x.ndim)
    if not any(map(call.layout.on, range(1, x.ndim))) or holds(x.numel() == 0):
        return NotImplemented
    if not any(map(call.layout.on, space)) and all(holds(x.shape[dim] == 1) for dim in space):
        return NotImplemented
    layout = in_ranges(call.layout, x.shape, space, whole=[1])
    stride, padding, dilation, extra = (
        per_dim(call[name], len(space), [0] * len(space))
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    kernel = _Kernel(stride, padding, dilation, call["transposed"], extra, call["groups"])
    inner, reaches = kernel._replace(padding=list(padding), output_padding=list(extra)), []
    for i, split in splits_of(layout, space):
        span, inner.padding[i] = kernel.span(weight, i), 0
        if kernel.transposed:
            inner.output_padding[i] = most(stride[i] - span, 0)
            reaches.append(spreading(split, shape[split.dim], most(span, stride[i]), stride[i], padding[i]))
        else:
            reaches.append(sliding(split, shape[split.dim], span, stride[i], padding[i]))

    announce_gathers(call, [(operand, call.grid.whole) for operand in call.operands[1:]], to_align=True)
    weights = [shared_piece(operand.tensor, call.grid.whole, layout).to(dtype) for operand in call.operands[1:]]
    windows = Windows(call, layout, reaches)
    windows.local = windows.local.to(dtype)
    order = call.output.stride
    if kernel.transposed:
        firsts = {reach.source.dim: (reach, reach.result.start(call.grid)) for reach in reaches}
        starts = {dim: row + padding[dim - 2] - r.first(row) * stride[dim - 2] for dim, (r, row) in firsts.items()}
        return windows.joined(windows.run(inner.forward, *weights), order, starts)
    if call.traced:
        return windows.joined(inner.forward(windows.read(), *weights), order)
    return windows.joined(_convolve(windows.halo, kernel, inner, windows.local, *weights), order)


class _Convolve(torch.autograd.Function):
    """Keeps the piece and its halo for backward, and no copy of the two joined.

    A large piece is not copied at all. It is convolved as it is, while the halo travels, and the halo's
    terms are then added to the edges. Either way has the same traffic, so each rank may choose.
    """

    @staticmethod
    def forward(
        ctx: Any, halo: Halo, kernel: _Kernel, inner: _Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        ctx.halo, ctx.kernel, ctx.inner, ctx.in_place = halo, kernel, inner, _lines_up(halo, x)
        arriving = halo.fetch(x)
        if ctx.in_place:
            y = kernel.forward(x, weight, bias)
            for box, strip, _ in _strips(halo, arriving.wait()):
                y[box] += inner.forward(strip, weight)
        else:
            y = inner.forward(halo.join(x, arriving.wait(), memory_format_of(x)), weight, bias)
        ctx.save_for_backward(x, weight, arriving.wait())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x, weight, rows), halo, count = ctx.saved_tensors, ctx.halo, len(ctx.needs_input_grad)
        wanted = (*ctx.needs_input_grad[3:], False)[:3]
        if torch.is_grad_enabled() or not ctx.in_place:
            of_joined, *others = ctx.inner.backward(grad, extend(x, halo, rows), weight, wanted)
            return (None, None, None, fold(of_joined, halo) if wanted[0] else None, *others)[:count]
        edges = [
            (ctx.inner.backward(grad[box], strip, weight, (*wanted[:2], False)), inside)
            for box, strip, inside in _strips(halo, rows)
        ]
        returning = wanted[0] and halo.give_back(x, [grads[0][inside] for grads, inside in edges])
        of_x, of_weight, of_bias = ctx.kernel.backward(grad, x, weight, wanted)
        for grads, _ in edges if wanted[1] else ():
            of_weight += grads[1]
        of_x = halo.add_returned(of_x, returning.wait()) if returning else None
        return (None, None, None, of_x, of_weight, of_bias)[:count]


_convolve = applier(_Convolve)


def _lines_up(halo: Halo, x: Tensor) -> bool:
    """Whether convolving the piece alone gives this rank's rows. Half precision would round their edges twice."""

    def fits(reach: Any) -> bool:
        size, count = reach.source.size(halo.grid), reach.result.size(halo.grid)
        span = reach.span(0, 1)
        in_step = reach.source.start(halo.grid) == reach.result.start(halo.grid) * reach.step
        return bool(size and count and in_step and (size - 2 * reach.before - span) // reach.step + 1 == count)

    return x.nbytes > COPY_BYTES and x.itemsize >= 4 and all(map(fits, halo.reaches)) and not _is_watched()


def _is_watched() -> bool:
    """Whether a dispatch mode sees the ops. That of a selective checkpoint keeps results, which must not change."""
    with without_modes() as modes:
        return bool(modes)


def _strips(halo: Halo, rows: Tensor) -> Iterator[tuple[tuple[slice, ...], Tensor, tuple[slice, ...]]]:
    """For each box of the halo: the results that read it, their input with zeros for the rest, and its place there."""
    for part, value in halo.arrivals(rows):
        box, inside, shape = [slice(None)] * value.ndim, [slice(None)] * value.ndim, list(value.shape)
        for reach in halo.reaches:
            dim, span, step = reach.source.dim, reach.span(0, 1), reach.step
            start, stop = part.target[dim].start, part.target[dim].stop
            # Rows that a long stride skips are read by no result, so this may take one result more than needed.
            first = min(max(ceil_div(start - span + 1, step), 0), start // step)
            last = max(min((stop - 1) // step, reach.result.size(halo.grid) - 1), ceil_div(stop - span, step))
            count = last + 1 - first
            box[dim], inside[dim] = slice(first, first + count), slice(start - first * step, stop - first * step)
            shape[dim] = reach.span(0, count)
        strip = value.new_zeros(shape)
        strip[tuple(inside)] = value
        yield tuple(box), strip, tuple(inside)
