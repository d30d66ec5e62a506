"""Softmax, log-softmax and `logsumexp`. Along a split dim, only each row's maximum and sum travel."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.pieces import accumulation_dtype
from shardwise._ops.rules import along, dims_named, rule
from shardwise._torch.functions import make_apply

SOFTMAX = "softmax log_softmax _softmax _log_softmax _safe_softmax"

rule(f"{SOFTMAX} _softmax_backward_data _log_softmax_backward_data logsumexp", along("dim"))


def _shifted(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """Return `x` less its maximum along `dims`, so that no exponential overflows, and that maximum."""
    largest = x.detach().real.amax(dims, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    return x - largest, largest


class _Softmax(torch.autograd.Function):
    """A softmax made of reductions of the split tensor. It saves only its result for backward, as torch's own does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, log: bool, safe: bool, dtype: torch.dtype) -> Tensor:
        x = x.to(dtype).to(accumulation_dtype(dtype))
        largest = x.amax(dim, keepdim=True)
        x = x - largest
        weights = x.exp()
        total = weights.sum(dim, keepdim=True)
        y = x - total.log() if log else weights / total
        y = (y.masked_fill(largest == -torch.inf, 0) if safe else y).to(dtype).contiguous()
        ctx.dim, ctx.log = dim, log
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        y, grad = (t.to(accumulation_dtype(t.dtype)) for t in (*ctx.saved_tensors, grad))
        if ctx.log:
            return grad - y.exp() * grad.sum(ctx.dim, keepdim=True), None, None, None, None
        return y * (grad - (grad * y).sum(ctx.dim, keepdim=True)), None, None, None, None


_softmax = make_apply(_Softmax)


@decomposition(SOFTMAX)
def softmax(call: Call) -> Any:
    name, dtype = call.name, call.result_dtype
    if guard_or_false(call.x.numel() == 0):
        return call.x.to(dtype, copy=True)
    return _softmax(call.x, call["dim"], "log" in name, "safe" in name, dtype)


@decomposition("logsumexp")
def logsumexp(call: Call) -> Any:
    dims, dtype = dims_named(call, "dim"), call.result_dtype
    x = call.x.to(accumulation_dtype(dtype))
    if guard_or_false(x.numel() == 0):
        return x.exp().sum(dims, call["keepdim"]).log().to(dtype)
    x, largest = _shifted(x, dims)
    found = x.exp().sum(dims, keepdim=True).log() + largest
    return (found if call["keepdim"] else found.squeeze(dims)).to(dtype)
