"""Who shares a tensor's memory, and which inputs a compiled graph writes to."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from shardwise._torch.versions import before

_HOLDERS_OF_A_GRADIENT = 2 if before("2.13") else 1
"""Python, and on older versions the engine too."""


def storage_id(x: Tensor) -> int:
    """Equal for all aliases of `x`. Unlike an address, it also tells empty tensors and wrappers apart."""
    return x.untyped_storage()._cdata


def has_aliases(x: Tensor) -> bool:
    """Whether another tensor has the storage of `x`."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `x` and `storage`


def is_shared(grad: Tensor) -> bool:
    """In a Function's backward: whether another node of the graph may have been given this memory too."""
    if grad._use_count() > _HOLDERS_OF_A_GRADIENT:
        return True
    base, storage = grad._base, grad.untyped_storage()
    if base is not None and base._use_count() > 2:  # the view and Python
        return True
    return torch._C._storage_Use_Count(storage._cdata) > (2 if base is None else 3)


def is_kept(grad: Tensor, other: object) -> bool:
    """In a Function's backward: whether Python code has kept its argument `grad`, or the tensor that this views.

    `other` is any object to which only a variable of that backward refers. Versions of Python count those differently.
    """
    base, own = grad._base, object()
    if sys.getrefcount(grad) > sys.getrefcount(other) + _HOLDERS_OF_A_GRADIENT:  # the arguments, and the engine
        return True
    return base is not None and sys.getrefcount(base) > sys.getrefcount(own) + 1  # the view


def is_held_by_torch(x: Tensor, views: int = 0) -> bool:
    """Whether C++ refers to this very tensor, as each view does beyond these `views`. So does an op that runs on it."""
    return x._use_count() > 1 + views


def lazy_clone(x: Tensor) -> Tensor | None:
    """A clone that shares the memory until either is written. None if torch cannot do that with this memory."""
    try:
        return torch._lazy_clone(x)
    except RuntimeError:
        return None


is_lazy_clone: Callable[[Tensor], bool] = torch._C._is_cow_tensor
"""True until the tensor is written, or its address is taken in a way that allows a write."""


def mutations_of(x: Tensor) -> int:
    """How often the graph that AOTAutograd traces has written to `x`, also unseen by autograd. Elsewhere it is 0."""
    return torch._functionalize_mutation_counter(x.elem) if type(x) is FunctionalTensor else 0


def swap_identities(a: Tensor, b: Tensor) -> None:
    """Have each Python object stand for the other's tensor. Their attributes stay, as do references from C++."""
    torch._C._swap_tensor_impl(a, b)


def keeping_versions(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def inner_tensors(x: Tensor) -> list[Tensor]:
    """The tensors that hold the data of `x`, which may be a wrapper such as a DTensor."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]
