"""Code that runs on all ranks and knows nothing of pieces may read a split tensor's values, which gathers them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from shardwise._dispatch.call import ArgumentSlot, Operand
from shardwise._dispatch.gather import ExternalCall, gather_warning
from shardwise._refusal import refusal
from shardwise._tensor.core import NEEDS_WHOLE
from shardwise._tensor.gathered_arrays import refusing_writes
from shardwise._tensor.local import whole
from shardwise._tensor.scope import SCOPE


@contextmanager
def gathering_on_read() -> Iterator[None]:
    """Within this context, `tolist()` and `numpy()` of a split tensor gather it."""
    before, SCOPE.read = SCOPE.read, _read
    try:
        with refusing_writes():
            yield
    finally:
        SCOPE.read = before


def _read(x: Any, use: str) -> Tensor:
    """A pipeline's own code reads only its finished pictures, which its caller has asked for whole."""
    if SCOPE.attempt is not None and use != "tolist()":  # a Function may write to the array, so it runs whole
        raise refusal(f"{use} {NEEDS_WHOLE} a part of {x!r}.")
    if x._spec.layout.splits and SCOPE.in_model:
        gather_warning(ExternalCall(use, False), [Operand("self", ArgumentSlot(0), x, x._spec.layout)])()
    return whole(x)
