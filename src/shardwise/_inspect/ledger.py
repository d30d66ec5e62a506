"""The bytes that a rehearsed rank holds, by the site that allocated them."""

import weakref
from collections import Counter
from dataclasses import dataclass

from torch import UntypedStorage

from shardwise._inspect.sites import Site

INPUTS = Site(module="(inputs)")
STATE = Site(module="(weights and other state)")


@dataclass(slots=True)
class Entry:
    """One storage."""

    site: Site
    bytes: int
    known: bool
    """Whether it has real values."""
    borrowed: bool
    """Whether it is older than the plan, and so must stay as it is."""
    watch: object = None


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._held: Counter[Site] = Counter()
        self._total = self._borrowed = self._peak = 0
        self._at_peak: Counter[Site] | None = None
        """None while the peak is now."""
        self.peak_site = INPUTS

    def add(self, storage: UntypedStorage, site: Site, known: bool, borrowed: bool = False) -> Entry:
        key = id(storage)
        entry = self.entries[key] = Entry(site, storage.nbytes(), known, borrowed)
        entry.watch = weakref.ref(storage, lambda _: self._release(key))
        if borrowed:  # it has been there all along
            self._borrowed += entry.bytes
        else:
            self.change(site, entry.bytes)
        return entry

    def _release(self, key: int) -> None:
        entry = self.entries.pop(key)
        if not entry.borrowed:
            self.change(entry.site, -entry.bytes)

    def change(self, site: Site, count: int) -> None:
        if count < 0 and self._at_peak is None:
            self._at_peak = +self._held
        self._held[site] += count
        self._total += count
        if self._total > self._peak:
            self._peak, self._at_peak, self.peak_site = self._total, None, site

    def restart(self, site: Site) -> None:
        """Forget the peak. What steps have left behind so far is from now on counted under `site`."""
        self._held.clear()
        for entry in list(self.entries.values()):
            if not entry.borrowed:
                entry.site = entry.site if entry.site in (INPUTS, STATE) else site
                self._held[entry.site] += entry.bytes
        self._peak, self._at_peak, self.peak_site = self._total, None, INPUTS

    def at_peak(self) -> Counter[Site]:
        return (self._held if self._at_peak is None else self._at_peak) + Counter({STATE: self._borrowed})
