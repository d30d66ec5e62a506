"""A cache of bounded size, for hot paths on which `functools.lru_cache` does not fit."""

from threading import Lock
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that drops its oldest entry when `store` would take it beyond `limit` entries.

    Read it as any dict, so that a hit takes no lock and no Python call. Unlike `lru_cache`, it lets the caller compute
    a value from more than its key, such as from the tensors whose shapes are the key.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self._lock = limit, Lock()

    def store(self, key: K, value: V) -> V:
        """Add an entry and return `value`. Use that result, since another thread may evict the entry at once."""
        with self._lock:
            while len(self) >= self.limit:
                del self[next(iter(self))]
            self[key] = value
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()
