"""Attention whose mask is a function of global indices, as in `flex_attention`, `varlen_attn` and flash-attn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.attention.job import Recipe, attend_in_blocks
from shardwise._ops.attention.placing import Placing
from shardwise._tensor.local import from_local
from shardwise._tensor.spec import dense_spec, order_of
from shardwise._torch.dispatcher import is_any_autocast_enabled


def as_under_autocast(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    device = operands[0].device.type
    if is_any_autocast_enabled() and torch.is_autocast_enabled(device):
        return [x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in operands]
    return operands


class AttentionByIndex:
    """The plan for calls with operands like these, which have heads, rows and widths as their last dims."""

    def __init__(self, mesh: MeshInfo, operands: Sequence[Tensor], sparse: bool, traced: bool) -> None:
        (q, k, v), self._traced = operands, traced
        self.shape = *q.shape[:-1], k.shape[-2]
        """Of the scores."""
        placing = Placing(mesh, self.shape, operands, grouped=True, sparse=sparse)
        self.strategy, self.take, self._result_shape = placing.strategy, placing.take, (*q.shape[:-1], v.shape[-1])
        self.order = order_of(q.shape, q.stride()) if guard_or_false(q.stride(-1) == 1) else None
        """That of the result in memory."""

    def run(
        self,
        recipe: Recipe,
        operands: Sequence[Tensor],
        extras: Sequence[Tensor],
        numbers: Sequence[int],
        statistics: int,
    ) -> list[Tensor]:
        """The result, and so many of these two: each row's log-sum-exp, and its peak."""
        strategy = self.strategy
        tensors, recipe = [*self.take(*operands), *extras], recipe._replace(method=strategy.method)
        conform = dense_spec(self._result_shape, self.order, tensors[0].dtype, strategy.rows, self._traced).conform
        out, *rows = attend_in_blocks(
            self.shape, strategy.rows, strategy.keys, recipe, tensors, numbers, conform, statistics > 0
        )
        return [self.result(out), *(self.statistic(x.squeeze(-1), strategy.home) for x in rows[:statistics])]

    def result(self, local: Tensor) -> Tensor:
        """From this rank's part of the work, split like the queries."""
        return self._joined(local, self._result_shape, self.order, self.strategy.home)

    def statistic(self, local: Tensor, layout: Layout) -> Tensor:
        """The same for one number in each row, split as `layout` says."""
        return self._joined(local, self.shape[:-1], None, layout)

    def _joined(self, local: Tensor, shape: Shape, order: Shape | None, layout: Layout) -> Tensor:
        rows, spec = self.strategy.rows, dense_spec(tuple(shape), order, local.dtype, layout, self._traced)
        return from_local(local, rows, rows, spec, layout.is_whole)
