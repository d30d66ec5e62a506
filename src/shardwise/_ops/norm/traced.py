"""A norm in a compiled graph: local work on each side of one exchange, forward and backward.

Autograd's derivative of `Norm.formula` would have three times the nodes, and keep more for backward.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.composite_op import composite
from shardwise._comm.move import move
from shardwise._comm.multi_step_op import MultiStepOp
from shardwise._compat.dispatcher import applier
from shardwise._ops.norm.moments import Norm
from shardwise._ops.pieces import accumulator
from shardwise._sharding.sizes import guard_or_false, sym_max


class _Steps(NamedTuple):
    """The fields of a `Norm` that a graph is specialised on. Its numbers are `size`, `width` and `channels`."""

    kind: str
    first: int
    eps: float
    dtype: torch.dtype
    has_weight: bool
    has_bias: bool

    def _grouped(self, x: Tensor, width: int) -> tuple[Tensor, list[int]]:
        """`x`, and the dims of it that share their statistics."""
        if self.kind == "group":
            return x.unflatten(1, (x.shape[1] // sym_max(width, 1), width)), list(range(2, x.ndim + 1))
        return x, [0] * (self.kind == "batch") + list(range(self.first, x.ndim))

    def _beside(self, x: Tensor, affine: Tensor) -> Tensor:
        """The weight or the bias, shaped to broadcast with the grouped `x`."""
        if self.kind == "layer":
            return affine
        channels = x.shape[1 : 3 if self.kind == "group" else 2]
        return affine.reshape(*channels, *[1] * (x.ndim - 1 - len(channels)))

    def _rows(self, x: Tensor, dims: list[int], pair: Tensor) -> Sequence[Tensor]:
        return pair.view(2, *[1 if dim in dims else n for dim, n in enumerate(x.shape)]).unbind()

    def own_moments(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        """The sums of the values and of their squares, in float64, whose extra digits absorb the cancellation.

        An input of float64 has no extra digits, and gets its mean and its variance.
        """
        x, dims = self._grouped(tensors[0].to(accumulator(tensors[0].dtype)), numbers[1])
        count = math.prod(x.shape[dim] for dim in dims)
        if guard_or_false(x.numel() > 0):
            variance, mean = torch.var_mean(x, dims, correction=0)
        else:
            mean = x.sum(dims, keepdim=True) / sym_max(count, 1)
            variance = (x - mean).square().sum(dims, keepdim=True) / sym_max(count, 1)
        if x.dtype is torch.float64:
            return [torch.stack([mean.flatten(), variance.flatten()])]
        mean = mean.flatten().double()
        return [torch.stack([mean, variance.flatten() + mean * mean]) * count]

    def normalized(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        """From the piece, all ranks' sums and the affine parameters, to the result and the moments."""
        (x, dims), (mean, power) = self._grouped(tensors[0], numbers[1]), (tensors[1] / sym_max(numbers[0], 1)).unbind()
        variance = power if x.dtype is torch.float64 else (power - mean * mean).clamp(min=0)
        moments = torch.stack([mean, variance]).to(accumulator(x.dtype))
        mean, variance = self._rows(x, dims, moments)
        y = (x - mean) * (variance + self.eps).rsqrt()
        y = y * self._beside(x, tensors[2]) if self.has_weight else y
        y = (y + self._beside(x, tensors[-1]) if self.has_bias else y).to(self.dtype)
        return [y.flatten(1, 2) if self.kind == "group" else y, moments]

    def _opened(self, tensors: list[Tensor], width: int) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """From the piece, the gradient and the moments, to the normalised piece, the gradient, the scale and dims."""
        (x, dims), (grad, _) = self._grouped(tensors[0], width), self._grouped(tensors[1], width)
        mean, variance = self._rows(x, dims, tensors[2])
        scale = (variance + self.eps).rsqrt()
        return (x - mean) * scale, grad.to(scale.dtype), scale, dims

    def own_sums(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        """The two sums that the input's gradient needs, and this rank's terms of the weight's and the bias's."""
        normal, grad, _, dims = self._opened(tensors, numbers[1])
        varying = {"layer": dims, "group": [1, 2], "batch": [1]}[self.kind]  # where the weight does
        sums = [_summed(t, [dim for dim in dims if dim not in varying]) for t in (grad * normal, grad)]
        of_affine = [
            _summed(t, [dim for dim in range(grad.ndim) if dim not in varying]).flatten().clone() for t in sums
        ]
        if self.has_weight:
            sums = [t * self._beside(grad, tensors[3]) for t in sums]
        return [torch.stack([_summed(t, [dim for dim in dims if dim in varying]).flatten() for t in sums]), *of_affine]

    def input_gradient(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        normal, grad, scale, dims = self._opened(tensors, numbers[1])
        slope, shift = self._rows(grad, dims, tensors[-1] / sym_max(numbers[0], 1))
        grad = grad * self._beside(grad, tensors[3]) if self.has_weight else grad
        of_x = ((grad - normal * slope - shift) * scale).to(tensors[0].dtype)
        return [of_x.flatten(1, 2) if self.kind == "group" else of_x]

    def blanks(self, step: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        x, wide, groups = tensors[0], accumulator(tensors[0].dtype), numbers[2] // sym_max(numbers[1], 1)
        if step == "own_moments":
            return [x.new_empty((2, groups), dtype=torch.float64)]
        if step == "normalized":
            return [torch.empty_like(x, dtype=self.dtype), x.new_empty((2, groups), dtype=wide)]
        if step == "own_sums":
            affine = math.prod(x.shape[self.first :]) if self.kind == "layer" else x.shape[1]
            return [x.new_empty(shape, dtype=wide) for shape in ((2, groups), (affine,), (affine,))]
        return [torch.empty_like(x)]


def _summed(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keepdim=True) if dims else x


def _run(step: Callable[..., list[Tensor]], steps: _Steps, norm: Norm, *tensors: Tensor | None) -> list[Tensor]:
    work = MultiStepOp(partial(step, steps), partial(steps.blanks, step.__name__))
    return composite("norm", work, [t for t in tensors if t is not None], [norm.size, norm.width, norm.channels])


def _total(norm: Norm, terms: Tensor) -> Tensor:
    layout = norm.mesh.whole.summed_over(norm.axes)
    return move(terms, terms.shape, layout, layout.reduced)


def _centred_totals(norm: Norm, own: Tensor) -> Tensor:
    """The sums of the values, and of their squared distances to the mean, which takes a second exchange."""
    mean, variance = own.unbind()
    total = _total(norm, mean * norm.count)
    squares = (variance + (mean - total / sym_max(norm.size, 1)).square()) * norm.count
    return torch.stack([total, _total(norm, squares)])


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Any:
        steps = _Steps(norm.kind, norm.first, norm.eps, norm.dtype, weight is not None, bias is not None)
        (own,) = _run(_Steps.own_moments, steps, norm, x)
        totals = _centred_totals(norm, own) if x.dtype is torch.float64 else _total(norm, own)
        y, moments = _run(_Steps.normalized, steps, norm, x, totals, weight, bias)
        ctx.norm, ctx.steps = norm, steps
        ctx.save_for_backward(x, weight, bias, moments)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return y, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, unused: None) -> Any:  # type: ignore[override]
        (x, weight, bias, moments), norm, wanted = ctx.saved_tensors, ctx.norm, ctx.needs_input_grad
        if grad is None:  # the peers may have one, and wait for this rank's sums
            grad = torch.zeros_like(x, dtype=norm.dtype)
        if torch.is_grad_enabled():
            return norm.differentiable_gradients(grad, x, weight, bias, wanted)
        known = x, grad, moments, weight
        terms, *sums = _run(_Steps.own_sums, ctx.steps, norm, *known)
        of_x = _run(_Steps.input_gradient, ctx.steps, norm, *known, _total(norm, terms))[0] if wanted[0] else None
        of_affine = zip(sums, (weight, bias), wanted[1:], strict=False)
        return (
            of_x,
            *((t if like.ndim == 1 else t.view(like.shape)) if want else None for t, like, want in of_affine),
            None,
        )


_normalize = applier(_Normalize, direct=True)


def normalize_in_graph(norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `Norm.__call__`, with one column of moments for each group."""
    if not norm.centred:  # its formula has few ops
        return norm.formula(x, weight, bias)
    return _normalize(x, weight, bias, norm)  # type: ignore[no-any-return]
