"""Activation checkpoints."""

from collections.abc import Callable
from typing import Any

from shardwise._compat.patches import install, replaces

Recompute = Callable[..., Any]


def wrap_recomputations(change: Callable[[Recompute], Recompute]) -> None:
    """Have a checkpoint that is not reentrant show `change` its second run, as its first run starts."""

    @replaces("recomputation")
    def start(original: Any, frame: Any, /, *args: Any, **kwargs: Any) -> None:
        original(frame, *args, **kwargs)
        frame.recompute_fn = change(frame.recompute_fn)

    install("split model")
