"""The steps of a norm for which CUDA has better kernels, those of `nn.SyncBatchNorm`."""

from typing import Any

import torch
from torch import Tensor

from shardwise._comm.exchange import one_row_to_each
from shardwise._layout import MeshInfo
from shardwise._ops.norm.formula import NormFormula
from shardwise._ops.norm.kernels import KernelSteps
from shardwise._torch.device_cache import device_cache

DEVICE_TYPES = {"cuda"}
GATHERING_RANKS = 16
"""Up to this many ranks gather their moments. That sends more than a sum does, but takes fewer kernels."""


class CudaSteps(KernelSteps):
    """The steps with a CUDA kernel for the input's gradient, which takes one pass and rounds once."""

    def input_gradient(
        self, totals: Tensor, x: Tensor, grad: Tensor, weight: Any, mean: Tensor, invstd: Tensor, _: Any
    ) -> list[Tensor]:
        if self.width > 1:
            # The kernel multiplies everything by the channel's weight, so a group's sums are divided by that first.
            # A weight of zero becomes one that is too small to matter.
            groups = self.groups, self.width
            weight = torch.ones_like(mean) if weight is None else weight + torch.finfo(self.wide).tiny ** 0.5
            totals = ((totals * weight).view(2, *groups).sum(2, keepdim=True) / weight.view(groups)).flatten(1)
        (products, plain), counts = totals.unbind(), _counts(self.formula.size, x.device)
        of_x = torch.batch_norm_backward_elemt(grad, x, mean, invstd, weight, plain, products / invstd, counts)
        return [of_x.view(self.shape) if self.flattens else of_x]


class GatheringSteps(CudaSteps):
    """The steps in which the ranks gather their moments instead of summing them.

    One kernel then combines the moments and updates the running statistics.
    """

    @staticmethod
    def suits(formula: NormFormula, dtype: torch.dtype, memory_format: torch.memory_format, ranks: int) -> bool:
        """Return whether these steps can serve the norm. The caller must also check that no piece is empty.

        The combining kernel counts in int32, and needs an `eps` to recover a variance of zero.
        """
        is_small = ranks <= GATHERING_RANKS and formula.kind != "layer" and formula.size < 1 << 30
        has_whole_groups = formula.width == 1 or memory_format is torch.contiguous_format
        return is_small and has_whole_groups and dtype is not torch.float64 and formula.eps > 1e-30

    def __init__(self, mesh: MeshInfo, axes: tuple[int, ...], *args: Any) -> None:
        super().__init__(*args)
        self.ranks = mesh.count(axes)
        self.exchange = one_row_to_each(mesh, axes)

    def own_moments(self, x: Tensor) -> list[Tensor]:
        """Return the means, the inverse standard deviations and the count, in a row for each receiving rank."""
        own = torch.batch_norm_stats(x if self.width == 1 else x.view(1, self.groups, -1), self.eps)
        return [torch.cat([*own, _as_vector(self.count, x.device)] * self.ranks).view(self.ranks, -1)]

    def gathered(self, rows: Tensor) -> Tensor:
        return rows if self.ranks == 1 else self.exchange.start(rows, ("all-gather", "a norm's statistics")).wait()

    def normalized(self, x: Tensor, totals: Tensor, weight: Any, bias: Any, *running: Any) -> list[Tensor]:
        means, invstds, counts = totals.split_with_sizes([self.groups, self.groups, 1], 1)
        running_mean, running_var, momentum = running or (None, None, 0.0)
        # Of its first argument, the kernel reads only the dtype, which must be that of the counts.
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            totals, means, invstds, running_mean, running_var, momentum, self.eps, counts.squeeze(1)
        )
        if self.width > 1:
            expanded = [t.unsqueeze(1).expand(-1, self.width) for t in (mean, invstd)]
            mean, invstd = torch.stack(expanded).flatten(1).unbind()
        y = torch.batch_norm_elemt(x, self._by_channel(weight), self._by_channel(bias), mean, invstd, self.eps)
        return [self._finished(y, weight, bias), mean, invstd]

    def _unpacked(self, *statistics: Tensor) -> tuple[Tensor, Tensor, Any]:
        return statistics[0], statistics[1], None


@device_cache(maxsize=256)
def _as_vector(count: int, device: torch.device) -> Tensor:
    return torch.full([1], count, dtype=torch.float32, device=device)


@device_cache(maxsize=256)
def _counts(total: int, device: torch.device) -> Tensor:
    """Return numbers in int32 that add up to `total`, which may itself be too large for that dtype."""
    parts = total // torch.iinfo(torch.int32).max + 1
    return (torch.arange(total, total + parts, device=device) // parts).int()
