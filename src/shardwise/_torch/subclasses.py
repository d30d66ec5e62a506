"""How torch treats tensor subclasses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardwise._torch.dispatcher import NO_TORCH_FUNCTION


def only_labels(kind: type) -> bool:
    """Whether the results of ops take on this type, although its tensors hold their data as ordinary ones do."""
    return (
        kind is not torch.Tensor
        and kind.__torch_function__ is not NO_TORCH_FUNCTION  # type: ignore[attr-defined]
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    )


@contextmanager
def dispatching_to_subclasses() -> Iterator[None]:
    """`torch.tensor` turns these keys off while it asks the items of a list for their values."""
    with ExitStack() as stack:
        for name in ("Python", "PythonTLSSnapshot", "DeferredInit"):
            key: Any = torch._C._parse_dispatch_key(name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield
