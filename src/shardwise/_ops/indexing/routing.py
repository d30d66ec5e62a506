"""Which rows of a split table each rank needs from its peers. This *routing* is found once for each set of indices.

A rank's *ghost rows* are the distinct rows that its indices name and that it does not have. It tells their owners how
many they are, and then which. From then on, a look-up with the same indices is one exchange of those rows.

A routing is found again by the values of its indices, so that no write can make it stale. That takes one small
exchange, in which the ranks agree, and one wait for the device. The search returns a *handle*, which is a dummy tensor
that carries the routing through a graph. Reusing a handle saves both costs, and `index_cache.py` says when that is
safe.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardwise._collectives.adjoint import exchange_rows
from shardwise._collectives.rows import start_rows
from shardwise._comm.transfer import Transfer, finished
from shardwise._layout import Layout, Shape, Split
from shardwise._layout.sizes import cuts_of
from shardwise._plan_seam import replaced_in_plan
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.device_cache import keep_if_captured
from shardwise._torch.state import tensor_state

KEPT_BYTES = 1 << 20
"""Routings whose indices are gone may take this much memory, or as much as the largest tensor that one has served."""
_COMPARED = 16
"""New indices are compared with at most so many of the latest routings of their shape."""
_MOST_KEPT, _OFFERED = 64, 4
"""At most `_MOST_KEPT` routings stay without a handle, and a rank offers its peers up to `_OFFERED` that fit."""
_ROWS, _AGREEING = ("look-up", ""), ("routing", "of an index that is new or was written to")


class SplitTable(NamedTuple):
    """The leading dims of a split tensor, each of which gets one index. A row is all that lies behind them."""

    shape: Shape
    layout: Layout
    wraps: bool
    """Whether negative indices count from the end."""
    replicated_axes: tuple[int, ...] = ()
    """The mesh axes along which all ranks name the same rows. Each serves its own, and nothing travels."""
    handle: Tensor | None = None
    """The result of `new_handle`, for the indices with which this table is about to be used."""

    @staticmethod
    def of(
        shape: Sequence[int], layout: Layout, dims: Sequence[int], wraps: bool = False, replicated: tuple[int, ...] = ()
    ) -> "SplitTable":
        """Describe the `dims` of a tensor with this `shape` and `layout`, as they are once moved to the front."""
        splits = [split.at(dims.index(split.dim)) for split in layout.splits if split.dim in dims]
        return SplitTable(tuple([shape[dim] for dim in dims]), layout.with_splits(splits), wraps, replicated)

    @property
    def axes(self) -> tuple[int, ...]:
        """The mesh axes along which rows travel."""
        return tuple(sorted(self.layout.split_axes - set(self.replicated_axes)))


class _OutOfBounds(IndexError, RuntimeError):
    """The error for an index out of range. It has both of the types that torch's indexing ops raise for that."""


class _Report(NamedTuple):
    """The numbers that one rank tells a peer about its indices."""

    wanted: int
    """How many of that peer's rows it needs, or -1 if it has not counted them because it knows the indices."""
    ghosts: int
    has_negative: int
    bad_index: int
    bad_size: int
    """The size of the dim for which `bad_index` is out of range, or -1."""
    lifetime: int
    latest: int
    """The highest number that the rank has given a routing."""


REPORT_WIDTH = len(_Report._fields) + _OFFERED
"""How many integers a rank sends to each peer when the ranks agree on a routing."""


class Routing:
    """Where the rows lie that this rank's indices name, and which of its own rows its peers need."""

    latest = 0

    def __init__(self, table: SplitTable, indices: Sequence[Tensor]) -> None:
        """Do the local part of the work. The routing is usable once `connect` has done the collective part."""
        self.mesh, self.axes, self.key = table.layout.mesh, table.axes, _key_of(table, indices)
        self.count = math.prod(table.layout.local_shape(table.shape))
        """The number of rows in this rank's piece."""
        self.shape = torch.broadcast_shapes(*(index.shape for index in indices))
        self.derived: dict[Any, Any] = {}
        """A cache for what callers compute from the routing alone."""
        self.indices: list[Tensor] = []
        self.fault, self.has_negative, self.travels = (0, -1), False, bool(self.axes)
        self.largest_served = 0
        self._find_ghost_rows(table, indices)

    def _find_ghost_rows(self, table: SplitTable, indices: Sequence[Tensor]) -> None:
        """Find the owner of each index, and the distinct rows to ask each peer for."""
        self.indices = [index.clone(memory_format=torch.contiguous_format) for index in indices]
        if math.prod(self.shape):
            self._check_range(table, indices)
        if self.fault[1] >= 0 or not math.prod(self.shape):
            owner = rows = indices[0].new_empty(0, dtype=torch.int64)
        else:
            owner, rows = (t.expand(self.shape).reshape(-1) for t in locate(table, indices))

        self.remote = (owner != self.mesh.index(self.axes)).nonzero().squeeze(1)
        """The positions of the indices whose rows are not this rank's."""
        # Rows that no peer is asked for get the key -1, which sorts first.
        span, peers = max(math.prod(table.shape), 1), self.mesh.count(self.axes)
        keys = (owner[self.remote] * span + rows[self.remote]).clamp_(min=-1)
        keys, slots = torch.cat([keys.new_full((1,), -1), keys]).unique(return_inverse=True)
        keys, self.ghosts = keys[1:], len(keys) - 1
        self.slots = (slots[1:] - 1) % (self.ghosts + 1)
        """For each `remote` index, its place among the ghost rows, or `ghosts` if a replica serves it."""
        self.rows = rows.index_copy(0, self.remote, self.count + self.slots)
        """For each index, its row in this rank's piece followed by the ghost rows."""
        self.wanted: list[int] = torch.bincount(keys // span, minlength=peers).tolist()
        self._ghost_numbers = (keys % span).to(torch.int32 if span < 2**31 else torch.int64)

    def _check_range(self, table: SplitTable, indices: Sequence[Tensor]) -> None:
        """Note an index that is out of range. It is raised in `connect`, once all ranks know of it."""
        ranges = torch.stack([end.long() for index in indices for end in index.aminmax()]).view(-1, 2).tolist()
        for (low, high), size in reversed(list(zip(ranges, table.shape, strict=True))):
            self.has_negative |= low < 0
            if high >= size or low < (-size if table.wraps else 0):
                self.fault = (high if high >= size else low), size

    def connect(self, reports: list[_Report]) -> None:
        """Tell the owners which rows this rank needs. The routing gets a number that is the same on all ranks."""
        for report in reports:
            if report.bad_size >= 0:
                raise _OutOfBounds(
                    f"index {report.bad_index} is out of bounds for a dimension with size {report.bad_size}"
                )
        self.served = [report.wanted for report in reports]
        self.travels = any(report.ghosts for report in reports)
        self.has_negative = any(report.has_negative for report in reports)
        self.asked = self.to_owners(self._ghost_numbers).wait().long()
        del self._ghost_numbers
        self.number = Routing.latest = 1 + max(report.latest for report in reports)
        self.nbytes = sum(x.nbytes for x in (*self.indices, self.rows, self.remote, self.slots, self.asked))
        _ALIVE[self.number] = self

    def to_owners(self, rows: Tensor) -> Transfer:
        """Start sending one row for each ghost row. One arrives for each of `asked`."""
        return self._start(rows, [*self.wanted, *self.served])

    def from_owners(self, rows: Tensor) -> Transfer:
        """Start sending one row for each of `asked`. The ghost rows arrive."""
        return self._start(rows, [*self.served, *self.wanted])

    def _start(self, x: Tensor, counts: list[int]) -> Transfer:
        return start_rows(self.mesh, self.axes, x, counts, label=_ROWS) if self.travels else finished(x)

    def with_ghosts(self, piece: Tensor) -> Tensor:
        """Return the piece of a table with one indexed dim, followed by its ghost rows. This is differentiable."""
        self.note_use(len(self.rows) * math.prod(piece.shape[1:]) * piece.itemsize)
        if not self.travels:
            return piece
        leaving = piece.index_select(0, self.asked)
        return torch.cat([piece, exchange_rows(leaving, self.mesh, self.axes, self.served, self.wanted, True)])

    def note_use(self, nbytes: int) -> None:
        """Keep this routing for later indices with the same values. It has served a tensor of `nbytes`."""
        keep_if_captured(self, self.rows.device)
        if not self.indices:
            return
        is_known = _KEPT.pop(self.number, None) is not None
        _KEPT[self.number], self.largest_served = self, max(self.largest_served, nbytes)
        while not is_known and (len(_KEPT) > _MOST_KEPT or _is_over_budget()):
            del _KEPT[next(iter(_KEPT))]


_ALIVE: WeakValueDictionary[int, Routing] = WeakValueDictionary()
"""All routings by their numbers. Ranks may differ in which they still have."""
_KEPT: dict[int, Routing] = {}
"""The routings that stay although no handle holds them, with the one that was used last at the end."""


def _is_over_budget() -> bool:
    kept = _KEPT.values()
    return sum(routing.nbytes for routing in kept) > max([KEPT_BYTES, *(routing.largest_served for routing in kept)])


def _key_of(table: SplitTable, indices: Sequence[Tensor]) -> tuple[Any, ...]:
    return (
        table.shape,
        table.layout,
        table.replicated_axes,
        [(index.shape, index.dtype, index.device) for index in indices],
    )


def routing_of(table: SplitTable, indices: Sequence[Tensor]) -> Routing:
    """Return the routing on the table's handle, or else the one that all ranks find by the values of their indices."""
    routing = None if table.handle is None else tensor_state(table.handle).routing
    # A handle that `x[index]` has left must not let `index_select` take negative indices.
    return routing if routing and (table.wraps or not routing.has_negative) else search_routing(table, indices, 0)[0]


def new_handle(table: SplitTable, indices: Sequence[Tensor], lifetime: int) -> Tensor:
    """Return a tensor whose state has the routing of `indices`, and the shortest `lifetime` that any rank gives."""
    handle = indices[0].new_empty(1)
    state = tensor_state(handle)
    state.routing, state.routing_lifetime = search_routing(table, indices, lifetime)
    return handle


@replaced_in_plan
def search_routing(table: SplitTable, indices: Sequence[Tensor], lifetime: int) -> tuple[Routing, int]:
    """Return a routing that all ranks know for their `indices`, or else a new one, and the agreed `lifetime`."""
    # A checkpoint's second run does not repeat this work, and training may use what inference has left.
    with outside_checkpoints(), torch.inference_mode(False):
        known = _with_same_indices(table, indices)
        new = None if known else Routing(table, indices)
        reports, common = _agree(table, indices[0], new, list(known), lifetime)
        lifetime = min(report.lifetime for report in reports)
        if common:
            return known[max(common)], lifetime
        new = new or Routing(table, indices)
        if any(report.wanted < 0 for report in reports):  # the indices have changed on some ranks only
            reports, _ = _agree(table, indices[0], new, [], lifetime)
        new.connect(reports)
        return new, lifetime


def _with_same_indices(table: SplitTable, indices: Sequence[Tensor]) -> dict[int, Routing]:
    """Return the latest routings for which this rank had exactly these index values, by their numbers."""
    key = _key_of(table, indices)
    alike = [r for r in _ALIVE.values() if r.key == key and (table.wraps or not r.has_negative)][-_COMPARED:]
    if not alike:
        return {}
    differing = [(index != kept).any() for r in alike for index, kept in zip(indices, r.indices, strict=True)]
    differs = torch.stack(differing).view(len(alike), -1).tolist()
    return dict([(r.number, r) for r, flags in zip(alike, differs, strict=True) if not any(flags)][-_OFFERED:])


def _agree(
    table: SplitTable, like: Tensor, new: Routing | None, known: list[int], lifetime: int
) -> tuple[list[_Report], set[int]]:
    """Exchange reports. Return every rank's, and the numbers of the routings that all ranks have found."""
    if new is None:
        reports = [_Report(-1, 0, 0, 0, -1, lifetime, Routing.latest)] * table.layout.mesh.count(table.axes)
    else:
        reports = [_Report(n, new.ghosts, new.has_negative, *new.fault, lifetime, Routing.latest) for n in new.wanted]
    offered = known + [0] * (_OFFERED - len(known))
    heard = exchange_reports(
        table, like.new_tensor([[*report, *offered] for report in reports], dtype=torch.int64)
    ).tolist()
    return [_Report(*row[:-_OFFERED]) for row in heard], set(known).intersection(*(row[-_OFFERED:] for row in heard))


def exchange_reports(table: SplitTable, rows: Tensor) -> Tensor:
    """Send one of the `rows` to each peer, and return the row that each has sent to this rank."""
    if not table.axes:
        return rows
    return start_rows(table.layout.mesh, table.axes, rows, [1] * (2 * len(rows)), label=_AGREEING).wait()


def locate(table: SplitTable, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the owner of each indexed row, and the row's number in the owner's piece.

    The owner is negative if it is another rank along the table's `replicated_axes`.
    """
    owner = row = indices[0].new_zeros((), dtype=torch.int64)
    for dim, (index, size) in enumerate(zip(indices, table.shape, strict=True)):
        index, splits = index.long(), table.layout.on(dim)
        index = torch.where(index < 0, index + size, index) if table.wraps else index
        if not splits:
            row = row * size + index
        for split in splits:
            size //= split.extent
            inner = index
            if split.strided or len(splits) > 1:
                inner, row = index // size % split.total, row * split.outer + index // size // split.total % split.outer
            cuts, sizes, owners = map(index.new_tensor, (cuts_of(split.sizes), split.sizes, _owners(table, split)))
            piece = torch.bucketize(inner.contiguous(), cuts[1:-1], right=True)
            owner, row = owner + owners[piece], row * sizes[piece] + inner - cuts[piece]
    return owner, row


def _owners(table: SplitTable, split: Split) -> list[int]:
    """Return what each piece of `split` adds to its owner's position among the peers."""
    mesh, found = table.layout.mesh, []
    for place in product(*(range(mesh.shape[axis]) for axis in split.axes)):
        at = dict(zip(split.axes, place, strict=True))
        heard = all(at[axis] == mesh.coordinate[axis] for axis in split.axes if axis in table.replicated_axes)
        found.append(mesh.index(table.axes, [at.get(axis, 0) for axis in mesh.axes]) if heard else -len(mesh.ranks))
    return found
