"""Normalising a piece by statistics of all pieces: one small exchange forward, and one backward."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.adjoint import linear_move
from shardwise._comm.pending import arrived
from shardwise._layout import Layout
from shardwise._layout.arranging import axes_on
from shardwise._layout.sizes import always, most
from shardwise._ops.pieces import accumulator
from shardwise._torch.dispatcher import applier, is_traced

aten = torch.ops.aten

SHORTEST_ROW, LONGEST_ROW = 32, 1 << 14
"""The norm of a longer row loses digits, since its kernel does not add in a tree."""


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
        return self.divided(self.totals(sums, wait=True))

    def totals(self, sums: Sequence[Tensor], wait: bool) -> Tensor:
        stacked, terms = torch.stack(list(sums)), self.terms
        if not terms.pending:
            return stacked
        return linear_move(stacked, stacked.shape, terms, terms.settled, [a for a, _ in terms.pending], wait)  # type: ignore[no-any-return]

    def divided(self, totals: Tensor) -> Sequence[Tensor]:
        return (totals / most(self.size, 1)).unbind()

    def own_mean(self, x: Tensor) -> Tensor:
        """Each rank measures round its own mean, so that nothing large cancels."""
        return _summed(x, self.dims, accumulator(x.dtype)) / most(self.count(x), 1)

    def count(self, x: Tensor) -> int:
        return math.prod(x.shape[dim] for dim in self.dims)

    def moments(self, own: Tensor, squares: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The mean and the variance, from each rank's mean and the sum of its `count` squared distances to that."""
        dtype = own.dtype
        if dtype is torch.float64:
            (mean,) = self.averages(own * count)
            return mean, self.averages(squares + count * (own - mean).square())[0]
        own = own.double()  # the extra digits absorb the cancellation, and save an exchange
        total = own * count
        mean, power = self.averages(total, torch.addcmul(squares, total, own))
        return mean.to(dtype), (power - mean * mean).clamp(min=0).to(dtype)


def _summed(x: Tensor, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(dims, keepdim=True, dtype=dtype) if dims else x.to(dtype or x.dtype)


def _scratch(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=accumulator(x.dtype))


def normalize(x: Tensor, affine: Iterable[Tensor | None], sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's piece of the result, with the mean and the variance. A compiler fuses the plain formula itself."""
    run: Any = _formula if is_traced(x) else _normalize
    return run(x, *affine, sample)  # type: ignore[no-any-return]


def _formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    if sample.centred:
        own = sample.own_mean(x)
        mean, variance = sample.moments(own, sample.sum((x - own).square()), sample.count(x))
    else:
        (variance,) = sample.averages(sample.sum(x.to(accumulator(x.dtype)).square()))
        mean = torch.zeros_like(variance)
    y = (x - mean) * (variance + sample.eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(sample.dtype), mean.detach(), variance.detach()


def _has_rows(x: Tensor, dims: list[int]) -> bool:
    """Whether `dims` end in contiguous rows, long enough for a kernel that reduces each in one pass."""
    return x.ndim - 1 in dims and x.is_contiguous() and x.shape[-1] >= SHORTEST_ROW and x.numel() > 0


def _products(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The sums over `dims` of `grad`, and of `grad` times the normalised `x`."""
    if not (_has_rows(x, dims) and x.dtype is grad.dtype is mean.dtype):
        products = torch.sub(x, mean, out=_scratch(x)).mul_(grad)
        return _summed(grad, dims, mean.dtype), _summed(products, dims) * scale
    # Batch norm's kernel gives both in one pass, if each run of the summed dims is a channel.
    first = max(dim + 1 for dim in range(-1, x.ndim) if dim not in dims)
    shape = (*x.shape[:first], *[1] * (x.ndim - first))
    grad, x = (t.reshape(1, math.prod(shape), -1) for t in (grad, x))
    mean, scale = (t.expand(shape).contiguous().view(-1) for t in (mean, scale))
    wanted = [False, True, True]
    _, along, plain = aten.native_batch_norm_backward.default(grad, x, scale, None, None, mean, scale, True, 0, wanted)
    rest = [dim for dim in dims if dim < first]
    return _summed(plain.view(shape), rest), _summed(along.view(shape), rest)


class _Normalize(torch.autograd.Function):
    """`_formula` in few passes over the piece. It keeps only its input, as torch's kernels do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, sample: Sample) -> Any:
        y = _scratch(x)
        own = sample.own_mean(x) if sample.centred else y.new_zeros([1] * x.ndim)
        torch.sub(x, own, out=y)
        by_rows = _has_rows(y, sample.dims) and y.shape[-1] <= LONGEST_ROW
        squares = sample.sum(torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_() if by_rows else y.square_())
        if sample.centred:
            mean, variance = sample.moments(own, squares, sample.count(x))
        else:
            mean, (variance,) = own, sample.averages(squares)
        scale = (variance + sample.eps).rsqrt()
        factor = scale if weight is None else scale * weight
        if by_rows and factor.shape[-1] == 1:
            shift = (own - mean) * factor
            y.mul_(factor).add_(shift if bias is None else shift + bias)
        else:
            torch.sub(x, mean, out=y).mul_(factor)
            y = y if bias is None else y.add_(bias)
        ctx.sample = sample
        ctx.save_for_backward(x, weight, bias, mean, scale)
        ctx.mark_non_differentiable(mean, variance)
        return y.to(sample.dtype), mean, variance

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
        plain, along = _products(grad, x, mean, scale, inner)
        of_weight = along.sum_to_size(weight.shape) if wanted[1] else None
        of_bias = plain.sum_to_size(bias.shape) if wanted[2] else None
        if not wanted[0]:
            return None, of_weight, of_bias, None
        totals = sample.totals([sample.sum(t if weight is None else t * weight) for t in (plain, along)], wait=False)
        of_x = torch.mul(grad, scale if weight is None else scale * weight, out=_scratch(x))  # while those travel
        plain, along = sample.divided(arrived(totals))
        slope = along * scale * scale
        of_x.addcmul_(x, -slope)
        return of_x.add_(mean * slope - plain * scale) if sample.centred else of_x, of_weight, of_bias, None


_normalize = applier(_Normalize)
