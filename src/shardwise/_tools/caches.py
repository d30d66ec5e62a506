"""Takes the tensors of a dry run out of wherever the step has stored them.

They have no values, so a mask that stayed in a cache would break the next step. A cache may be a global, an attribute
of any object or class, a closure's variable, a default argument or an `lru_cache`.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from operator import is_
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from shardwise._stack import owner_of

_LRU_CACHE = type(lru_cache(len))
_CONTAINERS = dict, list, deque
_CODE = type, ModuleType, FunctionType, FrameType
MOST_ITEMS = 10_000
"""A longer container is taken for data, and is not copied."""

Contents = dict[Any, Any]


class Caches:
    """A copy of the contents of every place where the user's code could keep a tensor.

    The places are found among `objects`, which are all those of the process.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        self._tensors = {id(x): x for x in objects if issubclass(type(x), Tensor)}
        self._lru_caches = {x: x.cache_info().misses for x in objects if type(x) is _LRU_CACHE}
        self._places: dict[int, tuple[Any, Contents]] = {}
        kinds = set(filter(_is_users_class, set(map(type, objects)))) | {SimpleNamespace}
        found = [x for x in objects if type(x) in kinds or (issubclass(type(x), type) and _is_users_class(x))]
        for function in (x for x in objects if type(x) is FunctionType):
            if owner_of(function.__code__.co_filename) == "user":
                found += function.__globals__, *[function] * bool(function.__closure__ or vars(function))
                found += _containers_among(function.__defaults__ or ())
        while found:
            place = found.pop()
            if id(place) not in self._places and not (issubclass(type(place), _CONTAINERS) and _is_long(place)):
                contents = _contents(place)
                self._places[id(place)] = place, contents
                found += _containers_among(contents.values())

    def forget_new_tensors(self) -> None:
        """Restore each place that now holds a new tensor.

        It gets all its old contents back, since a key or a length is often stored beside the tensor.
        """
        for function, misses in self._lru_caches.items():
            if function.cache_info().misses != misses and self._reach_new_tensor(gc.get_referents(function)):
                function.cache_clear()
        changed = []
        for place, old in self._places.values():
            now = _contents(place)
            if len(now) != len(old) or not all(map(is_, now.values(), old.values())):
                changed.append((place, old, now))
        for place, old, now in changed:
            if self._reach_new_tensor(value for key, value in now.items() if value is not old.get(key)):
                _put_back(place, old, now)

    def _reach_new_tensor(self, values: Iterable[Any]) -> bool:
        """Whether a new tensor is reachable from `values`. The search stops at other places, which get their own."""
        left, seen = list(values), set[int]()
        while left:
            x = left.pop()
            if id(x) in seen or id(x) in self._places or id(x) in self._tensors or issubclass(type(x), _CODE):
                continue
            if issubclass(type(x), Tensor):
                return True
            seen.add(id(x))
            left += gc.get_referents(x)
        return False


def _is_users_class(kind: type) -> bool:
    name = vars(kind).get("__module__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return name == "__main__" or (isinstance(file, str) and file.endswith(".py") and owner_of(file) == "user")


def _is_long(container: Any) -> bool:
    kind: Any = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
    return bool(kind.__len__(container) > MOST_ITEMS)


def _containers_among(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if issubclass(type(value), _CONTAINERS)]


@cache
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [slot for base in bases for slot in base.values() if type(slot) is MemberDescriptorType]


def _attributes(place: Any) -> Contents:
    try:
        return object.__getattribute__(place, "__dict__")
    except AttributeError:
        return {}


def _variables(place: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the cells of a function, by number, and the slots of an object, each with its value if it has one."""
    for number, cell in enumerate(place.__closure__ or ()) if type(place) is FunctionType else ():
        with suppress(ValueError):
            yield number, cell.cell_contents
    kind: type = type(place)
    for slot in _slots_of(kind):
        with suppress(AttributeError):
            yield slot, slot.__get__(place)


def _contents(place: Any) -> Contents:
    """Copy the contents of a place without running any of its own code, which may import or compute."""
    kind = type(place)
    if issubclass(kind, dict):
        return dict(dict.items(place))
    if issubclass(kind, list | deque):
        return dict(enumerate((list if issubclass(kind, list) else deque).__iter__(place)))
    if issubclass(kind, type):
        return dict(vars(place))
    return dict(_attributes(place)) | dict(_variables(place))


def _put_back(place: Any, old: Contents, now: Contents) -> None:
    if isinstance(place, list | deque):
        place.clear()
        place.extend(old.values())
        return
    # Python imports a module only once, so it stays.
    for key in [key for key in now if key not in old and not isinstance(now[key], ModuleType)]:
        _change(place, key)
    for key in [key for key in old if key not in now or now[key] is not old[key]]:
        _change(place, key, old[key])


def _change(place: Any, key: Any, *value: Any) -> None:
    """Set one of the place's contents, or without a value delete it."""
    if isinstance(place, type):
        (setattr if value else delattr)(place, key, *value)
    elif type(key) is MemberDescriptorType:
        (key.__set__ if value else key.__delete__)(place, *value)
    elif type(place) is FunctionType and place.__closure__ and type(key) is int:
        cell = place.__closure__[key]
        (setattr if value else delattr)(cell, "cell_contents", *value)
    else:
        table = place if isinstance(place, dict) else _attributes(place)
        table.__setitem__(key, *value) if value else table.pop(key, None)
