"""Convolution and transposed convolution."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.halo import Halo, cut, exchange_halo, halo_adjoint
from shardwise._compat.dispatcher import applier, unwrapped, without_modes
from shardwise._lowering.call import Call
from shardwise._lowering.gather import gather_warning_for
from shardwise._lowering.registry import Dims, lowering
from shardwise._ops.forms import on_cpu, rule
from shardwise._ops.pieces import terms_of
from shardwise._ops.spatial.windows import Windows, per_dim, splits_of
from shardwise._sharding import Shape
from shardwise._sharding.arranging import in_ranges
from shardwise._sharding.halo import Box, HaloSpec, Part, Rows, sliding, spreading
from shardwise._sharding.sizes import ceil_div, guard_or_false, sym_max
from shardwise._tensor.local import to_local

_CONVOLUTION_BACKWARD = unwrapped(torch.ops.aten.convolution_backward.default)

COPY_BYTES = 1 << 22
"""Up to this size, copying a piece into its halo costs less than convolving the edges apart."""


def convolution(call: Call) -> Dims:
    x, weight, transposed = call.x, call["weight"], call["transposed"]

    def pointwise(dim: int) -> bool:
        stride, padding = (values[dim % len(values)] for values in (call["stride"], call["padding"]))
        return (
            guard_or_false(weight.shape[2 + dim] == 1) and guard_or_false(stride == 1) and guard_or_false(padding == 0)
        )

    space: list[Hashable | None] = [dim if pointwise(dim) else None for dim in range(x.ndim - 2)]
    made = "out" if guard_or_false(call["groups"] == 1) else None
    kernel = [None, made] if transposed else [made, None]
    inputs: list[Any] = [["batch", None, *space], kernel + [None] * len(space), [made]]
    return Dims(inputs[: len(call.operands)], [["batch", made, *space]], broadcasts=False)


rule(
    "convolution",
    convolution,
    channels_last=lambda call: call.x.dtype is not torch.float64 or (on_cpu(call) and call.x.ndim == 4),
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
        return _CONVOLUTION_BACKWARD(grad, x, weight, [grad.shape[1]], *self, wanted)


@lowering("convolution")
def convolve(call: Call) -> Any:
    x, weight, shape, dtype = call.x, call["weight"], call.output.shape, call.result_dtype
    space = range(2, x.ndim)
    if not any(map(call.layout.on, range(1, x.ndim))) or guard_or_false(x.numel() == 0):
        return NotImplemented
    if not any(map(call.layout.on, space)) and all(guard_or_false(x.shape[dim] == 1) for dim in space):
        return NotImplemented
    layout = in_ranges(call.layout, x.shape, space, whole=[1])
    stride, padding, dilation, extra = (
        per_dim(call[name], len(space), [0] * len(space))
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    kernel = _Kernel(stride, padding, dilation, call["transposed"], extra, call["groups"])
    inner, halo_specs = kernel._replace(padding=list(padding), output_padding=list(extra)), []
    for i, split in splits_of(layout, space):
        span, inner.padding[i] = kernel.span(weight, i), 0
        if kernel.transposed:
            inner.output_padding[i] = sym_max(stride[i] - span, 0)
            halo_specs.append(spreading(split, shape[split.dim], sym_max(span, stride[i]), stride[i], padding[i]))
        else:
            halo_specs.append(sliding(split, shape[split.dim], span, stride[i], padding[i]))

    whole = call.mesh.whole
    warn = gather_warning_for(call, [(operand, whole) for operand in call.operands[1:]], to_align=True)
    windows, terms, starts = Windows(call, layout, halo_specs), terms_of(whole, layout), {}
    for halo_spec in halo_specs if kernel.transposed else ():
        dim, row = halo_spec.source.dim, halo_spec.result.start(call.mesh)
        starts[dim] = row + padding[dim - 2] - halo_spec.first(row) * stride[dim - 2]
    join, casts = windows.joiner(call, dtype, starts), any(o.tensor.dtype is not dtype for o in call.operands)
    plain, read = (
        call.traced or windows.own_rows is not None,
        windows.read if kernel.transposed else windows.read_sliding,
    )
    local = None if plain else _Convolution(windows.halo, kernel, inner, _edges(windows.halo, kernel, dtype))

    def program(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Any:
        if warn:
            warn()
        weights = [to_local(t, whole, terms) for t in ((weight,) if bias is None else (weight, bias))]
        x = windows.piece(x)
        if casts:
            x, *weights = (t.to(dtype) for t in (x, *weights))
        return join(_convolve(local, x, *weights) if local else inner.forward(read(x), *weights))

    return program


class _Edge(NamedTuple):
    """Where one box of the halo counts."""

    results: Box
    """Those that read it."""
    shape: Shape
    """Of their input."""
    place: Box
    """Its place in that input."""

    def strip(self, value: Tensor) -> Tensor:
        """Their input, with zeros for all but this box."""
        strip = value.new_zeros(self.shape)
        cut(strip, self.place).copy_(value)
        return strip


class _Convolution(NamedTuple):
    halo: Halo
    kernel: _Kernel
    inner: _Kernel
    """Without padding along the split dims."""
    edges: list[_Edge] | None
    """One for each box of the halo, if convolving the piece alone gives this rank's rows."""


class _Convolve(torch.autograd.Function):
    """Keeps the piece and its halo for backward, and no copy of the two joined.

    A large piece is not copied at all. It is convolved as it is, while the halo travels, and the halo's
    terms are then added to the edges. Either way has the same traffic, so each rank may choose.
    """

    @staticmethod
    def forward(ctx: Any, local: _Convolution, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        halo, kernel, inner, edges = ctx.local = local
        ctx.in_place = edges is not None and x.nbytes > COPY_BYTES and not _is_watched()
        arriving = halo.fetch(x)
        if edges is not None and ctx.in_place:
            y, rows = kernel.forward(x, weight, bias), arriving.wait()
            for edge, (_, value) in zip(edges, halo.arrivals(rows), strict=True):
                cut(y, edge.results).add_(inner.forward(edge.strip(value), weight))
        else:
            rows = arriving.wait()
            y = inner.forward(halo.join(x, rows, memory_format_of(x)), weight, bias)
        ctx.save_for_backward(x, weight, rows)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x, weight, rows), (halo, kernel, inner, edges) = ctx.saved_tensors, ctx.local
        wanted, count = (*ctx.needs_input_grad[1:], False)[:3], len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            of_joined, *others = inner.backward(grad, exchange_halo(x, halo, rows), weight, wanted)
            return (None, halo_adjoint(of_joined, halo) if wanted[0] else None, *others)[:count]
        if not ctx.in_place:
            order = memory_format_of(x)
            of_joined, *others = inner.backward(grad, halo.join(x, rows, order), weight, wanted)
            return (None, halo.start_adjoint(of_joined, order).wait() if wanted[0] else None, *others)[:count]
        at_edges = [
            (inner.backward(cut(grad, edge.results), edge.strip(value), weight, (*wanted[:2], False)), edge.place)
            for edge, (_, value) in zip(edges, halo.arrivals(rows), strict=True)
        ]
        returning = wanted[0] and halo.give_back(x, [cut(grads[0], place) for grads, place in at_edges])
        of_x, of_weight, of_bias = kernel.backward(grad, x, weight, wanted)
        for grads, _ in at_edges if wanted[1] else ():
            of_weight += grads[1]
        of_x = halo.add_returned(of_x, returning.wait()) if returning else None
        return (None, of_x, of_weight, of_bias)[:count]


_convolve = applier(_Convolve, direct=True)


def _is_watched() -> bool:
    """Whether a dispatch mode sees the ops. That of a selective checkpoint keeps results, which must not change."""
    with without_modes() as modes:
        return bool(modes)


def _edges(halo: Halo, kernel: _Kernel, dtype: torch.dtype) -> list[_Edge] | None:
    """Half precision would round the edges twice."""

    def lines_up(halo_spec: HaloSpec) -> bool:
        size, count = halo_spec.source.size(halo.mesh), halo_spec.result.size(halo.mesh)
        span = halo_spec.span(0, 1)
        in_step = halo_spec.source.start(halo.mesh) == halo_spec.result.start(halo.mesh) * halo_spec.step
        return bool(size and count and in_step and (size - 2 * halo_spec.before - span) // halo_spec.step + 1 == count)

    if kernel.transposed or dtype.itemsize < 4 or not all(map(lines_up, halo.halo_specs)):
        return None
    return [_edge(halo, part) for parts in halo.plan.received.values() for part in parts]


def _edge(halo: Halo, part: Part) -> _Edge:
    results, place, shape = [], [], list(part.shape)
    for halo_spec, (dim, start, length) in zip(halo.halo_specs, part.target, strict=True):
        span, step, stop = halo_spec.span(0, 1), halo_spec.step, start + length
        # Rows that a long stride skips are read by no result, so this may take one result more than needed.
        first = min(max(ceil_div(start - span + 1, step), 0), start // step)
        last = max(min((stop - 1) // step, halo_spec.result.size(halo.mesh) - 1), ceil_div(stop - span, step))
        results.append(Rows(dim, first, last + 1 - first))
        place.append(Rows(dim, start - first * step, length))
        shape[dim] = halo_spec.span(0, last + 1 - first)
    return _Edge(tuple(results), tuple(shape), tuple(place))
