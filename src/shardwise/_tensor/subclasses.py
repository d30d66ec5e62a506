"""Where torch's support for tensor subclasses needs help."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.dispatcher import dispatching_to_subclasses
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tensors import is_torch_function_subclass


def strip_subclass(x: Tensor) -> Tensor:
    """`x` as an ordinary tensor, if its subclass only labels one, as MONAI's `MetaTensor` does.

    A piece is never of such a class, whose hooks would take it for the whole. Memory and gradients are shared.
    """
    return x.as_subclass(Tensor) if is_torch_function_subclass(type(x)) else x


def constructor(name: str) -> Callable[..., Any]:
    """Torch's `new` or `new_tensor`, which would look for the device in the highest dispatch key, and find ours."""

    @never_compile
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch.empty(0, dtype=x.dtype, device=x.device), name)(*args, **kwargs)

    return method


def conversion_to(number: str) -> Callable[[Tensor], Any]:
    """Torch's `__float__` or the like, made to work for the items of `torch.tensor([x[0], x[3]])` too."""
    convert = getattr(Tensor, f"__{number}__")

    @never_compile
    def method(x: Tensor) -> Any:
        with dispatching_to_subclasses():
            return convert(x)

    return method
