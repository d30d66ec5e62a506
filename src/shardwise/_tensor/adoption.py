"""Telling the `detach` by which autograd takes a tensor over as a leaf's `.grad` from one that a hook asks for."""

import threading
from collections.abc import Callable

from torch import Tensor

from shardwise._torch.nodes import is_starting_gradient


class _Asked(threading.local):
    by_python = False


_ASKED = _Asked()


def is_adopting_gradient() -> bool:
    return is_starting_gradient() and not _ASKED.by_python


def asked_by_python(detach: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    before, _ASKED.by_python = _ASKED.by_python, True
    try:
        return detach(x)
    finally:
        _ASKED.by_python = before
