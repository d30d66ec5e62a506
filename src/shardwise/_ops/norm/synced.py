"""The kernels that `nn.SyncBatchNorm` calls. Each rank reports the whole tensor's statistics to the layer's group.

So the group counts each element once for each rank of the mesh. That cancels in the mean, the variance and the
gradients, and only the correction that makes the running variance unbiased has to allow for it.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._comm.groups import MESHES
from shardwise._comm.refusal import refusal
from shardwise._lowering.call import Call
from shardwise._lowering.registry import decomposition
from shardwise._ops.pieces import accumulator, along_dim
from shardwise._sharding import MeshInfo
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._tensor.user_functions import function_inputs


def _wide(call: Call, name: str) -> Tensor:
    return call[name].to(accumulator(call[name].dtype))  # type: ignore[no-any-return]


def _per_channel(call: Call, name: str, default: float = 0.0) -> Any:
    return default if call[name] is None else along_dim(call[name], 1, call["input"].ndim)


def _other_dims(call: Call) -> list[int]:
    return [0, *range(2, call["input"].ndim)]


@decomposition("batch_norm_stats", "first")
def statistics(call: Call) -> Any:
    variance, mean = torch.var_mean(_wide(call, "input"), _other_dims(call), correction=0)
    return whole(mean), whole(variance + call["eps"]).rsqrt()


@decomposition("batch_norm_gather_stats_with_counts", "first")
def combined_statistics(call: Call) -> Any:
    """Combines the rows of statistics that the group's ranks have reported. The input's values are not read."""
    eps, copies = call["eps"], _copies_in_group(call)
    means, counts = whole(call["mean"]).double(), whole(call["counts"]).double().unsqueeze(1)
    total, variances = counts.sum(), whole(call["invstd"]).double().pow(-2) - eps
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean).square()) * counts).sum(0) / total
    for state, value in ((call["running_mean"], mean), (call["running_var"], variance * (total / (total - copies)))):
        if state is not None:
            state.data.lerp_(value.to(state.dtype), call["momentum"])
    dtype = accumulator(call["mean"].dtype)
    return mean.to(dtype), (variance + eps).rsqrt().to(dtype)


def _copies_in_group(call: Call) -> int:
    """How many ranks of the layer's group report this same tensor. The group is an argument of torch's Function."""
    shape = tuple(call.x.shape)
    layer = f"nn.SyncBatchNorm got an input of shape {shape} on {len(call.mesh.ranks)} ranks"
    if call.traced:
        raise refusal(f"{layer}, and cannot be compiled into one graph. Drop fullgraph=True, or use nn.BatchNorm.")
    count, dtype = call.x.numel() // shape[1], call["counts"].dtype
    if count > (most := min(torch.iinfo(torch.int32).max, int(torch.finfo(dtype).max))):
        raise refusal(
            f"{layer}. With statistics in {dtype} it can count only {most:,} values for each channel, not {count:,}. "
            "Use nn.BatchNorm, which covers the whole split tensor."
        )
    group = next((x for x in function_inputs() if isinstance(x, dist.ProcessGroup)), None)
    if group is None:
        return 1
    members = dist.get_process_group_ranks(group)
    copies = len({*members} & {*call.mesh.ranks})
    if len(members) % copies:
        raise refusal(
            f"{layer}, of which {copies} are in its process group of {len(members)}. Give it a group that has equally "
            "many ranks of each data-parallel replica."
        )
    if count == 1 and copies == len(members):
        raise refusal(f"{layer}, with one value for each channel. Training needs more than one.")
    return copies


def count_plain_inputs_once(model: nn.Module, replica: MeshInfo) -> None:
    """Tells the `nn.SyncBatchNorm` layers of `model` that the ranks of `replica` hold the same plain tensors.

    A layer gets such a tensor after global pooling, for example, and torch would count it once for each of them.
    """
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm) and len(replica.ranks) > 1:
            if hook := vars(layer).get("_shardwise_hook"):
                hook.remove()
            vars(layer)["_shardwise_hook"] = layer.register_forward_pre_hook(partial(_before_layer, replica.key))


def count_plain_inputs_as_torch_does(model: nn.Module) -> None:
    """Undoes `count_plain_inputs_once`."""
    for layer in model.modules():
        if hook := vars(layer).pop("_shardwise_hook", None):
            hook.remove()


def _before_layer(key: str, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """It holds the key of the mesh, so that the model can be copied, pickled and used in another job."""
    if layer.training and args and type(args[0]) is not ShardTensor:
        return (_replicated(args[0], key),)
    return None


@torch.compiler.disable
def _replicated(x: Tensor, key: str) -> Tensor:
    return redistributed(x, MESHES[key].whole) if key in MESHES and dist.is_initialized() else x


@decomposition("batch_norm_elemt", "first")
def normalize(call: Call) -> Any:
    factor = _per_channel(call, "invstd") * _per_channel(call, "weight", 1)
    return ((call.x - _per_channel(call, "mean")) * factor + _per_channel(call, "bias")).to(call.x.dtype)


@decomposition("batch_norm_backward_reduce", "first")
def sums_for_backward(call: Call) -> Any:
    grad, dims, weight = _wide(call, "grad_out"), _other_dims(call), call["weight"]
    total, moment = whole(grad.sum(dims)), whole((grad * (call["input"] - _per_channel(call, "mean"))).sum(dims))
    dtype = total.dtype if weight is None else weight.dtype
    found = total, moment, (moment * call["invstd"]).to(dtype), total.to(dtype, copy=True)
    wanted = call["input_g"], call["input_g"], call["weight_g"], call["bias_g"]
    return tuple(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))


@decomposition("batch_norm_backward_elemt", "first")
def gradient(call: Call) -> Any:
    count, invstd = call["count"].sum(), _per_channel(call, "invstd")
    slope = invstd * invstd * _per_channel(call, "sum_dy_xmu") / count
    centred = (
        call["grad_out"] - _per_channel(call, "sum_dy") / count - (call["input"] - _per_channel(call, "mean")) * slope
    )
    return (centred * (invstd * _per_channel(call, "weight", 1))).to(call["input"].dtype)
