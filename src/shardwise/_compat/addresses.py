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


@contextmanager
def refusing_address(wrapper: Tensor, refuses: bool = True) -> Iterator[None]:
    """Meanwhile the wrapper and its aliases refuse, or with False do not."""
    storage = Tensor.untyped_storage(wrapper)  # a subclass's own method may compute or wait
    before = vars(storage).get(_REFUSES, False)
    _set(storage, refuses and CAN_REFUSE)
    try:
        yield
    finally:
        _set(storage, before)


def _set(storage: UntypedStorage, refuses: bool) -> None:
    if refuses:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "Cannot access data pointer of a ShardTensor.")
        vars(storage)[_REFUSES] = True
    elif vars(storage).pop(_REFUSES, False):
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)  # type: ignore[attr-defined]
