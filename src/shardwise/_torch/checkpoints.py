"""Activation checkpoints: their recomputation, how to hide work from them, and their tags in a traced graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode
from torch.utils.checkpoint import CheckpointPolicy

from shardwise._torch.patches import install, replaces

Recompute = Callable[..., Any]
_CHANGES: list[Callable[[Recompute], Recompute]] = []


@cache
def wrap_recomputations(change: Callable[[Recompute], Recompute]) -> None:
    """Have each non-reentrant checkpoint recompute with `change(recompute)`, evaluated as its first run starts."""
    install("split model")
    _CHANGES.append(change)


@replaces("recomputation")
def _start_checkpoint(original: Any, frame: Any, /, *args: Any, **kwargs: Any) -> None:
    original(frame, *args, **kwargs)
    for change in _CHANGES:
        frame.recompute_fn = change(frame.recompute_fn)


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of saved-tensor hooks, such as that of a running checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


len_torch_dispatch_stack = torch._C._len_torch_dispatch_stack


def in_selective_checkpoint() -> bool:
    """Return whether the innermost dispatch mode is the one with which a checkpoint keeps the results of some ops.

    Hot paths test `len_torch_dispatch_stack()` first, inline, so that without a mode they pay no Python call.
    """
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


@contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Run the block as if outside any checkpoint: autograd saves tensors as they are, and no selective one sees ops."""
    hooks, modes = [], []
    while pair := saved_tensor_hooks():
        hooks.append(pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    while in_selective_checkpoint():
        modes.append(_pop_mode())
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)
        for pair in reversed(hooks):
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)


@contextmanager
def _new_nodes() -> Iterator[list[torch.fx.Node]]:
    """Yield a list that, once the block has ended, holds the nodes that the block has put into the traced graph."""
    mode = get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else []
    before, added = len(nodes), list[torch.fx.Node]()
    yield added
    added += islice(reversed(nodes), len(nodes) - before)


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Trace as if outside any checkpoint. Inside one, the partitioner runs even an effect again in backward."""
    with _new_nodes() as nodes:
        yield
    for node in nodes:
        node.meta.pop("recompute", None)


@contextmanager
def always_recomputed() -> Iterator[None]:
    """Trace the block so that backward computes its results again instead of keeping them."""
    with _new_nodes() as nodes:
        yield
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.setdefault("ac_graph_id", 0)
