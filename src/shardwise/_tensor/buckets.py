"""The gradients of synced parameters are summed over ranks in buckets, while backward goes on.

`weight_uses.py` has the nodes that bring the gradients here. The outer node of a bucket's first gradient runs before
those of the others, and waits for the sums.
"""

import weakref
from collections import deque
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.reduce import start_sum
from shardwise._comm.transfer import Transfer
from shardwise._compat.aliasing import storage_id
from shardwise._compat.dispatcher import copy_all, flattened, unflattened, without_autocast
from shardwise._compat.nodes import renumber, running_task, will_run
from shardwise._sharding import Layout
from shardwise._tensor.pending import Pending

BUCKET_BYTES = 1 << 23
ALONE = 4
"""A gradient of more than this fraction of a bucket travels alone, which saves copying it twice."""
IN_FLIGHT = 2
"""More buckets than this wait for the oldest, which bounds their memory."""


class _Bucket:
    transfer: Transfer

    def __init__(self, layout: Layout, deadline: int) -> None:
        self.layout, self.deadline, self.bytes = layout, deadline, 0
        self.terms: list[Tensor] = []
        self.totals: list[Tensor] = []
        """Autograd has these already."""

    def launch(self) -> None:
        if len(self.terms) > 1:
            with without_autocast():  # whose `cat` refuses the other half-precision dtype
                flat = flattened(self.terms)
        else:
            flat = self.totals[0].copy_(self.terms[0]).view(-1)
        self.terms.clear()
        axes = tuple(axis for axis, _ in self.layout.partials)
        self.transfer = start_sum(flat, self.layout.mesh, axes, ("bucket", f"sum of {len(flat)}"))
        self.transfer.detach(self.bytes, flat.device)

    def land(self) -> None:
        flat = self.transfer.wait()
        if storage_id(flat) != storage_id(self.totals[0]):
            copy_all(self.totals, unflattened(flat, self.totals))


class Pass:
    """The buckets of one backward pass."""

    def __init__(self) -> None:
        self.deadline = 0
        """That of the open buckets."""
        self.open: dict[tuple[Layout, torch.dtype, torch.device], _Bucket] = {}
        self.flying: deque[_Bucket] = deque()
        self.unfinished: dict[int, tuple[Tensor, int]] = {}
        """For an edge with several uses: this rank's terms so far, and how many are yet to come."""
        self.pending = Pending()

    def merged(self, uses: set[Any], term: Tensor) -> Tensor | None:
        """The last use of an edge gets the terms of all, so that they travel once."""
        if id(uses) in self.unfinished:
            earlier, left = self.unfinished.pop(id(uses))
            term = earlier + term
        else:
            nodes = [ref() for ref in tuple(uses)]  # a snapshot, since another thread may add one
            left = sum(will_run(node) for node in nodes if node is not None)
        if left == 1:
            return term
        self.unfinished[id(uses)] = term, left - 1
        return None

    def add(self, term: Tensor, layout: Layout, deadline: int, outer_node: Any, weight: Tensor | None) -> Tensor:
        if deadline != self.deadline:
            self._launch_open()
            self.deadline = deadline
        kind, size = (layout, term.dtype, term.device), term.nbytes
        alone = size * ALONE > BUCKET_BYTES
        bucket = None if alone else self.open.get(kind)
        if bucket is None:
            bucket = _Bucket(layout, deadline)
            outer_node.register_prehook(partial(_land_due, deadline))
            renumber(outer_node, deadline + 1)
            if not alone:
                self.open[kind] = bucket
        else:
            renumber(outer_node, deadline)
        new = torch.zeros_like if torch.is_anomaly_enabled() else torch.empty_like  # that mode looks for NaN
        total = new(term, memory_format=torch.contiguous_format)  # the ranks' own strides may differ
        self.pending.added.append((outer_node, deadline))
        bucket.terms.append(term)
        bucket.totals.append(total)
        bucket.bytes += size
        if alone or bucket.bytes >= BUCKET_BYTES:
            self._launch(bucket if alone else self.open.pop(kind))
        return total

    def land(self, deadline: int = 0) -> None:
        """Finish the buckets that are due by `deadline`."""
        if self.deadline >= deadline:
            self._launch_open()
        while any(bucket.deadline >= deadline for bucket in self.flying):
            self.flying.popleft().land()

    def _launch_open(self) -> None:
        for kind in list(self.open):
            self._launch(self.open.pop(kind))

    def _launch(self, bucket: _Bucket) -> None:
        bucket.launch()
        self.flying.append(bucket)
        if len(self.flying) > IN_FLIGHT:
            self.flying.popleft().land()


PASSES: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
"""Each pass keeps its own alive, so one that fails leaves nothing behind for the next."""


def _land_due(deadline: int, grads: Any) -> None:
    if running := PASSES.get(running_task()):
        running.land(deadline)
        running.pending.reached = deadline
