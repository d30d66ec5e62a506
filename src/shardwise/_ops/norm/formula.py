"""The local steps of a norm in ordinary ops, which autograd can differentiate and a compiler can fuse."""

import math
from collections.abc import Sequence
from functools import partial, partialmethod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise._graph.multi_step_op import MultiStepOp, record_composite
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._ops.pieces import accumulation_dtype


class NormFormula(NamedTuple):
    """What a norm computes. Instance norm is group norm with one channel in a group.

    A *group* is the elements that share their statistics. A *channel* is those of a group that share their weight, or
    for layer norm the whole group. So the channels of a group norm are those of all samples.
    """

    kind: Literal["batch", "group", "layer"]
    first: int
    """The first of the trailing dims, all of which lie within a group."""
    eps: float
    dtype: torch.dtype
    """The dtype of the result."""
    centred: bool
    """Whether the mean is subtracted, as it is in all but the RMS norm."""
    size: int
    """The number of elements in a group, over all ranks."""
    width: int
    """The number of channels in a group."""

    def sums_twice(self, dtype: torch.dtype) -> bool:
        """Return whether the mean must be known before the squares are summed.

        That is so for an input in float64. For narrower ones, sums in float64 absorb the cancellation.
        """
        return self.centred and dtype is torch.float64

    def channels(self, shape: Any) -> int:
        return shape[1] if self.kind == "batch" else math.prod(shape[: self.first])

    def operand(self, x: Tensor) -> Tensor:
        """Return the piece as the steps of forward take it."""
        return x

    def operands(self, *tensors: Any) -> tuple[Any, ...]:
        """Return the piece, the gradient, the weight and the statistics, as the steps of backward take them."""
        return tensors

    def own_moments(self, x: Tensor) -> list[Tensor]:
        """Return this rank's share of each group's mean and mean square, as two rows in float64.

        If the norm `sums_twice`, these are each channel's own mean and variance, of shape (2, parts, groups, width).
        """
        x, dims = x.to(accumulation_dtype(x.dtype)), self._dims(x)
        count = math.prod(x.shape[dim] for dim in dims)
        if self.centred and dims and guard_or_false(x.numel() > 0):
            variance, mean = torch.var_mean(x, dims, correction=0)
        else:
            mean = _summed(x, dims) / sym_max(count, 1)
            mean = mean if self.centred else torch.zeros_like(mean)
            variance = _summed((x - mean).square(), dims) / sym_max(count, 1)
        mean, groups = mean.double(), self._groups(x)
        if self.sums_twice(x.dtype):
            return [torch.stack([mean, variance]).reshape(2, 1, *groups)]
        return [torch.stack([mean, variance + mean * mean]).reshape(2, *groups).sum(2) * count / sym_max(self.size, 1)]

    def moments(self, totals: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each group's mean and variance as two rows, from the sum of `own_moments` for an input of `dtype`."""
        if self.sums_twice(dtype):
            return totals.clone()
        mean, power = totals.unbind()
        return torch.stack([mean, (power - mean * mean).clamp(min=0)]).to(accumulation_dtype(dtype))

    def normalized(self, x: Tensor, totals: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        """Return the piece of the result, and then the statistics that backward needs."""
        moments = self.moments(totals, x.dtype)
        return [self.result(x, moments, weight, bias), moments]

    def result(self, x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Return the piece of the result, given each group's mean and variance."""
        y = self._standardized(x, moments)[0]
        y = y if weight is None else y * self._beside(x, weight)
        return (y if bias is None else y + self._beside(x, bias)).to(self.dtype)

    def own_sums(self, x: Tensor, grad: Tensor, weight: Tensor | None, moments: Tensor) -> list[Tensor]:
        """Return two rows with each channel's sums: of the gradient times the standardised piece, and of the gradient.

        Layer norm's weight differs within a channel, so the gradient is multiplied by that first.
        """
        normal, grad = self._standardized(x, moments)[0], grad.to(moments.dtype)
        grad = grad * weight if self.kind == "layer" and weight is not None else grad
        return [torch.stack([_summed(t, self._dims(x)).flatten() for t in (grad * normal, grad)])]

    def input_gradient(
        self, totals: Tensor, x: Tensor, grad: Tensor, weight: Tensor | None, moments: Tensor
    ) -> list[Tensor]:
        """Return the piece's gradient, given the sum of `own_sums` over the ranks."""
        (normal, invstd), grad = self._standardized(x, moments), grad.to(moments.dtype)
        grad = grad if weight is None else grad * self._beside(x, weight)
        if weight is not None and self.kind != "layer":
            totals = totals.view(2, x.shape[0] if self.kind == "group" else 1, x.shape[1]) * weight
        means = totals.reshape(2, *self._groups(x)).sum(2) / sym_max(self.size, 1)
        slope, shift = self._by_channel(x, *means.unbind())
        of_x = grad - normal * slope
        return [((of_x - shift if self.centred else of_x) * invstd).to(x.dtype)]

    def layer_gradients(self, x: Tensor, grad: Tensor, moments: Tensor) -> list[Tensor]:
        """Return the gradients of a layer norm's weight and bias, from this rank's rows."""
        parts = grad * self._standardized(x, moments)[0], grad.to(moments.dtype, copy=True)
        return [_summed(t, list(range(self.first))).reshape(x.shape[self.first :]) for t in parts]

    def _dims(self, x: Tensor) -> list[int]:
        """Return the dims that lie within a channel. The piece keeps its shape, which Inductor needs to fuse steps."""
        return [0] * (self.kind == "batch") + list(range(self.first, x.ndim))

    def _groups(self, x: Tensor) -> tuple[int, int]:
        return self.channels(x.shape) // sym_max(self.width, 1), self.width

    def _by_channel(self, x: Tensor, *rows: Tensor) -> Sequence[Tensor]:
        """Reshape `rows`, which have a value for each group, to broadcast with `x`."""
        dims = self._dims(x)
        shape = [1 if dim in dims else n for dim, n in enumerate(x.shape)]
        if self.kind != "group":
            return [row.view(shape) for row in rows]
        # Inductor stores the result of `stack`. It could not vectorise a loop that looked up each channel's group.
        stacked = torch.stack([row.unsqueeze(1).expand(self._groups(x)) for row in rows])
        return stacked.reshape(len(rows), *shape).unbind()

    def _beside(self, x: Tensor, affine: Tensor) -> Tensor:
        """Reshape the weight or the bias to broadcast with `x`."""
        return affine if self.kind == "layer" else affine.reshape(x.shape[1], *[1] * (x.ndim - 2))

    def _standardized(self, x: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Return the piece with mean 0 and variance 1, and the factor that gave it that variance."""
        mean, invstd = self._by_channel(x, moments[0], (moments[1] + self.eps).rsqrt())
        return (x - mean) * invstd, invstd


def _summed(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keepdim=True) if dims else x


class TracedSteps(NormFormula):
    """The steps of `NormFormula` as one graph node each, since tracing costs milliseconds for every node."""

    def _node(self, step: str, *tensors: Tensor | None) -> list[Tensor]:
        call = NormFormula(*self)._replace(size=0, width=0), step, tuple(t is not None for t in tensors)
        work = MultiStepOp(partial(_run, *call), partial(_results_like, *call))
        return record_composite("norm", work, [t for t in tensors if t is not None], [self.size, self.width])

    own_moments: Any = partialmethod(_node, "own_moments")
    normalized: Any = partialmethod(_node, "normalized")
    own_sums: Any = partialmethod(_node, "own_sums")
    input_gradient: Any = partialmethod(_node, "input_gradient")
    layer_gradients: Any = partialmethod(_node, "layer_gradients")


def _run(formula: NormFormula, step: str, present: tuple[bool, ...], tensors: list[Tensor], sizes: list[int]) -> Any:
    given, formula = iter(tensors), formula._replace(size=sizes[0], width=sizes[1])
    return getattr(formula, step)(*[next(given) if is_present else None for is_present in present])


def _results_like(formula: NormFormula, step: str, _: Any, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Return empty tensors with the shapes and dtypes of the results of `step`."""
    if step == "input_gradient":
        return [torch.empty_like(tensors[1])]
    x, wide, channels = tensors[0], accumulation_dtype(tensors[0].dtype), formula.channels(tensors[0].shape)
    groups = channels // sym_max(sizes[1], 1)
    if step == "own_moments":
        shape = (2, 1, groups, sizes[1]) if formula.sums_twice(x.dtype) else (2, groups)
        return [x.new_empty(shape, dtype=torch.float64)]
    if step == "normalized":
        return [torch.empty_like(x, dtype=formula.dtype), x.new_empty((2, groups), dtype=wide)]
    shapes = [(2, channels)] if step == "own_sums" else [x.shape[formula.first :]] * 2
    return [x.new_empty(shape, dtype=wide) for shape in shapes]
