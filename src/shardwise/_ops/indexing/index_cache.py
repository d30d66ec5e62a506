"""Knowing an index tensor again without reading it, so that its look-ups neither wait nor have the ranks agree.

The ticket for its routing is noted on its storage, which new views such as `edge_index[0]` share, and goes with that.
All ranks must use the ticket, or none. So they agree when it is made on how long it holds, unless the index is written:

- Every write to a ShardTensor is counted on all ranks, as long as no rank has a plain alias of its piece.
- A plain tensor may be written unseen, through NumPy or `.data`, by a collective, or on one rank. Its ticket holds for
  one call of a split model and its backward, in which all ranks run the same code.
- In a graph, a ticket holds for one run.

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
from shardwise._torch.tracing import graph_being_traced, is_traced, mutation_count
from shardwise._torch.transforms import are_functorch_transforms_active

_ONCE, _IN_THIS_CALL, _UNTIL_WRITTEN = range(3)
_MOST_VIEWS = 16
_UNSEEN_WRITE = (
    "An index tensor has changed since a look-up used it, by a write that torch does not count, such as one through "
    "NumPy or `.data`. Write to the tensor itself on all ranks, as in index.copy_(new), or use a new tensor. "
    "A CUDA graph holds the routing of its indices, so capture it again when they change."
)
_model_calls = 0


def begin_model_call() -> None:
    """End the tickets of plain tensors, to which anything may have happened since the last call."""
    global _model_calls
    _model_calls += 1


class CachedRouting(NamedTuple):
    """One view of an index tensor, and the table in which it has been looked up."""

    table: SplitTable
    index_layout: Layout
    geometry: tuple[Any, ...]
    state: tuple[Any, ...]
    """What must be equal besides, such as the count of writes."""
    call: int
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
    """`table` with a ticket for `local`, which is this rank's piece of `index` in the layout `index_layout`."""
    is_split, traced = type(index) is ShardTensor, is_traced(local)
    graph = graph_being_traced() if traced else None
    is_ordinary = type(index) is Tensor or (traced and type(index) is not Deferred)
    has_counts = is_split or (is_ordinary and (traced or not index.is_inference()))
    if not has_counts or are_functorch_transforms_active() or (traced and graph is None):
        return with_routing(table, [local], _ONCE)

    shared = storage_state(index)
    own = index._local if type(index) is ShardTensor else index
    version = 0 if own.is_inference() else own._version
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
    shared.routings = [*current, wanted._replace(table=table)][-_MOST_VIEWS:]
    return table


def _is_in_a_call() -> bool:
    """Backward counts, since torch's formula for an op such as `scatter_add_` makes look-ups of its own."""
    return SCOPE.in_model or current_autograd_node() is not None


def _state_of(entry: CachedRouting) -> TensorState:
    assert entry.table.handle is not None
    return tensor_state(entry.table.handle)


def _holds(entry: CachedRouting) -> bool:
    lifetime = _state_of(entry).routing_lifetime
    return bool(
        lifetime == _UNTIL_WRITTEN or (lifetime == _IN_THIS_CALL and _is_in_a_call() and entry.call == _model_calls)
    )


@outside_checkpoints()
def _is_unchanged(entry: CachedRouting, version: int, local: Tensor) -> bool:
    """False after a write that torch has counted. Any other raises, since the peers may have used the ticket."""
    if version != entry.piece_version:
        return False
    routing = _state_of(entry).routing
    for kept in routing.indices if routing else ():
        if not local.is_cpu:
            torch._assert_async((local == kept).all(), _UNSEEN_WRITE)
        elif not torch.equal(local, kept):
            error = ShardError(_UNSEEN_WRITE)
            share_error(entry.index_layout.mesh, error)
            raise error
    return True


T = TypeVar("T")

KEPT = 16
"""The number of results for each storage. The oldest makes room."""
_UNSEEN_WRITE = (
    "Offsets or a sparse matrix's indices have changed since they were used, by a write that torch does not count, "
    "such as one through `.data`. Write to the tensor itself, as in offsets.copy_(new), or use a new tensor."
)


class CachedResult(NamedTuple):
    values: list[Tensor]
    state: list[Any] | None
    """The tensors' storages and counts of writes. Inference tensors have no counts."""
    result: Any


_RESULTS: weakref.WeakKeyDictionary[Any, dict[Hashable, CachedResult]] = weakref.WeakKeyDictionary()


@outside_checkpoints()
def cached_by_values(
    tensors: Sequence[Tensor], key: Hashable, make: Callable[[], T], owners: Sequence[Tensor] = ()
) -> T:
    """`make()`, which must depend only on `key` and on the values of `tensors`, and hold no view of those.

    The values are compared in each call. That waits for a device only after a write to `tensors` or to their `owners`.
    """
    results = _RESULTS.setdefault(tensors[0].untyped_storage(), {})
    key = key, *[(x.storage_offset(), x.shape, x.stride(), x.dtype) for x in tensors]
    kept, counted, state = results.pop(key, None), [*tensors, *owners], None
    if not any(x.is_inference() for x in counted):
        state = [*(x._version for x in counted), *(weakref.ref(x.untyped_storage()) for x in tensors)]
    if kept and state and kept.state == state and not tensors[0].is_cpu:
        for x, old in zip(tensors, kept.values, strict=True):
            torch._assert_async((x == old).all(), _UNSEEN_WRITE)
    elif not (kept and all(map(torch.equal, tensors, kept.values))):
        with torch.inference_mode(False), torch.no_grad():
            kept = CachedResult([x.clone() for x in tensors], state, make())
    if len(results) >= KEPT:
        del results[next(iter(results))]
    results[key] = kept._replace(state=state)
    return kept.result
