"""Counting this rank's memory: what autograd keeps for backward, and the peak."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.profiler import ProfilerActivity, profile

from shardwise._comm.async_tensor import waited
from shardwise._tensor import ShardTensor


@dataclass
class Saved:
    bytes: int = 0
    """Set when the block ends."""


@dataclass(eq=False)
class _Packed:
    tensor: Tensor
    storage: UntypedStorage


def _storage_of(x: Tensor) -> UntypedStorage:
    return waited(x._local if isinstance(x, ShardTensor) else x).untyped_storage()


@contextmanager
def saved_bytes(without: Iterable[Tensor] = ()) -> Iterator[Saved]:
    """`with saved_bytes(model.parameters()) as saved:` counts what an eager forward pass in the block saves.

    Each storage counts once and in full, a ShardTensor counts by its piece, and the storages of `without` are
    left out. So are graphs that are dropped inside the block: keep the result in a variable.
    """
    saved = Saved()
    left_out = [_storage_of(x) for x in without]
    alive: weakref.WeakSet[_Packed] = weakref.WeakSet()

    def pack(x: Tensor) -> _Packed:
        # A saved output that kept its grad_fn would keep its own graph alive.
        packed = _Packed(x.detach(), _storage_of(x))
        alive.add(packed)
        return packed

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.tensor):
        yield saved
    sizes = {packed.storage.data_ptr(): packed.storage.nbytes() for packed in alive}
    for storage in left_out:
        sizes.pop(storage.data_ptr(), None)
    saved.bytes = sum(sizes.values())


def allocator_peak(call: Callable[[], object]) -> int:
    """How far `call` raises the bytes that torch's CPU allocator has handed out, kernels' own buffers included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    assert profiler.profiler is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([0, *(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))])
    return int(changes.cumsum(0).max())
