"""Walking nested batches: dicts, lists, tuples, dataclasses and PyG's graphs. None needs to be registered.

Code that gets other tensors than its caller passed also gets copies of their containers. `containers_in` and
`write_back_containers` carry what it changes in those back to the originals.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._refusal import refusal
from shardwise._tensor.placements import Dim
from shardwise._torch.versions import before


def map_leaves(change: Callable[[Any, Any], Any], batch: Any, dim: Dim = None, leaf: Any = Tensor) -> Any:
    """A copy of `batch` with `change(x, its dim)` in place of each `x` of the type `leaf`.

    `dim` may be nested like the batch. Keys that a dict of dims leaves out get None.
    """

    if isinstance(batch, leaf):
        return change(batch, dim)
    items = items_of(batch)
    if items is None:
        return batch
    if is_graph(batch) and not isinstance(dim, Mapping):
        dim = _dims_in_graph(items, dim)
    dims = dim if isinstance(dim, Mapping) else dict(enumerate(dim)) if isinstance(dim, list) else None
    if dims is not None and (unknown := [key for key in dims if key not in items]):
        raise refusal(f"dim names {unknown}, but this part of the batch has only {list(items)}.")
    for key, given in (dims or {}).items():
        if given is not None and isinstance(items[key], np.ndarray):
            raise refusal(f"dim names {key!r}, which is a numpy array. Use torch.from_numpy, or shardwise.load.")
    for key, part in items.items():
        items[key] = map_leaves(change, part, dim if dims is None else dims.get(key), leaf)
    return _rebuilt(batch, items)


def leaves_of(batch: Any, leaf: Any = Tensor) -> list[Any]:
    """List the values of the type `leaf` in `batch`, in the order in which `map_leaves` visits them."""
    if isinstance(batch, leaf):
        return [batch]
    return [x for part in (items_of(batch) or {}).values() for x in leaves_of(part, leaf)]


def join_by_key(join: Callable[[list[Any]], Any], samples: Sequence[Any]) -> Any:
    """A container like each of `samples`, whose item for each key is `join` of their items."""
    items = [items_of(sample) or {} for sample in samples]
    return _rebuilt(samples[0], {key: join([parts[key] for parts in items]) for key in items[0]})


def is_graph(batch: Any) -> bool:
    """Whether `batch` is PyG's `Data` or `HeteroData`, or a `Batch` of those."""
    pyg = sys.modules.get("torch_geometric.data.data")
    return pyg is not None and isinstance(batch, pyg.BaseData)


def _dims_in_graph(items: dict[Any, Any], dim: Dim) -> dict[Any, Dim]:
    """The dim for each item of a PyG graph.

    Dim 0 stands for the nodes and the edges, which PyG lays along the last dim of `edge_index` and `face`.
    """

    def own(key: Any, part: Any) -> Dim:
        if isinstance(part, dict):  # a type of node or edge
            return _dims_in_graph(part, dim)
        if key == "ptr" or isinstance(part, np.ndarray):
            return None
        return -1 if dim == 0 and ("index" in key or key == "face") else dim

    return {key: own(key, part) for key, part in items.items()}


def items_of(batch: Any) -> dict[Any, Any] | None:
    """The items of a container by key, position or field, or None if `batch` is not a container."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    if is_graph(batch):
        items = batch.to_dict()
        return items.pop("_global_store", {}) | items
    # Torch 2.11 cannot trace `is_dataclass` for a tensor or a function that a graph has made.
    if not isinstance(batch, (Tensor, FunctionType, MethodType, type)) and dataclasses.is_dataclass(batch):
        return {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch) if hasattr(batch, f.name)}
    return None


def _rebuilt(batch: Any, items: dict[Any, Any]) -> Any:
    """A new container like `batch` with these items. A dataclass's `__post_init__` does not run again."""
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
        if is_graph(batch) and isinstance(value, dict) and hasattr(found[key], "update"):
            found[key].update(value)
        elif isinstance(batch, Mapping) or is_graph(batch):
            found[key] = value
        else:
            object.__setattr__(found, key, value)
    return found


_TRACES_IDENTITY = not before("2.14")
"""Whether Dynamo can trace `a is b` for two lists or dicts. For two tuples it cannot."""


class Container(NamedTuple):
    """A list, a dict or another mutable container of the caller's, and the copy that the model gets."""

    original: Any
    copy: Any
    own: dict[Any, Any]
    """The items of the original before the call."""
    given: dict[Any, Any]
    """The items of the copy before the call."""


def containers_in(original: Any, passed: Any) -> list[Container]:
    """Pair the mutable containers in `original` with their copies in `passed`. Call this before the model runs."""
    own, given = items_of(original), items_of(passed)
    if own is None or given is None:
        return []
    found = [container for key in own for container in containers_in(own[key], given[key])]
    return found if isinstance(original, tuple) else [*found, Container(original, passed, own, given)]


def write_back_containers(containers: list[Container], callee: str = "A split model") -> None:
    """Make the changes that `callee` has made to the copies in the original containers too."""
    for place, (original, passed, own, given) in enumerate(containers):
        now = items_of(passed) or {}
        changed = {key: value for key, value in now.items() if key not in given or not _is_same(value, given[key])}
        removed = [key for key in given if key not in now]
        if not (changed or removed):
            continue
        if not is_graph(original) and _occurs_again(place, containers):
            raise refusal(
                f"{callee} changed a {type(original).__name__} that it was passed twice. It gets a copy for each, "
                "and would not see the change through the other. Pass it once."
            )
        if isinstance(original, list):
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


def _occurs_again(place: int, containers: list[Container]) -> bool:
    """Whether the original at `place` was passed more than once. False where Dynamo cannot trace the answer."""
    if torch.compiler.is_compiling() and not _TRACES_IDENTITY:
        return False
    return any(i != place and other.original is containers[place].original for i, other in enumerate(containers))


def _is_same(a: Any, b: Any) -> bool:
    """Whether `a is b`. Where that cannot be traced, two containers are the same if their parts are."""
    if not torch.compiler.is_compiling() or (_TRACES_IDENTITY and not isinstance(a, tuple)):
        return a is b
    ours, theirs = items_of(a), items_of(b)
    if ours is None or theirs is None:
        return a is b
    return list(ours) == list(theirs) and all(_is_same(ours[key], theirs[key]) for key in ours)
