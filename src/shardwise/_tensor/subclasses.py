"""Repairs to torch's support for tensor subclasses, which `ShardTensor` and `Deferred` share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.dispatcher import dispatching_to_subclasses
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tensors import is_torch_function_subclass


def strip_subclass(x: Tensor) -> Tensor:
    """`x` as an ordinary tensor, if its subclass only adds `__torch_function__`, as MONAI's `MetaTensor` does.

    A piece is never of such a class, whose hooks would take it for the whole. Memory and gradients are shared.
    """
    return x.as_subclass(Tensor) if is_torch_function_subclass(type(x)) else x


def constructor(name: str) -> Callable[..., Any]:
    """Make the method `new` or `new_tensor`. Torch's own would take our dispatch key for that of the device."""

    @never_compile
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch.empty(0, dtype=x.dtype, device=x.device), name)(*args, **kwargs)

    return method


def conversion_to(number: str) -> Callable[[Tensor], Any]:
    """Make a method such as `__float__` that also works for the items of `torch.tensor([x[0], x[3]])`."""
    convert = getattr(Tensor, f"__{number}__")

    @never_compile
    def method(x: Tensor) -> Any:
        with dispatching_to_subclasses():
            return convert(x)

    return method
