"""A split model gets copies of its arguments. Its changes to those must reach the caller's, as without the split."""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from shardwise._api.nests import is_graph, items_of
from shardwise._compat.dispatcher import version_of
from shardwise._compat.versions import before
from shardwise._tensor.local import whole

_TRACES_IDENTITY = not before("2.14")
"""Whether Dynamo can trace `a is b` for two lists or dicts. For two tuples it cannot."""


def changes_to_carry(original: Any, copy: Any) -> list[Callable[[], None]]:
    """Call this before the model runs, and each result after it."""
    if isinstance(original, Tensor):
        is_tracked = original is not copy and not torch.compiler.is_compiling() and not copy.is_inference()
        return [_for_tensor(original, copy)] if is_tracked else []
    own, given = items_of(original), items_of(copy)
    if own is None or given is None:
        return []
    found = [carry for key in own for carry in changes_to_carry(own[key], given[key])]
    return found if isinstance(original, tuple) else [*found, _for_container(original, copy, own, given)]


def _for_tensor(original: Tensor, copy: Tensor) -> Callable[[], None]:
    version = version_of(copy)

    def carry() -> None:
        if version_of(copy) != version:
            original.copy_(copy if hasattr(original, "placements") else whole(copy))

    return carry


def _for_container(original: Any, copy: Any, own: dict[Any, Any], given: dict[Any, Any]) -> Callable[[], None]:
    def carry() -> None:
        now = items_of(copy) or {}
        changed = {key: value for key, value in now.items() if key not in given or not _is_same(value, given[key])}
        removed = [key for key in given if key not in now]
        if isinstance(original, list):
            if changed or removed:
                original[:] = [changed[key] if key in changed else own[key] for key in now]
        elif isinstance(original, MutableMapping) or is_graph(original):
            for key, value in changed.items():
                if not (is_graph(original) and isinstance(value, dict)):
                    original[key] = value
            for key in removed:
                del original[key]
        else:
            for key, value in changed.items():
                object.__setattr__(original, key, value)

    return carry


def _is_same(a: Any, b: Any) -> bool:
    """`a is b`. Where that cannot be traced, two containers are the same if their parts are."""
    if not torch.compiler.is_compiling() or (_TRACES_IDENTITY and not isinstance(a, tuple)):
        return a is b
    ours, theirs = items_of(a), items_of(b)
    if ours is None or theirs is None:
        return a is b
    return list(ours) == list(theirs) and all(_is_same(ours[key], theirs[key]) for key in ours)
