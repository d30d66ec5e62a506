"""Normalising a piece by statistics of all pieces: one small exchange forward, and one backward.

Eager code hands every norm to batch norm's kernels, which on a GPU are those of SyncBatchNorm. Second derivatives take
the formula itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise._comm.adjoint import linear_move
from shardwise._comm.async_tensor import waited
from shardwise._comm.reduce import start_sum
from shardwise._compat.dispatcher import applier, unwrapped
from shardwise._ops.pieces import accumulator
from shardwise._sharding import MeshInfo, Shape
from shardwise._sharding.sizes import sym_max

_BATCH_NORM_BACKWARD = unwrapped(torch.ops.aten.native_batch_norm_backward.default)

VECTORISED_FROM = 1 << 14
"""On the CPU, so many elements get their moments from group norm's kernel, which is vectorised but writes a result."""


@dataclass(frozen=True)
class Norm:
    """One norm on this rank's piece. Instance norm is group norm with one channel in a group."""

    kind: Literal["batch", "group", "layer"]
    shape: Shape
    """Of the piece."""
    first: int
    """The first of the last dims, all of which share their statistics."""
    size: int
    """How many elements share their statistics, over all ranks."""
    mesh: MeshInfo
    axes: tuple[int, ...]
    """The mesh axes that those elements are split over."""
    eps: float
    dtype: torch.dtype
    """Of the result."""
    width: int = 1
    """The channels in a group."""
    centred: bool = True

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """This rank's piece of the result. Then the means and the variances, as two rows, with one column a channel."""
        return _normalize(x, weight, bias, self)  # type: ignore[no-any-return]

    @cached_property
    def count(self) -> int:
        """How many of `size` this rank has."""
        return math.prod(self.shape[self.first :]) * (self.shape[0] if self.kind == "batch" else self.width)

    @cached_property
    def channels(self) -> int:
        """As batch norm's kernels see the piece: unless this is batch norm, each row is a channel."""
        return self.shape[1] if self.kind == "batch" else math.prod(self.shape[: self.first])

    def formula(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        affine, wide = [weight, bias], accumulator(x.dtype)
        dims = [0] * (self.kind == "batch") + list(range(self.first, x.ndim))
        if self.kind != "layer":
            affine = [t if t is None else t.view(*t.shape, *[1] * (x.ndim - 2)) for t in affine]
        if grouped := self.kind == "group":
            groups, dims = (x.shape[1] // sym_max(self.width, 1), self.width), list(range(2, x.ndim + 1))
            x, affine = x.unflatten(1, groups), [t if t is None else t.unflatten(0, groups) for t in affine]
        if self.centred:
            # Each rank measures round its own mean, so that nothing large cancels.
            own = x.sum(dims, keepdim=True, dtype=wide) / sym_max(self.count, 1)
            mean, variance = self._moments_from(own, (x - own).square().sum(dims, keepdim=True))
        else:
            (variance,) = self._averages(x.to(wide).square().sum(dims, keepdim=True))
            mean = torch.zeros_like(variance)
        y = (x - mean) * (variance + self.eps).rsqrt()
        y = y if affine[0] is None else y * affine[0]
        y = (y if affine[1] is None else y + affine[1]).to(self.dtype)
        return y.flatten(1, 2) if grouped else y, torch.stack([mean, variance]).detach().flatten(1)

    def differentiable_gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, wanted: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        # Aliases of their own, or a weight that was computed from `x` would count as a path to it.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, weight, bias)]
        sources = [t for t, want in zip(inputs, wanted, strict=False) if want]
        found = iter(torch.autograd.grad(self.formula(*inputs)[0], sources, grad, create_graph=True))
        return tuple(next(found) if want else None for want in wanted)

    def _moments_from(self, own: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """From each rank's mean, and the sum of its squared distances to that."""
        dtype = own.dtype
        if dtype is torch.float64:
            (mean,) = self._averages(own * self.count)
            return mean, self._averages(squares + self.count * (own - mean).square())[0]
        own = own.double()  # the extra digits absorb the cancellation, and save an exchange
        total = own * self.count
        mean, power = self._averages(total, torch.addcmul(squares, total, own))
        return mean.to(dtype), (power - mean * mean).clamp(min=0).to(dtype)

    def _averages(self, *sums: Tensor) -> Sequence[Tensor]:
        stacked, terms = torch.stack(sums), self.mesh.whole.summed_over(self.axes)
        if self.axes:
            stacked = linear_move(stacked, stacked.shape, terms, terms.reduced, self.axes, True)
        return (stacked / sym_max(self.size, 1)).unbind()

    def total(self, terms: Tensor) -> Tensor:
        """Outside autograd, and perhaps in place."""
        if not self.axes:
            return terms
        return start_sum(terms, self.mesh, self.axes, ("all-reduce", "sum of a norm's statistics")).wait()

    def by_channel(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x if x.dtype is dtype else x.to(dtype)
        return x if self.kind == "batch" else x.contiguous().view(1, self.channels, math.prod(self.shape[self.first :]))

    def for_each_channel(self, values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """The weight or the bias, unless it differs within a channel."""
        if values is None or self.kind == "layer":
            return None
        values = waited(values) if values.dtype is dtype else values.to(dtype)
        return values.repeat(self.shape[0]) if self.kind == "group" and self.shape[0] != 1 else values.contiguous()

    def moments(self, x: Tensor) -> Tensor:
        """From the piece `by_channel`."""
        dtype, groups, share = accumulator(x.dtype), self.channels // max(self.width, 1), self.count / max(self.size, 1)
        terms = x.new_empty((2, groups), dtype=torch.float64)
        mean, spread = terms.unbind()
        if not x.numel():
            terms.zero_()
        elif self.centred:
            torch.stack(_own_moments(x if self.width == 1 else x.view(1, groups, self.count)), out=terms)
        else:
            mean.zero_()
            spread.copy_(torch.linalg.vector_norm(x[0], dim=1, dtype=torch.float64 if x.is_cpu else dtype))
            spread.square_().div_(self.count)
        if dtype is torch.float64 and self.centred:
            common = self.total(mean * share)
            terms = torch.stack([common, self.total(spread.add_((mean - common).square_()).mul_(share))])
        else:  # float64's extra digits absorb the cancellation, and save an exchange
            spread.addcmul_(mean, mean)
            if (totals := self.total(terms.mul_(share))) is not terms:
                terms, (mean, spread) = totals, totals.unbind()
            spread.addcmul_(mean, mean, value=-1).clamp_(min=0)
        if self.width == 1:
            return terms.to(dtype)
        return x.new_empty((2, groups, self.width), dtype=dtype).copy_(terms.unsqueeze(2)).view(2, self.channels)


def _own_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel, in one pass."""
    channels = x.shape[1]
    if x.is_cpu and x.itemsize < 4:  # the CPU's kernel answers in the dtype of these
        return torch.batch_norm_update_stats(x, *x.new_zeros((2, channels), dtype=torch.float32), 0.0)  # type: ignore[call-arg]
    if x.is_cpu and x.shape[0] == 1 and x.is_contiguous() and x.numel() > VECTORISED_FROM:
        _, mean, scale = torch.native_group_norm(x, None, None, 1, channels, x.numel() // channels, channels, 0.0)
        return mean[0], scale[0].pow(-2)
    return torch.batch_norm_update_stats(x, None, None, 0.0)


class _Normalize(torch.autograd.Function):
    """`Norm.formula` in few passes over the piece. It keeps only its input, as torch's kernels do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Any:
        channels = norm.by_channel(x, x.dtype if x.dtype.itemsize >= norm.dtype.itemsize else norm.dtype)
        moments = norm.moments(channels)
        if x.numel():
            mean, variance = moments.unbind()
            affine = norm.for_each_channel(weight, moments.dtype), norm.for_each_channel(bias, moments.dtype)
            y = torch.native_batch_norm(channels, *affine, mean, variance, False, 0.0, norm.eps)[0].view(x.shape)
        else:
            y = torch.empty_like(x, dtype=channels.dtype)
        if norm.kind == "layer" and weight is not None:
            y = y.mul_(weight) if bias is None else torch.addcmul(bias, y, weight, out=y)
        elif norm.kind == "layer" and bias is not None:
            y.add_(bias)
        ctx.norm = norm
        ctx.save_for_backward(x, weight, bias, moments)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return y if y.dtype is norm.dtype else y.to(norm.dtype), moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, unused: None) -> Any:  # type: ignore[override]
        (x, weight, bias, moments), norm, wanted = ctx.saved_tensors, ctx.norm, ctx.needs_input_grad
        if grad is None:  # the peers may have one, and wait for this rank's sums
            grad = torch.zeros_like(x, dtype=norm.dtype)
        if torch.is_grad_enabled():
            return norm.differentiable_gradients(grad, x, weight, bias, wanted)
        return (*_gradients(norm, waited(grad), x, weight, moments, wanted), None)


def _gradients(
    norm: Norm, grad: Tensor, x: Tensor, weight: Tensor | None, moments: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Of the input, the weight and the bias."""
    wide, (mean, variance) = moments.dtype, moments.unbind()
    scale = (variance + norm.eps).rsqrt_()
    of_affine: list[Any] = [None, None]
    if norm.kind == "layer":
        own, column = x.shape[norm.first :], (*x.shape[: norm.first], *[1] * (x.ndim - norm.first))
        grad = grad.to(wide)
        if wanted[1]:
            of_affine[0] = (x - mean.view(column)).mul_(scale.view(column)).mul_(grad).sum_to_size(own)
        of_affine[1] = grad.sum_to_size(own) if wanted[2] else None
        grad = grad if weight is None else grad * weight
    dtype = x.dtype if x.dtype is grad.dtype else wide
    x, grad, weight = norm.by_channel(x, dtype), norm.by_channel(grad, dtype), norm.for_each_channel(weight, wide)

    # For each channel: the sum of the gradient times the normalised input, and that of the gradient.
    if x.numel():
        sums = _BATCH_NORM_BACKWARD(grad, x, scale, None, None, mean, scale, True, 0.0, [False, True, True])[1:]
    else:
        sums = torch.zeros_like(moments).unbind()
    if norm.kind != "layer":
        repeats = norm.kind == "group" and norm.shape[0] != 1
        of_affine = [t.view(norm.shape[:2]).sum(0) for t in sums] if repeats else list(sums)
    of_affine = [t if want else None for t, want in zip(of_affine, wanted[1:], strict=False)]
    if not wanted[0]:
        return [None, *of_affine]

    terms, factor = torch.stack(sums), scale if weight is None else scale * weight
    if norm.width > 1:
        groups = norm.channels // norm.width, norm.width
        terms = terms if weight is None else terms.mul_(weight)
        terms = (norm.total(terms.view(2, *groups).sum(2, keepdim=True)) * scale.view(groups)).view(2, norm.channels)
    else:
        terms = norm.total(terms).mul_(factor)
    if not x.numel():
        return [x.new_empty(norm.shape), *of_affine]
    slope, shift = terms.mul_(-1 / norm.size).unbind()
    column = (-1, *[1] * (x.ndim - 2))
    factor = factor.view(column)
    if dtype is wide:
        of_x = torch.native_batch_norm(x, slope, shift if norm.centred else None, mean, variance, False, 0.0, norm.eps)[
            0
        ]
        of_x.addcmul_(grad, factor)
    else:  # the two terms may cancel, so neither is rounded to half precision
        slope = slope * scale
        correction = torch.addcmul(shift.addcmul_(mean, slope, value=-1).view(column), x, slope.view(column))
        of_x = torch.addcmul(correction, grad, factor, out=torch.empty_like(x))
    return [of_x.view(norm.shape), *of_affine]


_normalize = applier(_Normalize, direct=True)
