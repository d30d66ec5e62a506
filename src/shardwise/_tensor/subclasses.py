"""Where torch's support for tensor subclasses needs help."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise._compat.dispatcher import never_compile
from shardwise._compat.subclasses import dispatching_to_subclasses, only_labels


def unlabelled(x: Tensor) -> Tensor:
    """`x` as an ordinary tensor, if its subclass only labels one, as MONAI's `MetaTensor` does.

    A piece is never of such a class, whose hooks would take it for the whole. Memory and gradients are shared.
    """
    return x.as_subclass(Tensor) if only_labels(type(x)) else x


def conversion_to(number: str) -> Callable[[Tensor], Any]:
    """Torch's `__float__` or the like, made to work for the items of `torch.tensor([x[0], x[3]])` too."""
    convert = getattr(Tensor, f"__{number}__")

    @never_compile
    def method(x: Tensor) -> Any:
        with dispatching_to_subclasses():
            return convert(x)

    return method
