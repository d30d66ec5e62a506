"""The local steps of a norm on batch norm's kernels, which every device has. `NormFormula` says what each computes.

Those kernels take float32 statistics beside a piece in half precision, so the piece is never widened.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._layout import Shape
from shardwise._ops.norm.formula import NormFormula
from shardwise._ops.pieces import accumulation_dtype
from shardwise._torch.dispatcher import cpp_binding_of

_BATCH_NORM_BACKWARD = cpp_binding_of(torch.ops.aten.native_batch_norm_backward.default)

VECTORISED_FROM = 64
"""On the CPU, rows of at least this length get their moments from group norm's kernel.

That kernel writes a result which is not needed, but it is vectorised.
"""


class KernelSteps:
    """The steps for a piece of `shape` and `dtype` that is not empty. The statistics have a column for each channel.

    The kernels find the channels in dim 1. So unless this is batch norm, the piece is viewed as a single sample.
    """

    def __init__(
        self, formula: NormFormula, shape: Shape, dtype: torch.dtype, memory_format: torch.memory_format
    ) -> None:
        self.formula, self.shape, self.memory_format = formula, shape, memory_format
        self.kind, self.width, self.eps = formula.kind, formula.width, formula.eps
        self.dtype, self.wide = torch.promote_types(dtype, formula.dtype), accumulation_dtype(dtype)
        self.channels, self.sums_twice = formula.channels(shape), formula.sums_twice(dtype)
        self.groups = self.channels // self.width
        self.count = math.prod(shape) // self.groups
        self.repeats = self.kind == "group" and shape[0] > 1
        self.flattens = self.kind == "layer" or self.repeats

    def operand(self, x: Tensor) -> Tensor:
        if self.kind == "batch" and x.ndim < 4:  # these have no memory formats, and the kernels take any strides
            return x if x.dtype is self.dtype else x.to(self.dtype)
        x = x if x.dtype is self.dtype else x.to(self.dtype, memory_format=self.memory_format)
        x = x.contiguous(memory_format=self.memory_format)
        return x.view(1, self.channels, -1) if self.flattens else x

    def operands(self, x: Tensor, grad: Tensor, weight: Tensor | None, *statistics: Tensor) -> tuple[Any, ...]:
        if self.kind == "layer" and weight is not None:
            grad, weight = torch.mul(grad, weight, out=grad.new_empty(self.shape, dtype=self.dtype)), None
        return self.operand(x), self.operand(grad), self._by_channel(weight), *self._unpacked(*statistics)

    def own_moments(self, x: Tensor) -> list[Tensor]:
        own = self._moments(x)
        rows = torch.stack(own, out=x.new_empty((2, len(own[0])), dtype=torch.float64))
        if self.sums_twice:
            return [rows.view(2, -1, self.groups, self.width)]
        parts, (mean, spread) = len(own[0]) // self.groups, rows.unbind()
        spread.addcmul_(mean, mean)
        if not self.formula.centred:
            mean.zero_()
        if parts > 1:
            rows = rows.view(2, -1, self.groups, self.width).sum((1, 3))
        return [rows.mul_(self.count / parts / self.formula.size)]

    def normalized(self, x: Tensor, totals: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        if not self.sums_twice:
            mean, power = totals.unbind()
            power.addcmul_(mean, mean, value=-1).clamp_(min=0)
        if self.width == 1:
            moments = totals.to(self.wide)
        else:
            moments = x.new_empty((2, self.groups, self.width), dtype=self.wide).copy_(totals.unsqueeze(2)).flatten(1)
        return [self.result(x, moments, weight, bias), moments]

    def result(self, x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        y = self._affine(x, self._by_channel(weight), self._by_channel(bias), *moments.unbind())
        return self._finished(y, weight, bias)

    def own_sums(self, x: Tensor, grad: Tensor, weight: Any, mean: Tensor, invstd: Tensor, _: Any) -> list[Tensor]:
        sums = self._sums(x, grad, mean, invstd)
        if not self.formula.centred:
            sums[1].zero_()
        return [torch.stack(sums)]

    def input_gradient(
        self, totals: Tensor, x: Tensor, grad: Tensor, weight: Any, mean: Tensor, invstd: Tensor, variance: Tensor
    ) -> list[Tensor]:
        factor = invstd if weight is None else invstd * weight
        if x.dtype is torch.bfloat16:  # `addcmul` needs that dtype. Parts that cancel must get the same rounded factor
            factor = factor.to(x.dtype)
        sums = scaled = totals * factor
        if self.width > 1:
            sums = scaled.view(2, self.groups, self.width).sum(2, keepdim=True).expand(-1, -1, self.width)
        torch.mul(sums, -1 / self.formula.size, out=scaled.view_as(sums))
        if x.dtype is torch.float16:  # the factor might be outside its range, and so might a gradient with its mean
            of_x = self._affine(x, scaled[0], None, mean, variance)
            of_x.add_(self._affine(grad, weight, scaled[1], torch.zeros_like(mean), variance))
        else:
            of_x = self._affine(x, scaled[0], scaled[1], mean, variance)
            of_x.addcmul_(grad, factor.view(-1, *[1] * (x.ndim - 2)))
        return [of_x.view(self.shape) if self.flattens else of_x]

    def layer_gradients(self, x: Tensor, grad: Tensor, *statistics: Tensor) -> list[Tensor]:
        """Return a layer norm's gradients as batch norm's sums, with each element of a row as a channel."""
        mean, _, variance = self._unpacked(*statistics)
        normal, own = self._affine(self.operand(x), None, None, mean, variance)[0], self.shape[self.formula.first :]
        zeros, ones = mean.new_zeros(self.count), mean.new_ones(self.count)
        return [t.view(own) for t in self._sums(normal, self.operand(grad)[0], zeros, ones)]

    def _by_channel(self, values: Tensor | None) -> Tensor | None:
        """Return the weight or the bias with a value for each channel, or None if it differs within one."""
        if values is None or self.kind == "layer":
            return None
        values = waited(values) if values.dtype is self.wide else values.to(self.wide)
        return values.repeat(self.shape[0]) if self.repeats else values.contiguous()

    def _unpacked(self, *statistics: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Return the mean, the inverse of the standard deviation, and the variance."""
        mean, variance = statistics[0].unbind()
        return mean, (variance + self.eps).rsqrt_(), variance

    def _finished(self, y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Give `y` the piece's shape and the result's dtype, and apply a layer norm's weight and bias."""
        y = y.view(self.shape) if self.flattens else y
        if self.kind == "layer" and weight is not None:
            y = y.mul_(weight) if bias is None else torch.addcmul(bias, y, weight, out=y)
        elif self.kind == "layer" and bias is not None:
            y.add_(bias)
        return y if y.dtype is self.formula.dtype else y.to(self.formula.dtype)

    def _moments(self, x: Tensor) -> Any:
        """Return the mean and the variance of each channel, or of each sample's part of it."""
        (samples, channels), length = x.shape[:2], math.prod(x.shape[2:])
        if x.is_cpu and x.itemsize < 4:  # the CPU's kernel answers in the dtype of the running mean
            return torch.batch_norm_update_stats(x, x.new_empty(channels, dtype=self.wide), None, 0.0)
        if x.is_cpu and length >= VECTORISED_FROM and x.is_contiguous():
            _, mean, invstd = torch.native_group_norm(x, None, None, samples, channels, length, channels, 0.0)
            return mean.view(-1), invstd.pow_(-2).view(-1)
        return torch.batch_norm_update_stats(x, None, None, 0.0)

    def _affine(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps)[0]

    def _sums(self, x: Tensor, grad: Tensor, mean: Tensor, invstd: Tensor) -> Any:
        # The weight gives the sums their dtype, and its values are not used.
        return _BATCH_NORM_BACKWARD(grad, x, invstd, None, None, mean, invstd, True, 0.0, [False, True, True])[1:]
