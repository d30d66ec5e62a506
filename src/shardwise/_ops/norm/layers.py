"""The rules and lowerings of torch's norm ops. Along a split dim only statistics travel, in float32 at least."""

import math
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.registry import DimLabels, Program, lowering
from shardwise._layout import Layout
from shardwise._layout.arranging import one_range_each, with_split
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._ops.norm.algorithm import Norm
from shardwise._ops.pieces import accumulation_dtype, partial_grad_layout, readonly_piece
from shardwise._ops.rules import independent_except, on_cpu, rule
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, to_local, whole
from shardwise._torch.tracing import TRACED_TYPES


def _last_dims(call: Call) -> range:
    return range(call.x.ndim - len(call["normalized_shape"]), call.x.ndim)


def _per_channel(call: Call, free: Sequence[int]) -> DimLabels | None:
    """Return labels that let the dims `free` of the input be split, for a norm with parameters for each channel."""
    if call.x.ndim < 2:
        return None
    labels = [dim if dim in free else None for dim in range(call.x.ndim)]
    return DimLabels([labels] + [[1]] * (len(call.operands) - 1), [labels], broadcasts=False)


def batch_norm_dims(call: Call) -> DimLabels | None:
    """Label a batch norm, unless it updates running statistics.

    Those are updated where they lie, so a kernel cannot be given a part of them.
    """
    if not call["training"]:
        return _per_channel(call, range(call.x.ndim))
    return _per_channel(call, [1]) if call["running_mean"] is None else None


rule("layer_norm rms_norm native_layer_norm", lambda call: independent_except(call, _last_dims(call)))
rule("group_norm", lambda call: independent_except(call, range(1, call.x.ndim)), channels_last=on_cpu)
rule("batch_norm", batch_norm_dims)
rule("instance_norm", lambda call: _per_channel(call, [0, 1]) if call["running_mean"] is None else None)


def _normalizer(
    call: Call, layout: Layout, kind: str, first: int, eps: float, **options: Any
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Return a function like `Norm.__call__` that takes the op's own tensors and returns a split result."""
    norm = Norm(call.x, layout, call.traced, kind, first, eps, call.result_dtype, **options)
    spanned = norm.dims if kind == "layer" else [1]
    own = layout.with_splits(split.at(split.dim - spanned[0]) for split in layout.splits if split.dim in spanned)
    # The norm's own sums complete the gradients of the weight and the bias, except across other split dims.
    partial_grad = partial_grad_layout(own, layout.without(*norm.dims))
    ready = {NoneType, Tensor, Parameter, *TRACED_TYPES} if partial_grad.is_whole else {NoneType}
    output = plan_result(call, call.x.shape, call.output.stride, call.result_dtype, layout)

    def normalize(x: Tensor, weight: Any, bias: Any, *running: Any) -> tuple[Tensor, Tensor | None]:
        weight = weight if type(weight) in ready else to_local(weight, own, partial_grad)
        bias = bias if type(bias) in ready else to_local(bias, own, partial_grad)
        y, moments = norm(readonly_piece(x, layout), weight, bias, running)
        return from_local(y, *output), moments

    return normalize


@lowering("layer_norm rms_norm")
def layer_norm(call: Call) -> Program:
    dims, centred = _last_dims(call), call.op.overloadpacket is torch.ops.aten.layer_norm
    eps = torch.finfo(accumulation_dtype(call.x.dtype)).eps if call["eps"] is None else call["eps"]
    if call.x.is_complex():  # only the RMS norm takes these, and it squares them as they are
        call.validate()

        def of_complex(x: Tensor, shape: Any, weight: Tensor | None = None, *_: Any) -> Tensor:
            y = x * (x.square().mean(list(dims), keepdim=True) + eps).rsqrt()
            return y if weight is None else y * weight

        return of_complex
    normalize = _normalizer(call, call.layout.reduced, "layer", dims[0], eps, centred=centred)
    return lambda x, shape, weight=None, bias=None, *_: normalize(x, weight, bias if centred else None)[0]


@lowering("group_norm")
def group_norm(call: Call) -> Program:
    call.validate()
    layout, channels = call.layout.reduced, call.x.shape[1]
    width = channels // call["num_groups"]
    if layout.on(1):  # cut the channels between groups
        layout, split = one_range_each(layout, 1, channels)
        groups = split.recut(call["num_groups"], 0, 1, sym_max(width, 1))
        layout = with_split(layout, groups.scaled(width))
    normalize = _normalizer(call, layout, "group", 2, call["eps"], width=width)
    return lambda x, groups, weight=None, bias=None, *_: normalize(x, weight, bias)[0]


@lowering("batch_norm instance_norm")
def channel_norm(call: Call) -> Any:
    by_batch, layout, eps = call.op.overloadpacket is torch.ops.aten.batch_norm, call.layout.reduced, call["eps"]
    if call.x.ndim < 2 or (by_batch and not call["training"]):
        return NotImplemented
    if not by_batch and not call["use_input_stats"]:
        return lambda x, weight, bias, mean, var, *_: torch.batch_norm(
            x, weight, bias, mean, var, False, 0.0, eps, False
        )
    states, momentum = [call["running_mean"], call["running_var"]], call["momentum"]
    wide, is_local = accumulation_dtype(call.x.dtype), by_batch and not call.traced and not layout.on(1)
    at_once = is_local and all(type(state) is Tensor and state.dtype is wide for state in states)
    update = _updater(call, layout, by_batch, at_once)
    normalize = _normalizer(call, layout, "batch" if by_batch else "group", 2, eps, may_gather=at_once or not update)

    def program(x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, *_: Any) -> Tensor:
        y, moments = normalize(x, weight, bias, running_mean, running_var, momentum)
        if update and moments is not None:
            update(moments, running_mean, running_var)
        return y

    return program


def _updater(call: Call, layout: Layout, by_batch: bool, at_once: bool) -> Callable[[Tensor, Any, Any], None] | None:
    """Return a function that moves the running statistics towards the moments, or None if there are none to update.

    `at_once` says that they are plain tensors with the shape and the dtype of this rank's moments.
    """
    shape, traced, momentum = call.x.shape, call.traced, call["momentum"]
    dims = [0] * by_batch + list(range(2, len(shape)))
    size, rest, dtype = math.prod(shape[dim] for dim in dims), layout.without(*dims), accumulation_dtype(call.x.dtype)
    if (call["running_mean"] is None and call["running_var"] is None) or guard_or_false(size == 0):
        return None
    samples = 1 if by_batch else shape[0], shape[1]
    output = plan_result(call, samples, None, dtype, rest) if rest.splits else None

    def update(moments: Tensor, *running: Any) -> None:
        # Torch's kernels do not count this as a write. A graph would miss one through `.data`.
        mean, variance = moments.unbind()
        if at_once and size > 1:
            torch._foreach_lerp_([running[0].data, running[1].data], [mean, variance * (size / (size - 1))], momentum)
            return
        with torch.no_grad():
            for state, value in zip(running, (mean, variance * size / (size - 1)), strict=True):
                if state is not None:
                    if output or not by_batch:
                        value = value.view(rest.local_shape(samples))
                        value = (from_local(value, *output) if output else value).mean(0)
                    value = value if type(state) is ShardTensor else whole(value)
                    (state if traced else state.data).lerp_(value.to(state.dtype), momentum)

    return update
