"""Activation checkpoints."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils.checkpoint import _CheckpointFrame

Recompute = Callable[..., Any]


def wrap_recomputations(change: Callable[[Recompute], Recompute]) -> None:
    """PATCH. A checkpoint that is not reentrant shows `change` its second run, as its first run starts."""
    start = _CheckpointFrame.__init__

    @wraps(start)
    def __init__(self: Any, recompute: Recompute, *args: Any, **kwargs: Any) -> None:
        start(self, change(recompute), *args, **kwargs)

    _CheckpointFrame.__init__ = __init__  # type: ignore[method-assign, assignment]
