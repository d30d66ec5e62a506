"""Summing the gradients of synced parameters over ranks in buckets, while backward goes on.

`uses.py` has the nodes that bring each rank's part of a gradient here. Autograd gets a tensor for it at once, which
becomes a slice of the bucket when that is sent. The outer node of a bucket's first gradient runs before those of the
others, and waits for the sums.
"""

import math
import weakref
from collections import deque
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.reduce import start_bucket
from shardwise._comm.transfer import Transfer
from shardwise._layout import Layout
from shardwise._refusal import refusal
from shardwise._tensor.weight_grads.grad_reads import GradWatcher
from shardwise._torch.autograd import current_graph_task_id, set_sequence_nr, will_engine_execute_node
from shardwise._torch.dispatcher import DisableAutocast

BUCKET_BYTES = 1 << 23
"""A bucket is sent once it holds this many bytes."""
ALONE = 4
"""A gradient of more than `BUCKET_BYTES / ALONE` travels alone, and is summed in place."""
ALIGNMENT = 16
"""Fused optimizers and Inductor's kernels are slower on tensors that start elsewhere than at a multiple of this."""
IN_FLIGHT = 2
"""With more buckets than this in flight, backward waits for the oldest, which bounds their memory."""


class _Bucket:
    """Parts of gradients that are summed by one all-reduce."""

    _flat: Tensor
    _transfer: Transfer

    def __init__(self, layout: Layout, deadline: int) -> None:
        self.layout, self.deadline, self.bytes = layout, deadline, 0
        self.parts: deque[Tensor] = deque()
        """The parts, which autograd has already. Each is dense, and those that would misalign the next come last."""
        self.channels_last = 0
        """How many parts are channels-last. The ranks must agree on that, since they add up memory."""

    def start(self, in_place: bool) -> None:
        """Start the all-reduce. Unless a single part is summed `in_place`, the parts become views of one buffer."""
        parts, self.parts = self.parts, deque()
        vectors = [x if x.ndim == 1 else x.as_strided((x.numel(),), (1,)) for x in parts]
        if in_place:
            flat = vectors[0].detach()  # autograd would copy a tensor that is still referred to
        else:
            with DisableAutocast():  # whose `cat` refuses the other half-precision dtype
                flat = torch.cat(vectors)
            for x, vector, place in zip(parts, vectors, flat.split_with_sizes(list(map(Tensor.numel, vectors)))):
                x.data = place if x is vector else place.as_strided(x.shape, x.stride())
        axes = tuple(axis for axis, _ in self.layout.partials)
        self._flat, self._transfer = flat, start_bucket(flat, self.layout.mesh, axes, self.channels_last)
        self._transfer.detach(self.bytes, flat.device)

    def wait(self) -> None:
        if (total := self._transfer.wait()) is not self._flat:
            self._flat.copy_(total)


class PassBuckets:
    """The buckets of one backward pass."""

    def __init__(self) -> None:
        self.deadline = 0
        """The deadline of the open buckets."""
        self.open: dict[tuple[Layout, torch.dtype, torch.device], _Bucket] = {}
        self.in_flight: deque[_Bucket] = deque()
        self.unfinished: dict[int, tuple[Tensor, int]] = {}
        """For an edge with several uses: the sum of this rank's parts so far, and how many are yet to come."""
        self.pending = _PendingGradients()

    def merged(self, uses: set[Any], part: Tensor) -> Tensor | None:
        """Add up the parts of all `uses` of one autograd edge, so that they travel once.

        The last use gets the sum, and the earlier ones get None.
        """
        if id(uses) in self.unfinished:
            earlier, left = self.unfinished.pop(id(uses))
            part = earlier + part
        else:  # with a snapshot, since another thread may add a use
            left = sum(map(will_engine_execute_node, filter(None, map(call, tuple(uses)))))
        if left == 1:
            return part
        self.unfinished[id(uses)] = part, left - 1
        return None

    def add(self, part: Tensor, layout: Layout, deadline: int, outer_node: Any, weight: Tensor | None) -> Tensor:
        """Put `part` into a bucket, and return the tensor that will hold the sum by the deadline.

        If `part` travels alone, it is overwritten.
        """
        if deadline != self.deadline:
            self._start_open()
            self.deadline = deadline
        kind, size = (layout, part.dtype, part.device), part.nbytes
        alone = size * ALONE > BUCKET_BYTES
        bucket = None if alone else self.open.get(kind)
        if bucket is None:
            bucket = _Bucket(layout, deadline)
            outer_node.register_prehook(partial(_wait_for_due, deadline))
            set_sequence_nr(outer_node, deadline + 1)
            if not alone:
                self.open[kind] = bucket
        else:
            set_sequence_nr(outer_node, deadline)
        # The parts' own strides may differ between ranks. Autograd would copy a gradient that lacks its weight's.
        if weight is None or weight.is_contiguous() or (order := memory_format_of(weight)) is torch.contiguous_format:
            total = part.contiguous().detach()
        else:
            total = part.contiguous(memory_format=order).detach()
            bucket.channels_last += 1
        self.pending.added.append((outer_node, deadline))
        if size % ALIGNMENT:
            bucket.parts.append(total)
        else:
            bucket.parts.appendleft(total)
        bucket.bytes += size
        if alone or bucket.bytes >= BUCKET_BYTES:
            self._start(bucket if alone else self.open.pop(kind), in_place=alone)
        return total

    def wait(self, deadline: int = 0) -> None:
        """Finish the buckets that are due by `deadline`."""
        if self.deadline >= deadline:
            self._start_open()
        while any(bucket.deadline >= deadline for bucket in self.in_flight):
            self.in_flight.popleft().wait()

    def _start_open(self) -> None:
        for kind in list(self.open):
            self._start(self.open.pop(kind), in_place=False)

    def _start(self, bucket: _Bucket, in_place: bool) -> None:
        bucket.start(in_place)
        self.in_flight.append(bucket)
        if len(self.in_flight) > IN_FLIGHT:
            self.in_flight.popleft().wait()


PASSES: weakref.WeakValueDictionary[int, PassBuckets] = weakref.WeakValueDictionary()
"""The buckets of each running backward pass, by its id.

Each pass keeps its own alive, so one that fails leaves nothing behind for the next.
"""


def _wait_for_due(deadline: int, grads: Any) -> None:
    if running := PASSES.get(current_graph_task_id()):
        running.wait(deadline)
        running.pending.reached = deadline


MOST_NODES = 128
"""A history of more nodes is not searched, since that would cost more than the all-reduce that it may save."""


def terminal_nodes(node: Any) -> list[Any] | None:
    """The nodes at which backward ends after `node`, if it gets there by a few of torch's own ops, or None.

    This decides whether a plain tensor's gradient can wait in a bucket. That of a function of weights can, such as `1 +
    weight` or an embedding of the time step. Any other node may communicate, and so may one behind a plain tensor that
    was made from a split one.
    """
    ends, seen, waiting = [], {node, None}, [node]
    while waiting:
        node = waiting.pop()
        if isinstance(node, FunctionCtx) or len(seen) > MOST_NODES:
            return None
        if not (edges := node.next_functions):
            ends.append(node)
        for source, _ in edges:
            if source not in seen:
                seen.add(source)
                waiting.append(source)
    return ends


def leaves_behind(node: Any) -> list[Tensor | None]:
    """The leaf of each of `terminal_nodes(node)`, or None for one without. It is empty if those are not known."""
    return [getattr(end, "variable", None) for end in terminal_nodes(node) or ()]


class _PendingGradients(GradWatcher):
    """Refuses to show `weight.grad` during backward while that gradient is still in a bucket.

    One process would have it by then, so a hook that reads it would get None or an old value.
    """

    def __init__(self) -> None:
        self.reached: float = math.inf
        """The last deadline that backward has reached. Deadlines fall as backward goes on."""
        self.added: list[tuple[Any, int]] = []
        """Each gradient's outer node and deadline. Their weights are only looked up once a `.grad` is used."""
        self._deadlines: dict[int, int] = {}
        super().__init__()

    def before_use(self, weight: Tensor, replaces: bool) -> None:
        if current_graph_task_id() >= 0 and self._holds(weight):
            raise refusal(
                f"The .grad of a synced parameter of shape {tuple(weight.shape)} was used during backward, while the "
                "ranks were still summing it. Use it in its module's register_full_backward_hook, in the parameter's "
                "own register_post_accumulate_grad_hook, or after backward()."
            )

    def _holds(self, weight: Tensor) -> bool:
        added, self.added = self.added, []
        for node, deadline in added:
            self._deadlines.update(dict.fromkeys(map(id, leaves_behind(node.next_functions[0][0])), deadline))
        return self._deadlines.get(id(weight), math.inf) < self.reached
