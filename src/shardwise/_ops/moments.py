"""Normalising a piece by statistics of all pieces: one small exchange forward, and one backward."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.adjoint import linear_move
from shardwise._comm.exchange import in_huge_pages
from shardwise._layout import Layout
from shardwise._layout.arranging import axes_on
from shardwise._layout.sizes import always, most
from shardwise._ops.pieces import accumulator
from shardwise._torch.dispatcher import applier, is_traced


class Sample(NamedTuple):
    """The elements that share their statistics."""

    dims: list[int]
    size: int
    """Their number over all ranks."""
    terms: Layout
    """That of the ranks' sums over `dims`."""
    eps: float
    dtype: torch.dtype
    """Of the result."""
    centred: bool

    @staticmethod
    def along(
        layout: Layout, shape: Sequence[int], dims: Iterable[int], eps: float, dtype: torch.dtype, centred: bool = True
    ) -> "Sample":
        dims = list(dims)
        terms = layout.grid.whole.summed_over(axes_on(layout, dims))
        return Sample(dims, math.prod(shape[dim] for dim in dims), terms, eps, dtype, centred)

    def sum(self, x: Tensor) -> Tensor:
        return _summed(x, self.dims)

    def averages(self, *sums: Tensor) -> Sequence[Tensor]:
        """From this rank's sums."""
        stacked, terms = torch.stack(sums), self.terms
        if terms.pending:
            stacked = linear_move(stacked, stacked.shape, terms, terms.settled, [a for a, _ in terms.pending], True)
        return (stacked / most(self.size, 1)).unbind()

    def moments(self, x: Tensor, scratch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean and the variance. Each rank measures round its own mean, so that nothing large cancels."""
        dtype, count = accumulator(x.dtype), math.prod(x.shape[dim] for dim in self.dims)
        if not self.centred:
            (power,) = self.averages(self.sum(x.to(dtype).square()))
            return torch.zeros_like(power), power
        own = _summed(x, self.dims, dtype) / most(count, 1)
        squares = self.sum((x - own).square() if scratch is None else torch.sub(x, own, out=scratch).square_())
        if dtype is torch.float64:
            (mean,) = self.averages(own * count)
            return mean, self.averages(squares + count * (own - mean).square())[0]
        own = own.double()  # the extra digits absorb the cancellation, and save an exchange
        mean, power = self.averages(own * count, squares + count * own.square())
        return mean.to(dtype), (power - mean.square()).clamp(min=0).to(dtype)


def _summed(x: Tensor, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(dims, keepdim=True, dtype=dtype) if dims else x.to(dtype or x.dtype)


def _scratch(x: Tensor) -> Tensor:
    return in_huge_pages(torch.empty_like(x, dtype=accumulator(x.dtype)))


def normalize(x: Tensor, affine: Iterable[Tensor | None], sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's piece of the result, with the mean and the variance. A compiler fuses the plain formula itself."""
    run: Any = _formula if is_traced(x) else _normalize
    return run(x, *affine, sample)  # type: ignore[no-any-return]


def _formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = sample.moments(x)
    y = (x - mean) * (variance + sample.eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(sample.dtype), mean.detach(), variance.detach()


class _Normalize(torch.autograd.Function):
    """`_formula` with few temporaries. It keeps only its input, as torch's kernels do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, sample: Sample) -> Any:
        y = _scratch(x)
        mean, variance = sample.moments(x, y)
        scale = (variance + sample.eps).rsqrt()
        torch.sub(x, mean, out=y).mul_(scale if weight is None else scale * weight)
        ctx.sample = sample
        ctx.save_for_backward(x, weight, bias, mean, scale)
        ctx.mark_non_differentiable(mean, variance)
        return (y if bias is None else y.add_(bias)).to(sample.dtype), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Any:  # type: ignore[override]
        (x, weight, bias, mean, scale), sample, wanted = ctx.saved_tensors, ctx.sample, ctx.needs_input_grad
        if torch.is_grad_enabled():
            sources = [t for t, want in zip((x, weight, bias), wanted, strict=False) if want]
            found = iter(torch.autograd.grad(_formula(x, weight, bias, sample)[0], sources, grad, create_graph=True))
            return tuple(next(found) if want else None for want in wanted)
        # First add up along the dims in which the weight is constant, since all four sums need that.
        like = next((t for t in (weight, bias) if t is not None), mean)
        inner = [dim for dim in sample.dims if dim < x.ndim - like.ndim or always(like.shape[dim - x.ndim] == 1)]
        products = torch.sub(x, mean, out=_scratch(x)).mul_(grad)
        plain, along = _summed(grad, inner, mean.dtype), _summed(products, inner) * scale
        of_weight = along.sum_to_size(weight.shape) if wanted[1] else None
        of_bias = plain.sum_to_size(bias.shape) if wanted[2] else None
        if not wanted[0]:
            return None, of_weight, of_bias, None
        plain, along = sample.averages(*(sample.sum(t if weight is None else t * weight) for t in (plain, along)))
        of_x = torch.sub(x, mean, out=products).mul_(-along * scale.square())
        of_x.addcmul_(grad, scale if weight is None else scale * weight)
        return of_x.sub_(plain * scale) if sample.centred else of_x, of_weight, of_bias, None


_normalize = applier(_Normalize)
