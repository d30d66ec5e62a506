"""Pads an empty piece with one row, so that its rank runs the same kernels as the others.

Many kernels refuse an empty tensor, or answer it without a gradient, and the rank would then miss the collectives of
backward. With one row, an op does on that rank what it does on the others.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import ArgumentSlot
from shardwise._dispatch.propagation import Sharding
from shardwise._layout import Layout
from shardwise._layout.sizes import guard_or_false
from shardwise._torch.functions import make_apply
from shardwise._torch.tracing import is_traced


def with_extra_row(x: Tensor, dim: int, value: Any, count: int = 1) -> Tensor:
    """Return `x` with `count` rows of `value` appended along `dim`."""
    # Not by `cat`, whose gradient for a tensor of shape (0,) is a constant, and so has no second derivative.
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [0, count], value)


def never_empty(local: Tensor, layout: Layout, dims: Iterable[int], value: Any) -> Tensor:
    """Append a row to `local` along each of `dims` that is split, and in which the piece may be empty.

    `value` must leave the op's result unchanged, as -inf does for a maximum.
    """
    for dim in dims:
        if layout.on(dim) and not guard_or_false(local.shape[dim] > 0):
            local = with_extra_row(local, dim, value)
    return local


def with_masked_gradient(x: Tensor, is_open: Tensor) -> Tensor:
    """Return the values of `x`, with a gradient that is zero unless `is_open`.

    Multiplying by zero would let a NaN through.
    """
    return torch.where(is_open, x, x.detach())


class _GradientGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_open: Tensor) -> Tensor:
        ctx.is_open = is_open  # a checkpoint must find the same saved tensors on all ranks
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.where(ctx.is_open, grad, 0), None


_gate = make_apply(_GradientGate)


def gate_gradient(x: Tensor, is_open: Tensor) -> Tensor:
    """Do what `with_masked_gradient` does, but in eager code without a copy.

    The op would save that copy for backward, and so hold every weight twice.
    """
    return with_masked_gradient(x, is_open) if is_traced(x) else _gate(x, is_open)


def with_padding(run: Callable[..., Any], slots: list[ArgumentSlot], sharding: Sharding) -> Callable[..., Any]:
    """Wrap `run`, so that a row is added to each empty operand and dropped from the results."""

    def empty_dims(layout: Layout) -> set[int]:
        return {split.dim for split in layout.splits if split.size(layout.mesh) == 0}

    # If only a summed dim is empty, the results are real, and a row of zeros adds nothing to them.
    unused = any(map(empty_dims, sharding.outputs))

    def padded(x: Tensor, layout: Layout) -> Tensor:
        for dim in empty_dims(layout):
            value = 0.5 if x.is_floating_point() or x.is_complex() else x.dtype is torch.bool
            x = with_extra_row(x, dim, value if unused else 0)
        if unused and x.requires_grad and not empty_dims(layout):  # whatever the padding gives, the gradient is zero
            x = gate_gradient(x, x.new_zeros((), dtype=torch.bool))
        return x

    def emptied(x: Tensor | None, layout: Layout) -> Tensor | None:
        for dim in empty_dims(layout):
            x = x if x is None else x.narrow(dim, 0, 0)
        return x

    def run_padded(*args: Any, **kwargs: Any) -> Any:
        local = list(args)
        for slot, layout in zip(slots, sharding.inputs, strict=True):
            slot.put(local, kwargs, padded(slot.get(local, kwargs), layout))
        result = run(*local, **kwargs)
        if isinstance(result, Tensor):
            return emptied(result, sharding.outputs[0])
        return type(result)(map(emptied, result, sharding.outputs))

    return run_padded
