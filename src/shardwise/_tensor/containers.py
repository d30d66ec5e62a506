"""Code that gets other tensors than its caller passed also gets copies of their containers. Its changes go back."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch

from shardwise._refusal import refusal
from shardwise._tensor.nests import is_graph, items_of
from shardwise._torch.versions import before

_TRACES_IDENTITY = not before("2.14")
"""Whether Dynamo can trace `a is b` for two lists or dicts. For two tuples it cannot."""


class Container(NamedTuple):
    """A list, a dict or another mutable container of the caller's, and the copy that the model gets."""

    original: Any
    copy: Any
    own: dict[Any, Any]
    given: dict[Any, Any]
    """The items that each had before the call."""


def containers_in(original: Any, copy: Any) -> list[Container]:
    """Call this before the model runs, and `write_back_containers` after it."""
    own, given = items_of(original), items_of(copy)
    if own is None or given is None:
        return []
    found = [container for key in own for container in containers_in(own[key], given[key])]
    return found if isinstance(original, tuple) else [*found, Container(original, copy, own, given)]


def write_back_containers(containers: list[Container], callee: str = "A split model") -> None:
    for place, (original, copy, own, given) in enumerate(containers):
        now = items_of(copy) or {}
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
    if torch.compiler.is_compiling() and not _TRACES_IDENTITY:
        return False
    return any(i != place and other.original is containers[place].original for i, other in enumerate(containers))


def _is_same(a: Any, b: Any) -> bool:
    """`a is b`. Where that cannot be traced, two containers are the same if their parts are."""
    if not torch.compiler.is_compiling() or (_TRACES_IDENTITY and not isinstance(a, tuple)):
        return a is b
    ours, theirs = items_of(a), items_of(b)
    if ours is None or theirs is None:
        return a is b
    return list(ours) == list(theirs) and all(_is_same(ours[key], theirs[key]) for key in ours)
