"""The ops that `nn.SyncBatchNorm` calls. Each rank reports the whole tensor's statistics to the layer's process group.

So the group counts each element once for each rank of the mesh. That cancels in the mean, the variance and the
gradients, and only the correction that makes the running variance unbiased has to allow for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._collectives.move import move
from shardwise._comm.groups import MESHES
from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.registry import decomposition
from shardwise._layout import MeshInfo
from shardwise._ops.norm.algorithm import Norm
from shardwise._ops.pieces import accumulation_dtype
from shardwise._refusal import refusal
from shardwise._tensor.backward import function_inputs
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, layout_on, piece, redistributed, whole
from shardwise._torch.functions import make_apply


class _OnPiece:
    """The steps of a batch norm on this rank's piece of the layer's input, for the four ops that read it."""

    def __init__(self, call: Call) -> None:
        self.call, x = call, call["input"]
        self.layout = layout_on(call.mesh, x).reduced
        self.of_channels = self.layout.with_splits(split.at(0) for split in self.layout.on(1))
        # The layer's `invstd` includes its `eps`.
        self.norm = Norm(x, self.layout, call.traced, "batch", 2, 0.0, x.dtype, may_gather=False)
        self.steps, self.x = self.norm.steps_on(x.device), piece(x, self.layout)

    def vector(self, name: str) -> Any:
        """Return the part of the argument `name` that belongs to this rank's channels."""
        return None if self.call[name] is None else piece(self.call[name], self.of_channels)

    def moments(self) -> Tensor:
        return torch.stack([self.vector("mean"), self.vector("invstd").pow(-2)]).to(accumulation_dtype(self.x.dtype))

    def operands(self) -> Any:
        grad = piece(self.call["grad_out"], self.layout)
        return self.steps.operands(self.x, grad, self.vector("weight"), self.moments())

    def all_channels(self, rows: Tensor) -> Sequence[Tensor]:
        """Gather `rows`, which have a column for each of this rank's channels, and return each row whole."""
        layout = self.layout.with_splits(self.layout.on(1))
        return move(rows, (len(rows), self.call["input"].shape[1]), layout, layout.mesh.whole).unbind()

    def like_input(self, local: Tensor) -> Any:
        x = self.call["input"]
        return from_local(local, *plan_result(self.call, x.shape, x.stride(), x.dtype, self.layout))


class _WithoutDerivative(torch.autograd.Function):
    """Runs a step outside autograd, and raises if a gradient reaches it."""

    @staticmethod
    def forward(ctx: Any, call: Call, step: Callable[[Call, _OnPiece], Any], *operands: Tensor) -> Any:
        ctx.op = call.op
        return step(call, _OnPiece(call))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise refusal(f"{ctx.op} has no derivative, so nn.SyncBatchNorm has no second one. Use nn.BatchNorm.")


_without_derivative = make_apply(_WithoutDerivative, direct=True)


def _on_piece(name: str) -> Callable[[Any], Any]:
    """Return a decorator that registers a step as the op `name`, which has no derivative in torch either."""
    register = decomposition(name, "first")
    return lambda step: register(lambda call: _without_derivative(call, step, *[o.tensor for o in call.operands]))


@_on_piece("batch_norm_stats")
def statistics(call: Call, own: _OnPiece) -> Any:
    totals = own.norm.summed_moments(own.steps.own_moments(own.steps.operand(own.x))[0], own.norm.total)
    mean, variance = own.all_channels(own.norm.formula.moments(totals, own.x.dtype))
    return mean, (variance + call["eps"]).rsqrt()


@decomposition("batch_norm_gather_stats_with_counts", "first")
def combined_statistics(call: Call) -> Any:
    """Combine the rows of statistics that the group's ranks have reported. The input's values are not read."""
    eps, copies = call["eps"], _copies_in_group(call)
    means, counts = whole(call["mean"]).double(), whole(call["counts"]).double().unsqueeze(1)
    total, variances = counts.sum(), whole(call["invstd"]).double().pow(-2) - eps
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean).square()) * counts).sum(0) / total
    for state, value in ((call["running_mean"], mean), (call["running_var"], variance * (total / (total - copies)))):
        if state is not None:
            state.data.lerp_(value.to(state.dtype), call["momentum"])
    dtype = accumulation_dtype(call["mean"].dtype)
    return mean.to(dtype), (variance + eps).rsqrt().to(dtype)


def _copies_in_group(call: Call) -> int:
    """Return how many ranks of the layer's process group report this same tensor.

    The op is not told the group, so it is found among the arguments of torch's running Function.
    """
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
    """Tell the `nn.SyncBatchNorm` layers of `model` that the ranks of `replica` hold the same plain tensors.

    A layer gets such a tensor after global pooling, for example, and torch would count it once for each of them.
    """
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm) and len(replica.ranks) > 1:
            if hook := vars(layer).get("_shardwise_hook"):
                hook.remove()
            vars(layer)["_shardwise_hook"] = layer.register_forward_pre_hook(partial(_before_layer, replica.key))


def count_plain_inputs_as_torch_does(model: nn.Module) -> None:
    """Undo `count_plain_inputs_once`."""
    for layer in model.modules():
        if hook := vars(layer).pop("_shardwise_hook", None):
            hook.remove()


def _before_layer(key: str, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Wrap a layer's plain input as a replicated ShardTensor.

    The hook holds only the key of the mesh, so that the model can be copied, pickled and used in another job.
    """
    if layer.training and args and type(args[0]) is not ShardTensor:
        return (_replicated(args[0], key),)
    return None


@torch.compiler.disable
def _replicated(x: Tensor, key: str) -> Tensor:
    return redistributed(x, MESHES[key].whole) if key in MESHES and dist.is_initialized() else x


@_on_piece("batch_norm_elemt")
def normalize(call: Call, own: _OnPiece) -> Any:
    y = own.steps.result(own.steps.operand(own.x), own.moments(), own.vector("weight"), own.vector("bias"))
    return own.like_input(y)


@_on_piece("batch_norm_backward_reduce")
def sums_for_backward(call: Call, own: _OnPiece) -> Any:
    products, total = own.all_channels(own.norm.total(own.steps.own_sums(*own.operands())[0]))
    dtype = total.dtype if call["weight"] is None else call["weight"].dtype
    found = total, products / whole(call["invstd"]), products.to(dtype), total.to(dtype, copy=True)
    wanted = call["input_g"], call["input_g"], call["weight_g"], call["bias_g"]
    return tuple(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))


@_on_piece("batch_norm_backward_elemt")
def gradient(call: Call, own: _OnPiece) -> Any:
    totals = torch.stack([own.vector("sum_dy_xmu") * own.vector("invstd"), own.vector("sum_dy")])
    totals = totals / whole(call["count"]).sum() * own.norm.formula.size  # the steps divide by one replica's count
    return own.like_input(own.steps.input_gradient(totals, *own.operands())[0])
