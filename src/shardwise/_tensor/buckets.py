"""The gradients of marked parameters are summed over ranks in buckets, while backward goes on.

A use of such a parameter passes two nodes. In backward the inner one puts the gradient into a bucket, and hands
on a tensor that is yet to be filled. The outer one runs when no other node can, and waits for all buckets.
That is too late for per-layer FSDP2, so only parameters that `sync` has marked, and FSDP2 does not own, go this way.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.move import move
from shardwise._comm.pending import arrived
from shardwise._layout import Layout
from shardwise._torch.dispatcher import applier
from shardwise._torch.engine import when_backward_ends
from shardwise._torch.nodes import run_last, running_task, will_run

BUCKET_BYTES = 1 << 22
IN_FLIGHT = 2
"""More buckets than this wait for the oldest, which bounds their memory."""

_USES = "shardwise: uses"
"""In the metadata of an autograd node: the inner nodes that use its outputs, and that some graph still has."""


class _Use(NamedTuple):
    """Uses are merged by autograd edge. The tensor will not do, since a write gives it another history."""

    siblings: WeakValueDictionary[int, Any]
    """The inner nodes of all uses of this edge in this layout."""
    layout: Layout
    reduce: Callable[[Tensor], Tensor]


class _Buckets:
    """Those of one backward pass."""

    def __init__(self) -> None:
        self.open: dict[tuple[Layout, torch.dtype, torch.device], list[Tensor]] = {}
        self.flying: deque[tuple[Tensor, list[Tensor]]] = deque()
        self.unfinished: dict[int, tuple[Tensor, int]] = {}
        """For an edge with several uses: this rank's terms so far, and how many are yet to come."""

    def add(self, use: _Use, term: Tensor) -> Tensor | None:
        """The last use of an edge gets the gradient of all, so that it travels once."""
        key = id(use.siblings)
        if key in self.unfinished:
            total, left = self.unfinished.pop(key)
            total += term
        else:
            total = term.clone()
            nodes = [ref() for ref in use.siblings.valuerefs()]  # a snapshot, since another thread may add one
            left = sum(will_run(node) for node in nodes if node is not None)
        if left > 1:
            self.unfinished[key] = total, left - 1
            return None
        kind = use.layout, term.dtype, term.device
        bucket = self.open.setdefault(kind, [])
        bucket.append(total)
        if sum(x.nbytes for x in bucket) >= BUCKET_BYTES:
            self._launch(kind)
        return total

    def finish(self) -> None:
        for kind in list(self.open):
            self._launch(kind)
        self._land(0)

    def _launch(self, kind: tuple[Layout, torch.dtype, torch.device]) -> None:
        totals = self.open.pop(kind)
        flat = torch.cat([term.reshape(-1) for term in totals]) if len(totals) > 1 else totals[0].reshape(-1)
        self.flying.append((move(flat, flat.shape, kind[0], kind[0].settled, wait=False), totals))
        self._land(IN_FLIGHT)

    def _land(self, left: int) -> None:
        while len(self.flying) > left:
            flat, totals = self.flying.popleft()
            for total, part in zip(totals, arrived(flat).split([t.numel() for t in totals]), strict=True):
                total.copy_(part.view(total.shape))


_BY_TASK: WeakValueDictionary[int, _Buckets] = WeakValueDictionary()
"""Each pass keeps its own alive, so one that fails leaves nothing behind for the next."""


def _running_buckets() -> _Buckets:
    buckets = _BY_TASK.get(running_task())
    if buckets is None:
        buckets = _BY_TASK[running_task()] = _Buckets()
        when_backward_ends(buckets.finish)
    return buckets


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        if buckets := _BY_TASK.get(running_task()):
            buckets.finish()
        return grad


class _Launch(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: _Use) -> Tensor:
        ctx.use = use
        use.siblings[id(ctx)] = ctx
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        use = ctx.use
        if grad.is_sparse:
            grad = grad.to_dense()
        if torch.is_grad_enabled():
            return use.reduce(grad), None
        # The gradient is split if a whole local tensor went on to meet split ones.
        return _running_buckets().add(use, grad.full_tensor() if hasattr(grad, "placements") else grad), None  # type: ignore[attr-defined]


_wait, _launch = applier(_Wait), applier(_Launch)


def bucketed(x: Tensor, layout: Layout, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, whose gradient is made of terms as in `layout`. `reduce` sums one at once, differentiably."""
    waiting = _wait(x)
    run_last(waiting.grad_fn)
    source, output = waiting.grad_fn.next_functions[0]
    siblings = source.metadata.setdefault((_USES, output, layout), WeakValueDictionary())
    return _launch(waiting, _Use(siblings, layout, reduce))  # type: ignore[no-any-return]
