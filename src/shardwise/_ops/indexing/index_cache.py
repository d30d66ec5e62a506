"""Reusing what was worked out from an index tensor's values, for as long as those stay the same.

Entries live on the tensor's storage, which new views such as `edge_index[0]` share, and are freed with it. Each has the
version counter that it was made with and a copy of the values, since a write through NumPy or `.data` leaves the
counter as it is. There are two kinds of entry, which differ in who must agree.

`cached_by_values` holds results that a rank computes alone, so it simply computes them again after a change.

`with_cached_routing` holds the handles of routings, so that a look-up neither waits nor has the ranks agree. All ranks
must use a handle, or none. So they agree, when it is made, on its lifetime if the index is not written:

- Every write to a ShardTensor is counted on all ranks, as long as no rank has a plain alias of its piece.
- A plain tensor may be written unseen, through NumPy or `.data`, by a collective, or on one rank. Its handle holds for
  one call of a split model and its backward, in which all ranks run the same code.
- In a graph, a handle holds for one run.

Where an unseen write is possible all the same, the device compares the values with the routing's, and a change raises.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise._collectives.agreement import share_error
from shardwise._errors import ShardError
from shardwise._layout import Layout
from shardwise._layout.sizes import equal
from shardwise._ops.indexing.remote_rows import with_routing
from shardwise._ops.indexing.routing import SplitTable
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.scope import SCOPE
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.state import TensorState, storage_state, tensor_state
from shardwise._torch.tensors import version_or_zero
from shardwise._torch.tracing import graph_being_traced, is_traced, mutation_count
from shardwise._torch.transforms import are_functorch_transforms_active

T = TypeVar("T")

_ONCE, _IN_THIS_CALL, _UNTIL_WRITTEN = range(3)
"""The lifetimes of a routing's handle, from the shortest to the longest."""
_ENTRIES = 16
"""A storage keeps at most this many routings and this many other results. The oldest is dropped first."""
_UNSEEN_WRITE = (
    "An index tensor, offsets or a sparse matrix's indices have changed since they were used, by a write that torch "
    "does not count, such as one through NumPy or `.data`. Write to the tensor itself on all ranks, as in "
    "index.copy_(new), or use a new tensor. "
    "A CUDA graph holds the routing of its indices, so capture it again when they change."
)
_model_calls = 0


def _has_same_values(x: Tensor, copy: Tensor) -> bool:
    """Compare `x`, whose version counter shows no write, with the `copy` that was made when it was last used.

    Reading the answer would make the host wait for a GPU. So there this returns True, and the device asserts it.
    """
    if x.is_cpu:
        return torch.equal(x, copy)
    torch._assert_async((x == copy).all(), _UNSEEN_WRITE)
    return True


class CachedResult(NamedTuple):
    """An entry of `cached_by_values`."""

    copies: list[Tensor]
    """The values of the tensors from which `result` was computed."""
    versions: list[Any] | None
    """The tensors' version counters and storages, or None for inference tensors, which have no counter."""
    result: Any


@outside_checkpoints()
def cached_by_values(
    tensors: Sequence[Tensor], key: Hashable, make: Callable[[], T], owners: Sequence[Tensor] = ()
) -> T:
    """Return `make()`, and compute it again only when `key` or the values of `tensors` have changed.

    `make` must not communicate or depend on anything else, and its result must hold no view of `tensors`. The values
    are compared in each call. That waits for a device only after a write to `tensors` or to their `owners`, such as the
    sparse matrix whose indices they are.
    """
    state = storage_state(tensors[0])
    results = state.results = state.results or {}
    key = key, *[(x.storage_offset(), x.shape, x.stride(), x.dtype) for x in tensors]
    entry, counted, versions = results.pop(key, None), [*tensors, *owners], None
    if not any(x.is_inference() for x in counted):
        versions = [*(x._version for x in counted), *(weakref.ref(x.untyped_storage()) for x in tensors)]
    is_same = _has_same_values if entry and versions and entry.versions == versions else torch.equal
    if not (entry and all(map(is_same, tensors, entry.copies))):
        with torch.inference_mode(False), torch.no_grad():
            entry = CachedResult([x.clone() for x in tensors], versions, make())
    if len(results) >= _ENTRIES:
        del results[next(iter(results))]
    results[key] = entry._replace(versions=versions)
    return entry.result


def begin_model_call() -> None:
    """End the lifetime of the handles of plain tensors, which may have been written unseen since the last call."""
    global _model_calls
    _model_calls += 1


class CachedRouting(NamedTuple):
    """One view of an index tensor, and the table, with its handle, in which it has been looked up."""

    table: SplitTable
    index_layout: Layout
    geometry: tuple[Any, ...]
    """The shape, strides and storage offset of the view."""
    state: tuple[Any, ...]
    """Everything else that must be equal for a reuse, starting with the count of writes."""
    call: int
    """The number of the model call in which the entry was made."""
    piece_version: int

    def is_for(self, other: "CachedRouting") -> bool:
        return (
            self.state == other.state
            and equal(self.geometry, other.geometry)
            and equal(self.table.shape, other.table.shape)
            and self.table.layout.matches(other.table.layout)
            and self.index_layout.matches(other.index_layout)
        )


def with_cached_routing(table: SplitTable, index: Tensor, index_layout: Layout, local: Tensor) -> SplitTable:
    """Return `table` with a handle to the routing of `local`, this rank's piece of `index` in `index_layout`."""
    is_split, traced = type(index) is ShardTensor, is_traced(local)
    graph = graph_being_traced() if traced else None
    is_ordinary = type(index) is Tensor or (traced and type(index) is not Deferred)
    has_counts = is_split or (is_ordinary and (traced or not index.is_inference()))
    if not has_counts or are_functorch_transforms_active() or (traced and graph is None):
        return with_routing(table, [local], _ONCE)

    shared = storage_state(index)
    own = index._local if type(index) is ShardTensor else index
    version = version_or_zero(own)
    writes = shared.writes if is_split else (version, mutation_count(index))
    state = writes, index.dtype, local.device, index_layout.mesh.key, table.replicated_axes, graph
    geometry = *index.shape, *index.stride(), index.storage_offset()
    wanted = CachedRouting(table, index_layout, geometry, state, _model_calls, version)
    entries = shared.routings
    is_exposed = not is_split or shared.has_plain_alias
    is_compared = is_exposed or is_capturing(local.device)  # a replay of a CUDA graph sees no count of writes

    for place, entry in enumerate(entries):
        if entry.is_for(wanted):
            if traced or (_holds(entry) and (not is_compared or _is_unchanged(entry, version, local))):
                return table._replace(handle=entry.table.handle)
            shared.routings = entries = [*entries[:place], *entries[place + 1 :]]
            break
    lifetime = _UNTIL_WRITTEN if not is_exposed else _IN_THIS_CALL if SCOPE.in_model else _ONCE
    table = with_routing(table, [local], _ONCE if traced else lifetime)
    current = [entry for entry in entries if entry.state[0] == writes]
    shared.routings = [*current, wanted._replace(table=table)][-_ENTRIES:]
    return table


def _is_in_a_call() -> bool:
    """Return whether a split model or a backward is running.

    Backward counts, since torch's formula for an op such as `scatter_add_` makes look-ups of its own.
    """
    return SCOPE.in_model or current_autograd_node() is not None


def _state_of(entry: CachedRouting) -> TensorState:
    assert entry.table.handle is not None
    return tensor_state(entry.table.handle)


def _holds(entry: CachedRouting) -> bool:
    """Return whether the entry's handle is still within the lifetime that the ranks agreed on."""
    lifetime = _state_of(entry).routing_lifetime
    return bool(
        lifetime == _UNTIL_WRITTEN or (lifetime == _IN_THIS_CALL and _is_in_a_call() and entry.call == _model_calls)
    )


@outside_checkpoints()
def _is_unchanged(entry: CachedRouting, version: int, local: Tensor) -> bool:
    """Return False after a write that torch has counted. Any other raises, since the peers may have used the handle."""
    if version != entry.piece_version:
        return False
    routing = _state_of(entry).routing
    if routing and not all(_has_same_values(local, copy) for copy in routing.indices):
        error = ShardError(_UNSEEN_WRITE)
        share_error(entry.index_layout.mesh, error)
        raise error
    return True
