"""The sizes of a split over many ranks, as a graph holds them: a few numbers, and how each cut follows from those.

A symbol for each rank would make tracing cost more than the square of their number. A formula is evaluated while
tracing for this rank's own cuts only, and for the others when the graph runs.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from threading import Lock
from typing import Any, ClassVar, Self

from shardwise._errors import ShardError
from shardwise._layout.sizes import ceil_div, cuts_of, equal, guard_or_false, sizes_between, sym_min

LISTED = 8
"""Up to this many pieces, a graph has a symbol for the size of each."""
MOST_LISTED = 64
"""Up to this many pieces, a graph that needs the peers' sizes gets a symbol for each. More would take hours."""
MOST_NUMBERS = 1024
"""A formula with more numbers than this is evaluated. Joining two parts of one tensor doubles the count."""
KEPT_TABLES = 1024
"""How many splits of graphs' inputs the table of `KeyedSizes` remembers."""

Sizes = Sequence[int]
"""The size of each piece of a split: a tuple, or in a graph a `Formula`."""
StaticSizes = Any
"""`Sizes` without their numbers, as plain data. For a tuple this is its length."""


class Formula(Sequence[int]):
    """The sizes of `pieces` pieces that add up to `total`, as a rule for where each cut lies.

    Each subclass defines `inner_cut` in terms of its `sources`, which are other sizes, and its `params`, which are
    numbers.
    """

    kinds: ClassVar[dict[str, type[Formula]]] = {}
    __hash__ = None  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        Formula.kinds[cls.__name__] = cls

    def __init__(
        self, pieces: int, total: int, sources: Sequence[Sizes] = (), params: Sequence[int] = (), own: int = -1
    ) -> None:
        self.pieces, self.total, self.sources, self.params, self.own = pieces, total, sources, params, own

    @classmethod
    def of(cls, pieces: int, total: int, sources: tuple[Sizes, ...] = (), *params: int) -> Sizes:
        """Make these sizes. The result is a plain tuple, unless the sizes are many and symbolic."""
        try:
            return _evaluated(cls, pieces, total, sources, params)
        except TypeError:  # symbols and formulas have no hash
            formula = cls(pieces, total, sources, params)
        listed = any(len(s) > LISTED and type(s) is tuple and not is_constant(s) for s in sources)
        if pieces <= LISTED or listed:
            return formula.listed()
        return formula if len(flatten(formula)) <= MOST_NUMBERS else tuple(formula)

    def inner_cut(self, index: int) -> int:
        """Where piece `index` starts, for any piece but the first."""
        raise NotImplementedError

    def cut(self, index: int) -> int:
        """Where piece `index` starts. One index past the last piece gives the total."""
        return 0 if index == 0 else self.total if index == self.pieces else self.inner_cut(index)

    def source_cut(self, index: int, source: int = 0) -> int:
        """Where piece `index` of one of the `sources` starts."""
        return self._source_cutters[source](index)

    @cached_property
    def _source_cutters(self) -> list[Any]:
        return [s.cut if isinstance(s, Formula) else cuts_of(s).__getitem__ for s in self.sources]

    def listed(self) -> tuple[int, ...]:
        """Evaluate the formula for every piece."""
        return sizes_between(map(self.cut, range(self.pieces + 1)))

    def __len__(self) -> int:
        return self.pieces

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        index = range(self.pieces)[index]
        return self.cut(index + 1) - self.cut(index)

    def __iter__(self) -> Iterator[int]:
        if self.pieces > MOST_LISTED:  # `int` ties the graph to these sizes
            return iter(unflatten(static_part(self), map(int, flatten(self))))
        return iter(self.listed())

    def __repr__(self) -> str:
        return repr(tuple(self)) if is_constant(self) else f"({self.pieces} sizes that add up to {self.total})"


@lru_cache(maxsize=1024)
def _evaluated(kind: type[Formula], *fields: Any) -> tuple[int, ...]:
    return kind(*fields).listed()


class Chunks(Formula):
    """The sizes that `torch.chunk` gives."""

    def inner_cut(self, index: int) -> int:
        return chunk_cut(index, self.pieces, self.total)


def chunk_cut(index: int, pieces: int, total: int) -> int:
    """Where chunk `index` starts when `total` rows are cut into `pieces` chunks."""
    step = ceil_div(total, pieces)
    return step * index if index <= 1 else sym_min(step * index, total)


class KeyedSizes(Formula):
    """Arbitrary sizes, which a graph knows only by their key in a table of this process.

    The params are that key, and the start and the size of the piece `own`, which is this rank's. Key 0 stands for
    `torch.chunk`'s sizes, which need no entry.
    """

    _recent: ClassVar[OrderedDict[int, tuple[int, ...]]] = OrderedDict()
    _pinned: ClassVar[OrderedDict[int, tuple[int, ...]]] = OrderedDict()
    _keeping: ClassVar[Lock] = Lock()
    wanted_listed: ClassVar[set[int]] = set()
    """The numbers of pieces for which a graph has needed the peers' sizes."""
    entry: tuple[int, ...] = ()

    @classmethod
    def seen_from(cls, own: int, pieces: int, total: int, key: int, start: int, size: int) -> Self:
        """Build the sizes as the rank with piece `own` knows them. The first and last piece need no `start`."""
        start = 0 if own == 0 else total - size if own == pieces - 1 else start
        return cls(pieces, total, (), (key, start, size), own)

    @classmethod
    def holding(cls, sizes: Sizes, own: int) -> Self:
        """Convert constant sizes or chunks. Call `keep` on the result before a graph may look them up."""
        key = key_of(sizes)
        assert key is not None
        tabled = cls.seen_from(own, len(sizes), total_of(sizes), key, cut_of(sizes, own), sizes[own])
        tabled.entry = tuple(sizes) if key else ()
        return tabled

    def keep(self, forever: bool = False) -> None:
        """Enter these sizes in the table.

        Those of a graph's input are needed until its backward has run, and those of a constant of a graph `forever`.
        """
        if self.entry:
            table, key = self._pinned if forever else self._recent, self.params[0]
            with self._keeping:
                table[key] = self.entry
                table.move_to_end(key)
                if len(self._recent) > KEPT_TABLES:
                    self._recent.popitem(last=False)

    def _looked_up(self, key: int) -> tuple[int, ...]:
        found = self._recent.get(key) or self._pinned.get(key)
        if found is None:
            raise ShardError(
                f"A compiled graph has lost the sizes of a split of {self.total} rows over {self.pieces} ranks, since "
                f"{KEPT_TABLES} other splits have entered graphs after it. Run its backward sooner."
            )
        return found

    def inner_cut(self, index: int) -> int:
        key, start, size = self.params
        if index in (self.own, self.own + 1):
            return start if index == self.own else start + size
        if type(key) is not int and self.pieces <= MOST_LISTED:
            # This graph is tied to the key. Later inputs list their sizes, so that the next graph serves them all.
            self.wanted_listed.add(self.pieces)
        key = int(key)
        return sum(self._looked_up(key)[:index]) if key else chunk_cut(index, self.pieces, self.total)

    def listed(self) -> tuple[int, ...]:
        if not is_constant(self):
            return super().listed()
        return self._looked_up(self.params[0]) if self.params[0] else _evaluated(Chunks, self.pieces, self.total)


def compact(sizes: Sizes, own: int, traced: bool) -> Sizes:
    """Convert the sizes of many pieces to `KeyedSizes`, where that is possible and no graph has needed them listed."""
    if len(sizes) <= LISTED or not (type(sizes) is Chunks or (type(sizes) is tuple and is_constant(sizes))):
        return sizes
    if not traced and len(sizes) in KeyedSizes.wanted_listed:
        return sizes
    tabled = KeyedSizes.holding(sizes, own)
    tabled.keep(forever=traced)
    return tabled


def is_keyed(static: StaticSizes) -> bool:
    """Whether `static` is the static part of `KeyedSizes`."""
    return type(static) is not int and static[0] == KeyedSizes.__name__


def key_of(sizes: Sizes) -> int | None:
    """The key of these sizes in the table, if tracing can tell. It is the same in every process."""
    if is_constant(sizes):
        return _key_of_tuple(tuple(sizes))
    return sizes.params[0] if type(sizes) is KeyedSizes else 0 if type(sizes) is Chunks else None


@lru_cache(maxsize=256)
def _key_of_tuple(sizes: tuple[int, ...]) -> int:
    if sizes == _evaluated(Chunks, len(sizes), sum(sizes)):
        return 0
    return 1 << 62 | int.from_bytes(hashlib.blake2b(repr(sizes).encode(), digest_size=8).digest()) >> 3


def total_of(sizes: Sizes) -> int:
    return sum(sizes) if type(sizes) is tuple else sizes.total  # type: ignore[attr-defined]


def cut_of(sizes: Sizes, index: int) -> int:
    """The row at which piece `index` starts."""
    return sum(sizes[:index]) if type(sizes) is tuple else sizes.cut(index)  # type: ignore[attr-defined]


def is_constant(sizes: Sizes) -> bool:
    """Whether the sizes involve no symbols."""
    return all(type(n) is int for n in flatten(sizes))


def static_part(sizes: Sizes) -> StaticSizes:
    """What a graph is specialised on: the kinds and lengths of a formula and its sources, without their numbers."""
    if not isinstance(sizes, Formula):
        return len(sizes)
    return type(sizes).__name__, sizes.pieces, sizes.own, len(sizes.params), *map(static_part, sizes.sources)


def flatten(sizes: Sizes) -> Sequence[int]:
    """List the numbers that `static_part` leaves out."""
    if not isinstance(sizes, Formula):
        return sizes
    return [sizes.total, *sizes.params, *(n for source in sizes.sources for n in flatten(source))]


def unflatten(static: StaticSizes, numbers: Iterator[int], traced: bool = False) -> Sizes:
    """Rebuild sizes from their static part and the front of `numbers`. A formula is evaluated unless `traced`."""
    if type(static) is int:
        return tuple(islice(numbers, static))
    name, pieces, own, count, *static_sources = static
    total, *params = islice(numbers, 1 + count)
    kind, sources = Formula.kinds[name], tuple(unflatten(source, numbers, traced) for source in static_sources)
    if traced:
        return kind(pieces, total, sources, params, own)
    if kind is KeyedSizes:
        return KeyedSizes(pieces, total, (), params, own).listed()
    return _evaluated(kind, pieces, total, sources, tuple(params))


def same_sizes(a: Sizes, b: Sizes) -> bool:
    """Whether two splits are known to have the same sizes.

    Equal formulas of different kinds count as different. Moving from one to the other then costs a local copy.
    """
    if a is b or (type(a) is tuple and type(b) is tuple):
        return equal(a, b)
    if is_constant(a) and is_constant(b):
        return tuple(a) == tuple(b)
    if any(type(sizes) is tuple and not is_constant(sizes) for sizes in (a, b)):
        return equal(tuple(a), tuple(b))
    keys = key_of(a), key_of(b)
    if keys[0] is not None and keys[1] is not None:
        # That the own pieces are equal follows, but tracing must be told.
        owns = {sizes.own for sizes in (a, b) if type(sizes) is KeyedSizes}
        return guard_or_false(keys[0] == keys[1]) and equal(*([total_of(s), *(s[i] for i in owns)] for s in (a, b)))
    if not isinstance(a, Formula) or not isinstance(b, Formula) or type(a) is not type(b):
        return False
    alike = [len(s) for s in a.sources] == [len(s) for s in b.sources] and all(map(same_sizes, a.sources, b.sources))
    return alike and equal([a.total, *a.params], [b.total, *b.params])
