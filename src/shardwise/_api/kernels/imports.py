"""Kernels that are named as "package.module:attribute", and intercepted once their module has been imported."""

import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from importlib.machinery import ModuleSpec
from typing import Any

from shardwise._torch.patches import changes

Action = Callable[[Any], None]
_WANTED: dict[str, list[tuple[str, Action]]] = {}
"""By a pattern for the module's name: the attribute, and what to do with it."""


def when_imported(name: str, action: Action) -> None:
    """Call `action` on the object that `name` names, in each module that matches, from the first mesh on."""
    pattern, _, attribute = name.partition(":")
    _WANTED.setdefault(pattern, []).append((attribute, action))
    if _FINDER in sys.meta_path:
        for module in [module for key, module in list(sys.modules.items()) if fnmatchcase(key, pattern)]:
            _act(module, attribute, action)


def _act(module: Any, attribute: str, action: Action) -> None:
    """By `vars`, since asking a lazy module for an attribute would import more. A missing one keeps its default."""
    first, *rest = attribute.split(".")
    target = reduce(lambda owner, name: getattr(owner, name, None), rest, getattr(module, "__dict__", {}).get(first))
    if target is not None:
        action(target)


def _wanted_in(name: str) -> list[tuple[str, Action]]:
    return [item for pattern, items in _WANTED.items() if fnmatchcase(name, pattern) for item in items]


class _Finder:
    """Leaves the finding to the others, and acts on a module as soon as its code has run."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if not _wanted_in(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        loader: Any = spec and spec.loader
        if loader is not None and not isinstance(loader, type):  # a class loads built-in modules
            run = loader.exec_module

            def exec_module(module: Any) -> None:
                del loader.exec_module
                run(module)
                for attribute, action in _wanted_in(name):
                    _act(module, attribute, action)

            loader.exec_module = exec_module
        return spec


_FINDER = _Finder()


@changes("imports")
def _watch_imports(finders: list[Any]) -> list[Any]:
    finders.insert(0, _FINDER)
    for name, module in list(sys.modules.items()):
        for attribute, action in _wanted_in(name):
            _act(module, attribute, action)
    return finders
