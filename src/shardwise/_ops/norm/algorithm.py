"""The algorithm of every norm: forward and backward are each a local step, a sum over ranks, and another local step.

`NormFormula` has the steps in ordinary ops, for graphs, second derivatives and empty pieces. `KernelSteps` has them for
the rest of eager code.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._collectives.move import move
from shardwise._comm.async_tensor import waited
from shardwise._comm.buffers import memory_format_of
from shardwise._comm.reduce import start_sum
from shardwise._layout import Layout
from shardwise._layout.arranging import axes_on
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._ops.norm import cuda
from shardwise._ops.norm.formula import NormFormula, TracedSteps
from shardwise._ops.norm.kernels import KernelSteps
from shardwise._tensor.local import from_local, to_local
from shardwise._tensor.spec import dense_spec
from shardwise._torch.checkpoints import in_selective_checkpoint, len_torch_dispatch_stack, outside_checkpoints
from shardwise._torch.functions import make_apply


class Norm:
    """One norm on this rank's piece of `x` in `layout`.

    The arguments from `kind` to `width` are fields of `NormFormula`. `may_gather` allows the steps in which one kernel
    also updates the running statistics, if there are any.
    """

    def __init__(
        self,
        x: Tensor,
        layout: Layout,
        traced: bool,
        kind: Any,
        first: int,
        eps: float,
        dtype: torch.dtype,
        centred: bool = True,
        width: int = 1,
        may_gather: bool = True,
    ) -> None:
        self.dims = [0] * (kind == "batch") + list(range(first, x.ndim))
        size = math.prod(x.shape[dim] for dim in self.dims) * width
        self.formula = NormFormula(kind, first, eps, dtype, centred, size, width)
        self.sums_twice = self.formula.sums_twice(x.dtype)
        self.shape, self.dtype, self.traced = layout.local_shape(x.shape), x.dtype, traced
        self.memory_format = torch.contiguous_format if traced or kind == "layer" else memory_format_of(x)
        self.may_gather = may_gather and not traced and all(all(split.sizes) for split in layout.splits)
        self.axes = axes_on(layout, self.dims)
        self.partial = layout.mesh.whole.summed_over(self.axes)
        """The layout of the statistics before their sum."""
        self._steps: dict[torch.device, Any] = {}

    def __call__(self, x: Tensor, weight: Any, bias: Any, running: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
        """Return the piece of the result, and the means and variances, or None if a kernel has updated `running`."""
        steps = self._steps.get(x.device) or self._steps.setdefault(x.device, self.steps_on(x.device))
        updates = type(steps) is cuda.GatheringSteps
        y, moments = _normalize(x, weight, bias, self, steps, running if updates else ())
        return y, None if updates else moments

    def steps_on(self, device: torch.device) -> Any:
        """Return the quickest implementation of the steps of `NormFormula` for this piece on `device`."""
        formula, shape, memory_format, mesh = self.formula, self.shape, self.memory_format, self.partial.mesh
        if self.traced or 0 in shape:
            return TracedSteps(*formula) if self.traced else formula
        if formula.kind == "group" and shape[0] > 1:  # no view turns several channels-last samples into one
            memory_format = torch.contiguous_format
        args = formula, shape, self.dtype, memory_format
        if device.type not in cuda.DEVICE_TYPES:
            return KernelSteps(*args)
        # What is sent depends on this choice, so it must not depend on this rank's piece.
        if self.may_gather and cuda.GatheringSteps.suits(
            formula, self.dtype, self.memory_format, mesh.count(self.axes)
        ):
            return cuda.GatheringSteps(mesh, self.axes, *args)
        return cuda.CudaSteps(*args)

    def total(self, own: Tensor) -> Tensor:
        """Return the sum of `own` over the ranks. It is not differentiable, and may overwrite `own`."""
        if self.traced:
            return move(own, own.shape, self.partial, self.partial.reduced)
        if not self.axes:
            return own
        return start_sum(own, self.partial.mesh, self.axes, ("all-reduce", "sum of a norm's statistics")).wait()

    def differentiable_total(self, own: Tensor) -> Tensor:
        """Return the sum of `own` over the ranks, for a result whose gradient is the same on all."""
        spec = dense_spec(own.shape, None, own.dtype, self.partial.reduced, self.traced)
        return from_local(own, self.partial, spec.layout, spec, True)

    def shared(self, x: Tensor) -> Tensor:
        """Return `x`, which all ranks have, for work on this rank's piece. Its gradient is summed over the ranks."""
        return to_local(x, self.partial.reduced, self.partial)

    def summed_moments(self, own: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
        """Sum the result of `own_moments` over the ranks, by the function `total`.

        In float64 that takes two sums: one for the mean, and one for the squared distances to it.
        """
        if not self.sums_twice:
            return total(own)
        count = math.prod(self.shape[dim] for dim in self.dims)
        (means, variances), divisor = own.unbind(), sym_max(self.formula.size, 1) * own.shape[1]
        mean = total(means.sum((0, 2)) * count / divisor)
        squares = variances + (means - mean.unsqueeze(1)).square()
        return torch.stack([mean, total(squares.sum((0, 2)) * count / divisor)])


class _Normalize(torch.autograd.Function):
    """Runs a `Norm`. It saves only the input, the weight and the statistics, as torch's kernels do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, norm: Norm, steps: Any, running: tuple[Any, ...]) -> Any:
        if len_torch_dispatch_stack() and not norm.traced and in_selective_checkpoint():
            with outside_checkpoints():  # the steps overwrite their kernels' results, so none of those can be kept
                return _Normalize.forward(ctx, x, weight, bias, norm, steps, running)
        (own,) = steps.own_moments(operand := steps.operand(x))
        totals = steps.gathered(own) if type(steps) is cuda.GatheringSteps else norm.summed_moments(own, norm.total)
        y, *statistics = steps.normalized(operand, totals, weight, bias, *running)
        ctx.norm, ctx.steps = norm, steps
        ctx.save_for_backward(x, weight, *statistics)
        ctx.mark_non_differentiable(statistics[0])
        ctx.set_materialize_grads(False)
        return y, statistics[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, unused: None) -> Any:
        (x, weight, *statistics), norm, steps, wanted = ctx.saved_tensors, ctx.norm, ctx.steps, ctx.needs_input_grad
        formula, total, differentiable = norm.formula, norm.total, torch.is_grad_enabled()
        if grad is None:  # the peers may have one, and wait for this rank's sums
            grad = torch.zeros_like(x, dtype=formula.dtype)
        if differentiable:  # the statistics are computed again, as a function of the piece
            steps, total = formula, norm.differentiable_total
            moments = norm.summed_moments(formula.own_moments(x)[0], lambda own: norm.shared(total(own)))
            statistics = [formula.moments(moments, x.dtype)]
            weight = weight if weight is None or formula.kind == "layer" else norm.shared(weight)
        else:
            grad = waited(grad)

        of_x = of_weight = of_bias = None
        if wanted[0] or formula.kind != "layer":
            operands = steps.operands(x, grad, weight, *statistics)
            totals = total(steps.own_sums(*operands)[0])
            if wanted[0]:
                (of_x,) = steps.input_gradient(norm.shared(totals) if differentiable else totals, *operands)
        if formula.kind == "layer" and (wanted[1] or wanted[2]):
            of_weight, of_bias = steps.layer_gradients(x, grad, *statistics)
        elif wanted[1] or wanted[2]:  # these are the same sums, so they need no collective of their own
            if formula.kind == "group" and not guard_or_false(x.shape[0] == 1):
                totals = totals.view(2, *x.shape[:2]).sum(1)
            of_weight, of_bias = totals[0], totals[1]
        return of_x, of_weight if wanted[1] else None, of_bias if wanted[2] else None, None, None, None


_normalize = make_apply(_Normalize, direct=True)
