"""The peak memory of a training step's activations."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

from torch import Tensor

from .saved import allocator_peak


def activation_peak(
    step: Callable[[], object], weights: Iterable[Tensor], gradients: Mapping[Tensor, Tensor] | None = None
) -> int:
    """The peak of `step` in bytes, with each weight's gradient dropped as soon as it is made.

    `gradients` has a tensor for each weight, to which its gradient is added first.
    """

    def drop(weight: Tensor) -> None:
        if gradients is not None and weight.grad is not None:
            gradients[weight].add_(weight.grad)
        weight.grad = None

    with ExitStack() as hooks:
        for weight in weights:
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(drop))  # type: ignore[no-untyped-call]
        return allocator_peak(step)
