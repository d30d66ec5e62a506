"""The insides of an autograd Function's class, and of its `ctx`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

unpack_saved: Callable[[Any], tuple[Any, ...]] = BackwardCFunction.saved_tensors.__get__  # type: ignore[attr-defined]
"""`ctx.saved_tensors` as autograd has it, whatever property of that name its class has."""


def forward_takes_context(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context


def backward_name(function: type[Function]) -> str:
    """A Function may define its backward under either of two names."""
    return "backward" if function.vjp is Function.vjp else "vjp"


def replace_noted_tensors(ctx: Any, change: Callable[[Tensor], Tensor]) -> None:
    """During forward, replace the tensors that it has saved, or has marked as dirty or as not differentiable."""
    for name in ("to_save", "saved_for_forward", "dirty_tensors", "non_differentiable"):
        if tensors := getattr(ctx, name):
            setattr(ctx, name, tuple(change(x) if isinstance(x, Tensor) else x for x in tensors))
