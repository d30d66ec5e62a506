"""A split model gets copies of its arguments. Its changes to those must reach the caller's, as without the split."""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from shardwise._api.nests import is_graph, items_of
from shardwise._compat.dispatcher import version_of
from shardwise._tensor.local import whole


def changes_to_carry(original: Any, copy: Any) -> list[Callable[[], None]]:
    """Call this before the model runs, and each result after it."""
    if original is copy:
        return []
    if isinstance(original, Tensor):
        return [] if torch.compiler.is_compiling() or copy.is_inference() else [_for_tensor(original, copy)]
    own, before = items_of(original) or {}, items_of(copy) or {}
    found = [carry for key in own for carry in changes_to_carry(own[key], before[key])]
    return found if isinstance(original, tuple) else [*found, _for_container(original, copy, own, before)]


def _for_tensor(original: Tensor, copy: Tensor) -> Callable[[], None]:
    version = version_of(copy)

    def carry() -> None:
        if version_of(copy) != version:
            original.copy_(copy if hasattr(original, "placements") else whole(copy))

    return carry


def _for_container(original: Any, copy: Any, own: dict[Any, Any], before: dict[Any, Any]) -> Callable[[], None]:
    def carry() -> None:
        now = items_of(copy) or {}
        changed = {key: value for key, value in now.items() if key not in before or value is not before[key]}
        removed = [key for key in before if key not in now]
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
