"""Plain tensors on a real device that have no memory, and the private state of real ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

NO_VALUES = "This tensor was made by shardwise.plan, and has no values."
without_subclasses = torch._C.DisableTorchFunctionSubclass
_ADDRESS = 64


def uncached_fake_mode() -> FakeTensorMode:
    """A fake mode for eager code. Torch's cache of fake results is shared by all modes, and keeps every shape."""
    mode = FakeTensorMode()
    mode.cache_enabled = False
    return mode


def can_forbid_reading() -> bool:
    """Torch has this in its CUDA bindings, although it needs no GPU."""
    return hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")


def make_dataless(x: Tensor, shape: Sequence[int], stride: Sequence[int], nbytes: int) -> Tensor:
    """Give `x` a storage of `nbytes` that is not there. Views work, and whatever asks for its address raises."""
    storage = torch._C._construct_storage_from_data_pointer(_ADDRESS, x.device, nbytes)
    x.set_(storage, 0, shape, stride)
    if nbytes:
        forbid_reading(storage)  # type: ignore[arg-type]
    return x


def dataless_like(x: Tensor) -> Tensor:
    """A tensor with the shape, strides and offset of `x`, and no memory."""
    count = int(x.storage_offset()) + sum(max(n - 1, 0) * step for n, step in zip(x.shape, x.stride())) + 1
    flat = make_dataless(torch.empty(0, dtype=x.dtype, device=x.device), [count], [1], count * x.itemsize)
    return flat.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Each keeps its hooks. Their dicts stay with the Python object, but it is the contents that call them."""
    torch._C._swap_tensor_impl(a, b)
    for x in (a, b):
        if x.requires_grad and x._backward_hooks is not None:
            x._backward_hooks = x._backward_hooks
        if x.requires_grad and x._post_accumulate_grad_hooks is not None:
            x._post_accumulate_grad_hooks = x._post_accumulate_grad_hooks


def forbid_reading(storage: UntypedStorage) -> None:
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, NO_VALUES)


def set_version(x: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))
