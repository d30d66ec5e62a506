"""The peak memory of a training step's activations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor

from tests.helpers.saved import allocator_peak


def activation_peak(
    step: Callable[[], object], weights: Iterable[Tensor], gradients: Mapping[Tensor, Tensor] | None = None
) -> int:
    """The peak of `step` in bytes, inside `dropping_gradients`."""
    with dropping_gradients(weights, gradients):
        return allocator_peak(step)


@contextmanager
def dropping_gradients(weights: Iterable[Tensor], gradients: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Each weight's gradient is dropped as soon as it is made.

    `gradients` has a tensor for each weight, to which its gradient is added first.
    """

    def drop(weight: Tensor) -> None:
        if gradients is not None and weight.grad is not None:
            gradients[weight].add_(weight.grad)
        weight.grad = None

    with ExitStack() as hooks:
        for weight in weights:
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(drop))
        yield
