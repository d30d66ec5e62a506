"""Making `const_data_ptr()` without a type raise in C++. For a wrapper, torch checks only the other ways to an address.

Torch's own code that gives a storage to another tensor reads the address in that way too, so this cannot stay on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

CAN_REFUSE = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
"""Torch has this in its CUDA bindings, and its oldest supported versions lack it."""
_REFUSES = "refuses_address"


def set_refusal(storage: UntypedStorage, refuses: bool) -> bool:
    """Have the wrappers with this storage refuse or not. Returns whether they did."""
    before: bool = vars(storage).pop(_REFUSES, False)
    if refuses and CAN_REFUSE:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "Cannot access data pointer of a ShardTensor.")
        vars(storage)[_REFUSES] = True
    elif before:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    return before


@contextmanager
def allowing_address(wrapper: Tensor) -> Iterator[None]:
    storage = Tensor.untyped_storage(wrapper)  # a subclass's own method may compute or wait
    before = set_refusal(storage, False)
    try:
        yield
    finally:
        set_refusal(storage, before)
