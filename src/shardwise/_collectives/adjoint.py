"""The backward of `move.send` and `rows.send_rows`.

Each rank's result counts as a variable of its own, so the backward of a collective is its adjoint. For example, that of
an all-gather is a reduce-scatter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._collectives.move import move, send
from shardwise._collectives.rows import send_rows
from shardwise._comm.async_tensor import waited
from shardwise._layout import Layout, MeshInfo
from shardwise._torch.functions import make_apply


def _adjoint(layout: Layout, axes: Sequence[int]) -> Layout:
    """Return the layout of the gradient: along `axes`, replicas become partial sums, and partial values replicas."""
    taken = layout.split_axes | {axis for axis, _ in layout.partials}
    return layout.summed_over(axis for axis in axes if axis not in taken)


class _Move(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shape: Sequence[int], source: Layout, target: Layout, axes: Any, wait: bool
    ) -> Tensor:
        ctx.reverse = shape, _adjoint(target, axes), _adjoint(source, axes), axes
        return send(x, shape, source, shape, target, wait)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return linear_move(grad, *ctx.reverse, True), *[None] * 5


class _ExchangeRows(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: MeshInfo, axes: Any, sent: Any, got: Any, wait: bool) -> Tensor:
        ctx.reverse = mesh, axes, got, sent
        return send_rows(x, mesh, axes, sent, got, wait)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return exchange_rows(grad, *ctx.reverse, True), *[None] * 5


class _WeightedPartial(Function):
    """The identity on a partial value of an average, minimum or maximum.

    Backward gives it its share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
        ctx.shape, ctx.layout = shape, layout
        ctx.extreme = any(op in ("min", "max") for _, op in layout.partials)
        if ctx.extreme:
            ctx.save_for_backward(x)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        layout = ctx.layout
        if not ctx.extreme:
            return grad / averaged_over(layout), None, None
        x = waited(ctx.saved_tensors[0].detach())
        # Ranks that tie share the gradient equally, as in torch.amax.
        wins = (x == move(x, ctx.shape, layout, layout.reduced)).to(torch.int32)
        return grad * wins / move(wins, ctx.shape, layout.as_sums, layout.reduced), None, None


linear_move = make_apply(_Move)
"""`linear_move(x, shape, source, target, axes, wait)` is a differentiable `send`.

Its backward is the adjoint over `axes`, and treats every pending reduction as a sum. See `as_partial_sum`.
"""
exchange_rows = make_apply(_ExchangeRows)
"""`exchange_rows(x, mesh, axes, sent, got, wait)` is a differentiable `send_rows`."""
_weighted_partial = make_apply(_WeightedPartial)


def as_partial_sum(x: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Return `x` with a backward that corrects for code which treats the pending reductions of `layout` as sums."""
    weighted = any(op != "sum" for _, op in layout.partials)
    return _weighted_partial(x, shape, layout) if weighted and x.requires_grad and torch.is_grad_enabled() else x


def averaged_over(layout: Layout) -> int:
    """Return the number of ranks over which `layout` has a pending average."""
    return layout.mesh.count(axis for axis, op in layout.partials if op == "avg")
