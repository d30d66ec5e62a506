"""The record of what one rank has done in one group of ranks, as a running hash and the latest calls.

A log has an entry for each collective, for each input that all ranks must have alike, and for each error that an op
raised. Ranks that are in step therefore have the same hash at the same count, and `watchdog.py` compares those.
"""

import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from threading import get_ident
from time import monotonic
from typing import NamedTuple

import torch

from shardwise._errors import ShardError
from shardwise._stack import place_of

KEPT = 2048
"""How many entries a log keeps. A peer's report is of use only while this rank is less than that far ahead of it."""
REVIEWED = 256
REVIEWERS: list[Callable[["CallLog"], None]] = []
"""These are called with a log after every `REVIEWED` entries, which is at the same call on all of its ranks."""
FEW_PEERS = 8
"""In a group of up to this many ranks, each checks all others. In a larger one, each checks its two neighbours."""

INPUT, ERROR, DEBUG = "input", "error", "debug"
"""These are the kinds of entry that stand for something other than a collective of the program."""

Label = tuple[str, ...]
"""A label has a call's kind, its tensor in words, and perhaps details such as layouts. All ranks give the same."""
Sizes = tuple[Mapping[int, int], Mapping[int, int]]
"""The two mappings give the bytes that a call sends to each world rank, and those that it expects from each."""

_PRIME = (1 << 61) - 1


class LogEntry(NamedTuple):
    """One call in a log."""

    number: int
    hash: int
    """The hash covers this call and all earlier ones."""
    label: Label
    dtype: torch.dtype | None
    place: str
    sizes: Sizes | None
    text: str
    """If not empty, messages show this in place of the label. It may differ between ranks."""

    @property
    def description(self) -> str:
        return self.text or f"the collective {self.label[0]} {describe_tensor(self.label, self.dtype)}".strip()


def describe_tensor(label: Label, dtype: torch.dtype | None) -> str:
    """Return the tensor of a call in words, such as "sum of (4, 8) float32"."""
    return f"{label[1]} {dtype or ''}".replace("torch.", "").strip()


@lru_cache(maxsize=4096)
def _signature(label: Label, dtype: torch.dtype | None) -> int:
    return zlib.crc32(repr((label, dtype)).encode())


class CallLog:
    """The calls that this rank has made among `ranks`, which are world ranks."""

    def __init__(self, name: str, ranks: Sequence[int], rank: int, in_one_order: bool = True) -> None:
        self.name, here = name, ranks.index(rank)
        near = ranks if len(ranks) <= FEW_PEERS else (ranks[here - 1], ranks[(here + 1) % len(ranks)])
        self.peers = tuple(peer for peer in near if peer != rank)
        """The ranks whose logs this one is compared with."""
        self.in_one_order = in_one_order
        """Whether its calls and those of other logs must come in one order on all ranks."""
        self.count = self.hash = 0
        self.thread, self.time = 0, 0.0
        """The thread that made the latest entry, and when it did."""
        self.on_stream = False
        """Whether a collective has run on a GPU stream, where it may wait for its peers while the host goes on."""
        self.failure: Callable[[], ShardError] | None = None
        """Once the ranks have diverged, this makes the error that every further call raises."""
        self._entries: dict[int, LogEntry] = {}

    def add(
        self, label: Label, dtype: torch.dtype | None = None, sizes: Sizes | None = None, text: str = "", at: str = ""
    ) -> LogEntry:
        """Record a call that this rank is about to make. Its place is `at`, or else the user's line."""
        if self.failure:
            raise self.failure()
        number = self.count + 1
        if not number % REVIEWED:
            for review in REVIEWERS:
                review(self)
        self.hash = (self.hash * 0x1F3D5B79A3C5 + _signature(label, dtype) + 1) % _PRIME
        entry = LogEntry(number, self.hash, label, dtype, at or place_of(sys._getframe(1)), sizes, text)
        # The watchdog's thread reads the count first, so that comes last.
        self._entries[number % KEPT], self.thread, self.time = entry, get_ident(), monotonic()
        self.count = number
        return entry

    def at(self, number: int) -> LogEntry | None:
        """Return the entry with that number, counted from 1, if this rank has made it and still has it."""
        entry = self._entries.get(number % KEPT)
        return entry if entry is not None and entry.number == number else None

    def latest(self, count: int) -> list[LogEntry]:
        last = self.count
        numbers, entries = range(last - count + 1, last + 1), self._entries
        return [entry for number in numbers if (entry := entries.get(number % KEPT)) and entry.number == number]
