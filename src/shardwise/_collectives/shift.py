"""Sending a block of rows to the rank so many places on. Rows are the last dim but one. Plain ints only."""

import math
from typing import Any

from torch import Tensor
from torch.autograd import Function

from shardwise._comm.async_tensor import waited
from shardwise._comm.exchange import Exchange
from shardwise._comm.transfer import Transfer
from shardwise._layout import MeshInfo
from shardwise._torch.dispatcher import applier


def start_shift(
    x: Tensor, mesh: MeshInfo, axes: tuple[int, ...], steps: int, rows: int, snapshot: bool, purpose: str = "exchange"
) -> Transfer:
    """Start sending `x` so many ranks ahead. It brings the `rows` from as far behind."""
    count, here, shape = mesh.count(axes), mesh.index(axes), (*x.shape[:-2], rows, x.shape[-1])
    sent, got = {(here + steps) % count: x.numel()}, {(here - steps) % count: math.prod(shape)}
    exchange = Exchange(mesh, axes, sent, got, few_peers=True)
    return exchange.start(x.reshape(-1), (purpose, ""), snapshot).then(lambda flat: flat.view(shape))


class _Shift(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: MeshInfo, axes: tuple[int, ...], steps: int, rows: int) -> Tensor:
        ctx.reverse = mesh, axes, -steps, x.shape[-2]
        return start_shift(waited(x), mesh, axes, steps, rows, snapshot=False).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return shift(grad, *ctx.reverse), None, None, None, None


shift = applier(_Shift)
"""`shift(x, mesh, axes, steps, rows)`: the same, awaited and differentiable."""
