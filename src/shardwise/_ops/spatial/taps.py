"""Weighted sums of a few input rows for each result. As in a filter, each row with its weight is called a *tap*.

Interpolation and adaptive pooling come to such sums, along one dim or several.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from shardwise._layout.sizes import ceil_div
from shardwise._ops.fusing import define_fused_op
from shardwise._ops.pieces import accumulation_dtype, broadcast_along
from shardwise._torch.device_cache import device_cache
from shardwise._torch.functions import make_apply

MOST_FUSED = 16
"""One kernel takes several dims, as long as it reads no more than this many elements for a result."""


def gather_taps(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the rows of `x` at `index`, which has the shape (results, taps), as two dims in place of `dim`.

    Indices that are out of range are clamped, so the caller must ignore those rows.
    """
    return _rows(x, dim, index).unflatten(dim, index.shape)


def _rows(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index.clamp(0, x.shape[dim] - 1).flatten())


def weighted_sum(x: Tensor, dim: int, index: Tensor, weights: Tensor) -> Tensor:
    """Return the sum over taps of the rows at `index` times `weights`. A NaN under a weight of 0 does not spread."""
    weights = weights.reshape(-1, *[1] * (x.ndim - 1 - dim))
    products = _rows(x, dim, index).masked_fill_(weights == 0, 0) * weights
    return products if index.shape[1] == 1 else products.unflatten(dim, index.shape).sum(dim + 1)


class Taps:
    """The taps along `dim` of an input with this many `rows`. `index` and `weights` have the shape (results, taps)."""

    def __init__(self, dim: int, rows: int, index: Tensor, weights: Tensor) -> None:
        self.dim, self.rows, self.index, self.weights = dim, rows, index, weights

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the taps in eager ops, a few at a time to bound the temporaries."""
        step = ceil_div(self.index.shape[1], 4)
        parts = zip(*(t.split(step, 1) for t in (self.index, self.weights)), strict=True)
        first, *others = (weighted_sum(x, self.dim, *part) for part in parts)
        return sum(others, first)


@device_cache(maxsize=1024)
def _columns(taps: Taps, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Return the rows and the weights of each tap as vectors of their own."""
    index = taps.index.clamp(0, taps.rows - 1)
    return [column.clone() for column in index.unbind(1)], [column.clone() for column in taps.weights.unbind(1)]


@device_cache(maxsize=1024)
def _adjoint(taps: Taps, device: torch.device) -> Taps:
    """Return the taps of backward, which list for each row the results that read it. Summing those needs no atomics."""
    result, tap = taps.weights.nonzero().unbind(1)
    row, order = taps.index[result, tap].clamp(0, taps.rows - 1).sort(stable=True)
    place = torch.arange(len(row), device=device) - torch.searchsorted(row, row)
    shape = taps.rows, int(place.max()) + 1 if len(row) else 1
    index, weights = taps.index.new_zeros(shape), taps.weights.new_zeros(shape)
    index[row, place], weights[row, place] = result[order], taps.weights[result, tap][order]
    return Taps(taps.dim, len(taps.index), index, weights)


def _sum_of_taps(
    x: Tensor, dims: list[int], counts: list[int], indices: list[Tensor], weights: list[Tensor], dtype: torch.dtype
) -> Tensor:
    """Compute the formula of the fused kernel. `indices` and `weights` have the `counts` taps of each dim in turn."""
    starts, total = [sum(counts[:i]) for i in range(len(counts))], None
    for taps in product(*[range(start, start + count) for start, count in zip(starts, counts)]):
        term, weight = x, None
        for dim, tap in zip(dims, taps):
            column = broadcast_along(weights[tap], dim, x.ndim)
            term, weight = term.index_select(dim, indices[tap]), column if weight is None else weight * column
        assert weight is not None
        term = torch.where(weight == 0, 0, term * weight)
        total = term if total is None else total + term
    assert total is not None
    return total.to(dtype).contiguous()


_SCHEMA = "taps(Tensor x, int[] dims, int[] counts, Tensor[] indices, Tensor[] weights, ScalarType dtype) -> Tensor"
_fused_taps = define_fused_op(_SCHEMA, _sum_of_taps)


def _groups(all_taps: Sequence[Taps]) -> Iterator[list[Taps]]:
    """Yield runs of dims that one kernel can take together."""
    group: list[Taps] = []
    reads = 1
    for taps in all_taps:
        reads *= taps.index.shape[1]
        if group and reads > MOST_FUSED:
            yield group
            group, reads = [], taps.index.shape[1]
        group.append(taps)
    yield group


class _FusedTaps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, all_taps: Sequence[Taps], dtype: torch.dtype) -> Tensor:
        ctx.taps, ctx.dtype, groups = all_taps, x.dtype, list(_groups(all_taps))
        for group in groups:
            columns = [_columns(taps, x.device) for taps in group]
            indices, weights = ([column for pair in columns for column in pair[i]] for i in (0, 1))
            dims, counts = [taps.dim for taps in group], [taps.index.shape[1] for taps in group]
            x = _fused_taps(
                x.detach(), dims, counts, indices, weights, dtype if group is groups[-1] else accumulation_dtype(dtype)
            )
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return fused_taps(grad, [_adjoint(taps, grad.device) for taps in ctx.taps], ctx.dtype), None, None


fused_taps = make_apply(_FusedTaps, direct=True)
"""`fused_taps(x, all_taps, dtype)` applies each of `all_taps` to `x`, in one pass if they are few."""
