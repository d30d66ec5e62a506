"""State of the process that a traced graph depends on, although Dynamo never sees it being read."""

from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from shardwise._torch.tracing import dynamo_state

T = TypeVar("T")

CURRENT = SimpleNamespace()
"""The `repr` of each `Guarded` value, which is what Dynamo's guards compare."""
_IN_CACHE_KEY: dict[str, "Guarded[Any]"] = {}


class Guarded(Generic[T]):
    """A value of the process. A graph that was traced with `get()` runs only while the value is the same."""

    def __init__(self, name: str, value: T, in_cache_key: bool = False) -> None:
        self._name = name
        if in_cache_key:
            _IN_CACHE_KEY[name] = self
        self.set(value)

    def set(self, value: T) -> None:
        self.value = value
        setattr(CURRENT, self._name, repr(value))

    def get(self) -> T:
        if frame := getattr(dynamo_state, "current_tx", None):  # a call of `dynamo_frame` would slow eager attention
            guard_on(frame, __name__, f"CURRENT.{self._name}", "EQUALS_MATCH")
        return self.value


def values_in_cache_key() -> list[tuple[str, object]]:
    """Return the `Guarded` values that a graph in the cache on disk depends on, where no guard can check them."""
    return [(name, _IN_CACHE_KEY[name].value) for name in sorted(_IN_CACHE_KEY)]


def guard_on(frame: Any, module: str, path: str, kind: str) -> None:
    """Have the graph that Dynamo is tracing depend on an attribute of a module. `kind` names one of Dynamo's guards."""
    made = vars(frame.output).setdefault("_shardwise_guards", set())
    if (module, path) in made:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    made.add((module, path))
    source = frame.import_source(module)
    for name in path.split("."):
        source = AttrSource(source, name)
    install_guard(source.make_guard(getattr(GuardBuilder, kind)))
