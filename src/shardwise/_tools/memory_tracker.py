"""Counts the bytes that a rank holds during a dry run, by the site that allocated them."""

import weakref
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from torch import UntypedStorage

from shardwise._comm.observers import ACTIVITY
from shardwise._tensor.offloading import OFFLOADING
from shardwise._tools.sites import Site

INPUTS = Site(module="(inputs)")
STATE = Site(module="(weights and other state)")


@dataclass(slots=True, eq=False)
class Allocation:
    """What the tracker knows of one storage."""

    site: Site
    bytes: int
    known: bool = False
    """Whether it has real values."""
    borrowed: bool = False
    """Whether it is older than the plan, and so must stay as it is."""
    is_true_if_finite: bool = False
    """Whether it holds the result of a test for NaN and infinity."""
    watch: object = None
    shares: UntypedStorage | None = None
    """For a lazy clone, the storage whose memory it keeps alive. It has no bytes of its own until either is written."""
    clones: tuple["Allocation", ...] = ()
    ranks: int = 1
    """The number of ranks over which FSDP2 would shard it."""
    on_host: bool = False
    """Whether it is offloaded, and so takes none of the device's memory."""


class MemoryTracker:
    """A log of allocations and releases, from which the peak is found afterwards.

    Allocations at the site `STATE` count from start to end, whenever they are first seen.
    """

    def __init__(self, device_type: str = "cpu") -> None:
        self._has_own_memory = device_type != "cpu"
        self.entries: dict[int, Allocation] = {}
        """The live allocations, by the id of their storage."""
        self._constant = Counter[Site]()
        self._log: list[tuple[Allocation, int]] = []

    def add(self, storage: UntypedStorage, site: Site, known: bool, borrowed: bool = False) -> Allocation:
        return self._watched(storage, Allocation(site, storage.nbytes(), known, borrowed))

    def _watched(self, storage: UntypedStorage, entry: Allocation) -> Allocation:
        key = id(storage)
        entry.on_host = ACTIVITY.label == OFFLOADING or (self._has_own_memory and storage.device.type == "cpu")
        self.entries[key] = entry
        entry.watch = weakref.ref(storage, lambda _: self._release(key))
        self._log.append((entry, entry.bytes))
        return entry

    def add_lazy_clone(self, clone: UntypedStorage, original: UntypedStorage, site: Site, known: bool) -> None:
        entry = self._watched(clone, Allocation(site, 0, known, shares=original))
        if source := self.entries.get(id(original)):
            source.clones = (*(other for other in source.clones if other.shares is not None), entry)

    def before_write(self, entry: Allocation) -> None:
        """Count the copy that a write to a storage makes, if lazy clones keep its old memory."""
        if clones := [clone for clone in entry.clones if clone.shares is not None]:
            clones[-1].bytes = entry.bytes
            self._log.append((clones[-1], entry.bytes))
        for clone in clones:
            clone.shares = None
        entry.clones = ()

    def _release(self, key: int) -> None:
        entry = self.entries.pop(key)
        entry.watch = entry.shares = None
        self._log.append((entry, -entry.bytes))

    @property
    def holds_new(self) -> bool:
        """Whether any storage is alive that is not older than the plan."""
        return not all(entry.borrowed for entry in list(self.entries.values()))

    def briefly(self, site: Site, count: int) -> None:
        """Count bytes that are allocated and released again at once."""
        entry = Allocation(site, count)
        self._log += [(entry, count), (entry, -count)]

    def throughout(self, site: Site, count: int) -> None:
        """Count bytes that are held for the whole step."""
        self._constant[site] += count

    def start_step(self) -> None:
        """Clear the log, and count all that is held now as the inputs."""
        self._log = [(entry, entry.bytes) for entry in list(self.entries.values())]
        for entry, _ in self._log:
            entry.site = INPUTS

    def peak_of_each_site(self) -> Counter[Site]:
        """Return the most that each site has held at any time."""
        held, most = Counter[Site](), Counter[Site]()
        for entry, change in self._log[:]:
            held[entry.site] += change
            most[entry.site] = max(most[entry.site], held[entry.site])
        return most

    def peak(self, on_host: bool = False) -> tuple[Site, Counter[Site]]:
        """Return the site that reaches the peak of the device or of the host, and what each site then holds there."""
        everything = [(e.site, int(change / e.ranks)) for e, change in self._log[:] if e.on_host == on_host]
        log = [(site, change) for site, change in everything if site is not STATE]
        totals = list(accumulate(change for _, change in log))
        log = log[: totals.index(max(totals)) + 1] if log else []
        held = Counter({STATE: sum(max(change, 0) for site, change in everything if site is STATE)})
        held.update({} if on_host else self._constant)
        for site, change in log:
            held[site] += change
        return log[-1][0] if log else INPUTS, +held
