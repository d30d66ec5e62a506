"""The kernels that `nn.SyncBatchNorm` calls. Each rank reports the whole tensor's statistics to the layer's group."""

from typing import Any

import torch
from torch import Tensor

from shardwise._lowering.call import Call
from shardwise._lowering.registry import decomposition
from shardwise._ops.pieces import accumulator, along_dim
from shardwise._tensor.local import whole


def _wide(call: Call, name: str) -> Tensor:
    return call[name].to(accumulator(call[name].dtype))  # type: ignore[no-any-return]


def _per_channel(call: Call, name: str, default: float = 0.0) -> Any:
    return default if call[name] is None else along_dim(call[name], 1, call["input"].ndim)


def _other_dims(call: Call) -> list[int]:
    return [0, *range(2, call["input"].ndim)]


@decomposition("batch_norm_stats")
def statistics(call: Call) -> Any:
    variance, mean = torch.var_mean(_wide(call, "input"), _other_dims(call), correction=0)
    return whole(mean), whole(variance + call["eps"]).rsqrt()


@decomposition("batch_norm_elemt")
def normalize(call: Call) -> Any:
    factor = _per_channel(call, "invstd") * _per_channel(call, "weight", 1)
    return ((call.x - _per_channel(call, "mean")) * factor + _per_channel(call, "bias")).to(call.x.dtype)


@decomposition("batch_norm_backward_reduce")
def sums_for_backward(call: Call) -> Any:
    grad, dims, weight = _wide(call, "grad_out"), _other_dims(call), call["weight"]
    total, moment = whole(grad.sum(dims)), whole((grad * (call["input"] - _per_channel(call, "mean"))).sum(dims))
    dtype = total.dtype if weight is None else weight.dtype
    found = total, moment, (moment * call["invstd"]).to(dtype), total.to(dtype, copy=True)
    wanted = call["input_g"], call["input_g"], call["weight_g"], call["bias_g"]
    return tuple(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))


@decomposition("batch_norm_backward_elemt")
def gradient(call: Call) -> Any:
    count, invstd = call["count"].sum(), _per_channel(call, "invstd")
    slope = invstd * invstd * _per_channel(call, "sum_dy_xmu") / count
    centred = (
        call["grad_out"] - _per_channel(call, "sum_dy") / count - (call["input"] - _per_channel(call, "mean")) * slope
    )
    return (centred * (invstd * _per_channel(call, "weight", 1))).to(call["input"].dtype)
