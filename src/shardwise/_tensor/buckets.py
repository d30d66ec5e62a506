"""The gradients of synced parameters are summed over ranks in buckets, while backward goes on.

A use of such a parameter passes two nodes. In backward the inner one puts the gradient into a bucket, and hands on a
tensor that is yet to be filled. The outer one is torch's own node of an alias, which does nothing, but is held back
until its deadline (`deadlines.py`). That of a bucket's first gradient runs before the others, and waits for the sums.

One node for many weights would be cheaper still. But backward would then reach the weights that a step has not used:
it would call their hooks, and DDP would count them twice under a reentrant checkpoint.
"""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.reduce import start_sum
from shardwise._comm.transfer import Transfer
from shardwise._compat.aliasing import is_shared, storage_id
from shardwise._compat.dispatcher import applier, copy_all, detached, flattened, unflattened, without_autocast
from shardwise._compat.engine import when_backward_ends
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

    def add(self, term: Tensor, layout: Layout, deadline: int, outer_node: Any) -> Tensor:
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


_PASSES: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
"""Each pass keeps its own alive, so one that fails leaves nothing behind for the next."""


def _new_pass(kind: type[Pass]) -> Pass:
    running = _PASSES[running_task()] = kind()
    when_backward_ends(running.land)
    return running


def _land_due(deadline: int, grads: Any) -> None:
    if running := _PASSES.get(running_task()):
        running.land(deadline)
        running.pending.reached = deadline


class _Launch(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: tuple[set[Any], Layout, int, Any, type[Pass]]) -> Tensor:
        ctx.use = use
        use[0].add(weakref.ref(ctx, use[0].discard))
        return x.detach() if use[4] is Pass else detached(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        uses, layout, deadline, sum_now, kind = ctx.use
        if grad.is_sparse:
            grad = grad.to_dense()
        if torch.is_grad_enabled():
            return sum_now(grad, layout), None
        if type(grad) is not Tensor or grad.is_conj() or grad.is_neg():
            # The gradient is split if a whole local tensor went on to meet split ones.
            grad = without_lazy_signs(grad.full_tensor() if hasattr(grad, "placements") else grad)  # type: ignore[attr-defined]
        if kind is Pass and is_shared(grad):  # as in `x + weight`, where a hook on `x` may yet write to it
            grad = grad.clone()
        running = _PASSES.get(running_task()) or _new_pass(kind)
        term = running.merged(uses, grad) if len(uses) > 1 or running.unfinished else grad
        return None if term is None else running.add(term, layout, deadline, ctx.next_functions[0][0]), None


_launch = applier(_Launch, direct=True)


def bucketed(
    x: Tensor, layout: Layout, deadline: int, sum_now: Callable[[Tensor, Layout], Tensor], kind: type[Pass] = Pass
) -> Tensor:
    """`x`, whose gradient is made of terms as in `layout`. `sum_now` sums one at once, differentiably."""
    alias: Any = x[...]
    # Uses are merged by autograd edge. The tensor will not do, since a write gives it another history.
    source, output = alias.grad_fn.next_functions[0]
    uses = source.metadata.setdefault((output, layout), set())
    return _launch(alias, (uses, layout, deadline, sum_now, kind))  # type: ignore[no-any-return]
