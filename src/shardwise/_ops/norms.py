"""Normalisation layers. Along a split dim only statistics travel, in float32 at least."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._layout.sizes import most
from shardwise._ops.forms import accumulator, independent_except, rule
from shardwise._tensor.bridge import whole
from shardwise._tensor.call import Call
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.rules import Dims, across


def _last_dims(call: Call) -> range:
    return range(call.x.ndim - len(call["normalized_shape"]), call.x.ndim)


def _per_channel(call: Call, free: Sequence[int]) -> Dims | None:
    if call.x.ndim < 2:
        return None
    labels = [dim if dim in free else None for dim in range(call.x.ndim)]
    return Dims([labels] + [[1]] * (len(call.operands) - 1), [labels], broadcasts=False)


def batch_norm_dims(call: Call) -> Dims | None:
    """Running statistics are updated where they lie, so a kernel cannot be given a part of them."""
    if not call["training"]:
        return _per_channel(call, range(call.x.ndim))
    return _per_channel(call, [1]) if call["running_mean"] is None else None


rule("layer_norm rms_norm native_layer_norm", lambda call: independent_except(call, _last_dims(call)))
rule("group_norm", lambda call: independent_except(call, range(1, call.x.ndim)))
rule("batch_norm", batch_norm_dims)
rule("instance_norm", lambda call: _per_channel(call, [0, 1]) if call["running_mean"] is None else None)


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 along `dims`, and the mean and variance that it had."""
    x = x.to(accumulator(x.dtype))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = centred.square().mean(dims, keepdim=True)
    return centred * (variance + eps).rsqrt(), mean, variance


def _affine(call: Call, y: Tensor, per_channel: bool) -> Tensor:
    shape = (-1, *[1] * (y.ndim - 2))
    for name, combine in (("weight", torch.mul), ("bias", torch.add)):
        if (values := call.get(name)) is not None:
            y = combine(y, values.view(shape) if per_channel else values)
    return y.to(call.result_dtype)


@across("layer_norm")
def layer_norm(call: Call) -> Any:
    assert call.output  # raises for shapes that do not fit
    return _affine(call, _standardized(call.x, list(_last_dims(call)), call["eps"])[0], False)


@across("rms_norm")
def rms_norm(call: Call) -> Any:
    assert call.output
    x = call.x.to(accumulator(call.x.dtype))
    eps = torch.finfo(x.dtype).eps if call["eps"] is None else call["eps"]
    return _affine(call, x * (x.square().mean(list(_last_dims(call)), keepdim=True) + eps).rsqrt(), False)


@across("group_norm")
def group_norm(call: Call) -> Any:
    assert call.output
    groups = call.x.unflatten(1, (call["num_groups"], call.x.shape[1] // call["num_groups"]))
    return _affine(call, _standardized(groups, list(range(2, groups.ndim)), call["eps"])[0].flatten(1, 2), True)


@across("batch_norm instance_norm")
def channel_norm(call: Call) -> Any:
    x, by_batch = call.x, call.op.overloadpacket is torch.ops.aten.batch_norm
    if x.ndim < 2 or (by_batch and not call["training"]):
        return NotImplemented
    if not by_batch and not call["use_input_stats"]:
        state = call["weight"], call["bias"], call["running_mean"], call["running_var"]
        return torch.batch_norm(x, *state, False, 0.0, call["eps"], False)
    assert call.output
    y, mean, variance = _standardized(x, [0] * by_batch + list(range(2, x.ndim)), call["eps"])
    count = x.numel() // most(mean.numel(), 1)
    with torch.no_grad():
        for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
            if (running := call[name]) is not None:
                value = value.mean([0, *range(2, x.ndim)])
                value = value if type(running) is ShardTensor else whole(value)
                # Through `.data`, since torch's kernels do not count this as a write either.
                running.data.lerp_(value.to(running.dtype), call["momentum"])
    return _affine(call, y, True)
