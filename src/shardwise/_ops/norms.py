"""Normalisation layers. Along a split dim only statistics travel, in float32 at least."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._layout import Layout
from shardwise._layout.arranging import one_range_each, with_split
from shardwise._layout.sizes import holds, most
from shardwise._ops.forms import independent_except, on_cpu, rule
from shardwise._ops.moments import Sample, normalize
from shardwise._ops.pieces import accumulator, joined, own_piece, shared_piece
from shardwise._tensor.bridge import whole
from shardwise._tensor.call import Call
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.rules import Dims, across, keeps_channels_last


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
keeps_channels_last.add("group_norm", on_cpu)


def _affine(call: Call, layout: Layout, dims: Sequence[int]) -> list[Tensor | None]:
    """This rank's parts of the weight and the bias, which span `dims`, shaped to broadcast."""
    own = layout.with_splits(split.at(split.dim - dims[0]) for split in layout.splits if split.dim in dims)
    found = [shared_piece(t, own, layout) if (t := call.get(name)) is not None else None for name in ("weight", "bias")]
    return [t if t is None else t.view(*t.shape, *[1] * (call.x.ndim - 1 - dims[-1])) for t in found]


def _result(call: Call, y: Tensor, layout: Layout) -> Tensor:
    return joined(call, y, layout, call.output.stride)


@across("layer_norm rms_norm")
def layer_norm(call: Call) -> Any:
    x, dims, layout, dtype = call.x, list(_last_dims(call)), call.layout.settled, call.result_dtype
    eps = torch.finfo(accumulator(x.dtype)).eps if call["eps"] is None else call["eps"]
    centred = call.op.overloadpacket is torch.ops.aten.layer_norm
    if x.is_complex():  # only the RMS norm takes these, and it squares them as they are
        y = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
        return y if call["weight"] is None else y * call["weight"]
    sample = Sample.along(layout, x.shape, dims, eps, dtype, centred)
    return _result(call, normalize(own_piece(x, layout), _affine(call, layout, dims), sample)[0], layout)


@across("group_norm")
def group_norm(call: Call) -> Any:
    x, layout, dtype = call.x, call.layout.settled, call.result_dtype
    width = x.shape[1] // call["num_groups"]
    if layout.on(1):  # cut the channels between groups
        layout, split = one_range_each(layout, 1, x.shape[1])
        groups = split.recut(call["num_groups"], 0, 1, most(width, 1))
        layout = with_split(layout, groups.scaled(width))
    local, affine = own_piece(x, layout), _affine(call, layout, [1])
    shape = (local.shape[1] // most(width, 1), width)
    sample = Sample.along(layout, x.shape, range(2, x.ndim), call["eps"], dtype)
    sample = sample._replace(dims=list(range(2, x.ndim + 1)), size=sample.size * width)
    y = normalize(local.unflatten(1, shape), [t if t is None else t.unflatten(0, shape) for t in affine], sample)[0]
    return _result(call, y.flatten(1, 2), layout)


@across("batch_norm instance_norm")
def channel_norm(call: Call) -> Any:
    x, by_batch, layout = call.x, call.op.overloadpacket is torch.ops.aten.batch_norm, call.layout.settled
    if x.ndim < 2 or (by_batch and not call["training"]):
        return NotImplemented
    if not by_batch and not call["use_input_stats"]:
        state = call["weight"], call["bias"], call["running_mean"], call["running_var"]
        return torch.batch_norm(x, *state, False, 0.0, call["eps"], False)
    sample = Sample.along(layout, x.shape, [0] * by_batch + list(range(2, x.ndim)), call["eps"], call.result_dtype)
    y, mean, variance = normalize(own_piece(x, layout), _affine(call, layout, [1]), sample)
    rest = layout.without(*sample.dims)
    with torch.no_grad():
        for name, value in (("running_mean", mean), ("running_var", variance * sample.size / (sample.size - 1))):
            if (running := call[name]) is not None and not holds(sample.size == 0):
                value = (joined(call, value, rest) if rest.splits else value).mean([0, *range(2, x.ndim)])
                value = value if type(running) is ShardTensor else whole(value)
                # Torch's kernels do not count this as a write. A graph would miss one through `.data`.
                (running if call.traced else running.data).lerp_(value.to(running.dtype), call["momentum"])
    return _result(call, y, layout)
