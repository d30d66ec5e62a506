"""Convolution and transposed convolution, as a stencil."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.gather import gather_warning_for
from shardwise._dispatch.registry import DimLabels, lowering
from shardwise._layout import Shape
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import Box, HaloSpec, Rows, sliding, sliding_reach, spreading
from shardwise._layout.sizes import ceil_div, guard_or_false, sym_max
from shardwise._ops.pieces import partial_grad_layout
from shardwise._ops.rules import on_cpu, rule
from shardwise._ops.spatial.halo_buffer import take_halo_buffer
from shardwise._ops.spatial.stencil import Stencil, plan_buffered_stencil, plan_stencil
from shardwise._ops.spatial.stencil_autograd import LocalKernel
from shardwise._ops.spatial.windows import Windows, per_dim, splits_of
from shardwise._tensor.local import to_local
from shardwise._torch.dispatcher import cpp_binding_of

_CONVOLUTION_BACKWARD = cpp_binding_of(torch.ops.aten.convolution_backward.default)


def convolution_labels(call: Call) -> DimLabels:
    """Let the batch and the output channels be split, and any spatial dim along which the kernel is pointwise."""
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
    return DimLabels(inputs[: len(call.operands)], [["batch", made, *space]], broadcasts=False)


rule(
    "convolution",
    convolution_labels,
    channels_last=lambda call: call.x.dtype is not torch.float64 or (on_cpu(call) and call.x.ndim == 4),
)


class _ConvKernel(NamedTuple):
    """The `WindowKernel` of a convolution. Its fields are the arguments of `aten.convolution` after the tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def forward(self, x: Tensor, *weights: Tensor) -> tuple[Tensor]:
        return (torch.convolution(x, weights[0], weights[1] if len(weights) > 1 else None, *self),)

    def backward(self, grad: Tensor, x: Tensor, shape: Shape, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        return _CONVOLUTION_BACKWARD(grad, x, saved[0], [grad.shape[1]], *self, wanted)


@lowering("convolution")
def convolve(call: Call) -> Any:
    """Plan a convolution of an input that is split along its spatial dims. A split of the channels is moved away."""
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
    kernel, halo_specs = _ConvKernel(stride, padding, dilation, call["transposed"], extra, call["groups"]), []
    spans = [(weight.shape[dim] - 1) * step + 1 for dim, step in zip(space, dilation, strict=True)]
    for i, split in splits_of(layout, space):
        make, span = (spreading, sym_max(spans[i], stride[i])) if kernel.transposed else (sliding, spans[i])
        halo_specs.append(make(split, shape[split.dim], span, stride[i], padding[i]))
    weight_bytes = 0 if call.traced else weight.numel() * dtype.itemsize
    if kernel.transposed:
        local: Any = partial(_local_transposed, kernel, spans, halo_specs, call.traced)
        stencil = Stencil(local, None, weight_bytes, local)
    else:
        local = partial(_local_convolution, kernel, spans)
        stencil = Stencil(local, list(map(sliding_reach, halo_specs)), weight_bytes, partial(local, trims=True))

    whole = call.mesh.whole
    warn = gather_warning_for(call, [(operand, whole) for operand in call.operands[1:]], to_align=True)
    windows, partial_grad = Windows(call, layout, halo_specs), partial_grad_layout(whole, layout)
    on_piece, join = plan_stencil(call, windows, stencil, dtype), windows.result_wrapper(call, dtype)
    follows_a_pad = not (call.traced or kernel.transposed or any(padding[spec.source.dim - 2] for spec in halo_specs))
    buffered = (
        plan_buffered_stencil(call, windows.halo, stencil, dtype) if follows_a_pad and layout == call.layout else None
    )
    casts = any(o.tensor.dtype is not dtype for o in call.operands)

    def program(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Any:
        if warn:
            warn()
        weights = [to_local(t, whole, partial_grad) for t in ((weight,) if bias is None else (weight, bias))]
        if buffered and (buffer := take_halo_buffer(x, buffered.own, buffered.lengths)) is not None:
            x, run = buffer, buffered.run
        else:
            x, run = windows.piece(x), on_piece
        if casts:
            x, *weights = [t.to(dtype) for t in (x, *weights)]
        return join(run(x, *weights))

    return program


def _local_convolution(
    kernel: _ConvKernel, spans: list[int], results: Box, rows: Box | None, trims: bool = False
) -> LocalKernel:
    """Return the kernel that computes `results` from `rows` of the input, as `Stencil.local` must.

    Torch pads both ends alike, so the padding that one end needs may give extra results at the other. With `trims`, the
    taps of the weight that meet only padding are left out.
    """
    padding, made, taps = list(kernel.padding), [], []
    for wanted in results:
        padding[wanted.dim - 2] = 0
    for wanted, (dim, start, length) in zip(results, rows or (), strict=False):
        stride, dilation, span = kernel.stride[dim - 2], kernel.dilation[dim - 2], spans[dim - 2]
        front, travel = start + kernel.padding[dim - 2] - wanted.start * stride, (wanted.length - 1) * stride
        if trims:
            first = min(max(ceil_div(front - travel, dilation), 0), (span - 1) // dilation)
            last = max(min(front + length - 1, span - 1) // dilation, first)
            taps.append(Rows(dim, first, last + 1 - first))
            front, span = front - first * dilation, (last - first) * dilation + 1
        least = max(front, travel + span - front - length, 0)
        pad = padding[dim - 2] = least + (front - least) % stride
        made.append(Rows(dim, wanted.start - (pad - front) // stride, (length + 2 * pad - span) // stride + 1))
    return LocalKernel(kernel._replace(padding=padding), tuple(made), tuple(taps))


def _local_transposed(
    kernel: _ConvKernel, spans: list[int], halo_specs: list[HaloSpec], traced: bool, results: Box, rows: Box | None
) -> LocalKernel | None:
    """Return the transposed kernel that computes `results` from `rows` of the input, as `Stencil.local` must.

    A transposed convolution's padding takes results off both ends, and its output padding puts some back.
    """
    padding, extra, made = list(kernel.padding), list(kernel.output_padding), []
    for wanted, (dim, start, length) in zip(results, rows or map(HaloSpec.read_by, halo_specs, results), strict=True):
        i, stride = dim - 2, kernel.stride[dim - 2]
        first, count = start * stride - kernel.padding[i], (length - 1) * stride + spans[i]
        if traced:  # a padding that followed from the cuts would tie the graph to them
            padding[i], extra[i] = 0, sym_max(stride - spans[i], 0)
        else:
            unwanted = first + count - wanted.stop
            padding[i] = min(wanted.start - first, unwanted + stride - 1)
            extra[i] = max(padding[i] - unwanted, 0)
            if padding[i] < 0:
                return None
        made.append(Rows(dim, first + padding[i], count - 2 * padding[i] + extra[i]))
    return LocalKernel(kernel._replace(padding=padding, output_padding=extra), tuple(made))
