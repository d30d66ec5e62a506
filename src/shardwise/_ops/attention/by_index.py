"""Attention whose mask is a function of global indices, as that of `flex_attention` and `varlen_attn` is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._compat.dispatcher import autocasting
from shardwise._ops.attention.job import Recipe, attend_in_blocks
from shardwise._ops.attention.placing import Placing
from shardwise._sharding import Layout, MeshInfo, Shape
from shardwise._sharding.sizes import guard_or_false
from shardwise._tensor.local import from_local
from shardwise._tensor.spec import dense_spec, order_of


class AttentionByIndex:
    """One call. The operands have heads, rows and widths as their last dims."""

    def __init__(self, mesh: MeshInfo, operands: Sequence[Tensor], sparse: bool, traced: bool) -> None:
        device = operands[0].device.type
        if autocasting() and torch.is_autocast_enabled(device):
            operands = [x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in operands]
        self._operands, self._traced = operands, traced
        self.shape = *operands[0].shape[:-1], operands[1].shape[-2]
        """Of the scores."""
        self._placing = Placing(mesh, self.shape, operands, grouped=True, sparse=sparse)
        self.strategy = self._placing.strategy

    def run(self, recipe: Recipe, extras: Sequence[Tensor], numbers: Sequence[int], peaks: bool) -> list[Tensor]:
        """The result, in the queries' order in memory, and each row's log-sum-exp. With `peaks`, also those."""
        (q, _, v), strategy = self._operands, self.strategy
        tensors, recipe = [*self._placing.take(*self._operands), *extras], recipe._replace(method=strategy.method)
        out, *rows = attend_in_blocks(
            self.shape, strategy.rows, strategy.keys, recipe, tensors, numbers, statistics=True
        )
        order = order_of(q.shape, q.stride()) if guard_or_false(q.stride(-1) == 1) else None
        statistics = (self._joined(x.squeeze(-1), q.shape[:-1], None) for x in rows[: 1 + peaks])
        return [self._joined(out, (*q.shape[:-1], v.shape[-1]), order), *statistics]

    def _joined(self, local: Tensor, shape: Shape, order: Shape | None) -> Tensor:
        rows: Layout = self.strategy.rows
        spec = dense_spec(tuple(shape), order, local.dtype, self.strategy.home, self._traced)
        return from_local(local, rows, rows, spec, self.strategy.home.is_whole)  # type: ignore[no-any-return]
