"""Walking nested batches: dicts, lists, tuples and dataclasses. Unlike a pytree, none needs to be registered."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from shardwise._api.dims import Dim
from shardwise._comm.refusal import refusal


def mapped(change: Callable[[Any, Any], Any], batch: Any, dim: Dim = None, leaf: type = Tensor) -> Any:
    """`batch` with `change(x, its dim)` in place of each `leaf`. Keys that a dict of dims leaves out get None."""

    if isinstance(batch, leaf):
        return change(batch, dim)
    items = _items(batch)
    if items is None:
        return batch
    dims = dim if isinstance(dim, Mapping) else dict(enumerate(dim)) if isinstance(dim, list) else None
    if dims is not None and (unknown := [key for key in dims if key not in items]):
        raise refusal(f"dim names {unknown}, but this part of the batch has only {list(items)}.")
    for key, given in (dims or {}).items():
        if given is not None and isinstance(items[key], np.ndarray):
            raise refusal(f"dim names {key!r}, which is a numpy array. Use torch.from_numpy, or shardwise.load.")
    changed = {k: mapped(change, v, dim if dims is None else dims.get(k), leaf) for k, v in items.items()}
    return _rebuilt(batch, changed)


def leaves_of(batch: Any, leaf: type = Tensor) -> list[Any]:
    if isinstance(batch, leaf):
        return [batch]
    return [x for part in (_items(batch) or {}).values() for x in leaves_of(part, leaf)]


def _items(batch: Any) -> dict[Any, Any] | None:
    """By key, position or field. None for anything but a container."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch) if hasattr(batch, f.name)}
    return None


def _rebuilt(batch: Any, items: dict[Any, Any]) -> Any:
    """A container like `batch`, which is left alone. A dataclass's `__post_init__` does not run again."""
    if isinstance(batch, list | tuple):
        return type(batch)(*items.values()) if hasattr(batch, "_fields") else type(batch)(items.values())
    if type(batch) is dict or (isinstance(batch, Mapping) and not isinstance(batch, MutableMapping)):
        return items
    found = copy.copy(batch)
    if not isinstance(batch, dict) and isinstance(batch, Mapping):  # the copy may share the dict that it wraps
        for name, value in list(getattr(found, "__dict__", {}).items()):
            if isinstance(value, dict):
                vars(found)[name] = copy.copy(value)
    for key, value in items.items():
        if isinstance(batch, Mapping):
            found[key] = value
        else:
            object.__setattr__(found, key, value)
    return found
