"""Shardwise's part of the job's key-value store. Unlike a collective, a call of the store waits for no other rank."""

import os
import pickle
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

SLOTS = 64
"""The store keeps this many notes of a sequence. A rank that is further behind finds none to compare with."""


def unused_part_of(store: dist.Store, name: str, rank: int) -> dist.Store:
    """Return a view of `store` whose keys no earlier use of `name` has written. All ranks get the same one.

    Torchrun's store outlives restarts and destroyed groups, whose keys hold addresses at which nobody answers.
    """
    prefix = f"shardwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/uses/{rank}', 1)}", store)


class SharedNotes:
    """Python values that the ranks share through the store, under a bounded number of keys."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store
        """This is untyped because torch's stubs know neither the store's `append` nor that it takes bytes."""
        self._existing: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._slots: dict[str, tuple[int, bytes]] = {}
        """The latest note that this rank has seen under each key, with its number in the sequence."""

    def write(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value))

    def write_first(self, key: str, value: Any) -> Any:
        """Write `value` unless another rank has written one, and return the one that stands."""
        return pickle.loads(self._store.compare_set(key, "", pickle.dumps(value)))

    def read(self, keys: Iterable[str]) -> list[Any]:
        """Return the values of the keys, with None for those that nobody has written."""
        keys = list(keys)
        for key in set(keys) - self._existing:  # the store would wait for a key that it lacks
            self._store.append(key, "")
            self._existing.add(key)
        return [pickle.loads(value) if value else None for value in self._store.multi_get(keys)]

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def first_of_next(self, sequence: str, value: Any) -> Any:
        """Offer this rank's next value in `sequence`, and return that of the first rank to have come this far."""
        number = self._counts[sequence] = self._counts[sequence] + 1
        key = f"{sequence}/{number % SLOTS}"
        found, stored = self._slots.get(key, (0, b""))
        if found > number:
            return value
        offered = pickle.dumps((number, value))
        stored = self._store.compare_set(key, stored, offered) if found < number else stored
        found, first = (number, value) if stored == offered else pickle.loads(stored)
        self._slots[key] = found, stored
        return first if found == number else value
