"""The gradients of marked parameters are summed over ranks in buckets, while backward goes on.

A use of such a parameter passes two nodes. In backward the inner one puts the gradient into a bucket, and hands
on a tensor that is yet to be filled. The outer one runs when no other node can, and waits for all buckets.
That is too late for per-layer FSDP2, which is why only parameters that `sync` has marked take this way.
"""

from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._comm.move import move
from shardwise._comm.pending import arrived
from shardwise._layout import Layout
from shardwise._torch.dispatcher import applier
from shardwise._torch.nodes import run_last, running_task

BUCKET_BYTES = 1 << 22
IN_FLIGHT = 2
"""More buckets than this wait for the oldest, which bounds their memory."""

MARKED = WeakTensorKeyDictionary()
_DEPTH = 4
"""How many casts and views may lie between a parameter and its use."""


def is_marked(x: Tensor) -> bool:
    node: Any = x.grad_fn
    if node is None:
        return x in MARKED
    for _ in range(_DEPTH):
        if node is None or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
        if hasattr(node, "variable"):
            return node.variable in MARKED
    return False


class _Bucket:
    def __init__(self) -> None:
        self.terms: dict[int, tuple[Tensor, Tensor]] = {}
        """For each tensor, the gradient that is to be filled, and this rank's term."""
        self.bytes = 0


class _Buckets:
    """Those of one backward pass."""

    def __init__(self) -> None:
        self.open: dict[tuple[Layout, torch.dtype, torch.device], _Bucket] = {}
        self.flying: deque[tuple[Tensor, list[Tensor]]] = deque()
        self.totals: dict[int, Tensor] = {}

    def add(self, key: int, term: Tensor, layout: Layout) -> Tensor | None:
        """Only the first use of a tensor gets a gradient, which then takes the terms of all."""
        first = key not in self.totals
        total = self.totals[key] = torch.zeros_like(term) if first else self.totals[key]
        kind = layout, term.dtype, term.device
        bucket = self.open.setdefault(kind, _Bucket())
        if key in bucket.terms:
            term = term + bucket.terms[key][1]
        else:
            bucket.bytes += term.nbytes
        bucket.terms[key] = total, term
        if bucket.bytes >= BUCKET_BYTES:
            self._launch(kind)
        return total if first else None

    def finish(self) -> None:
        for kind in list(self.open):
            self._launch(kind)
        self._land(0)
        self.totals.clear()

    def _launch(self, kind: tuple[Layout, torch.dtype, torch.device]) -> None:
        totals, terms = zip(*self.open.pop(kind).terms.values(), strict=True)
        flat = torch.cat([term.reshape(-1) for term in terms])
        self.flying.append((move(flat, flat.shape, kind[0], kind[0].settled, wait=False), list(totals)))
        self._land(IN_FLIGHT)

    def _land(self, left: int) -> None:
        while len(self.flying) > left:
            flat, totals = self.flying.popleft()
            for total, part in zip(totals, arrived(flat).split([t.numel() for t in totals]), strict=True):
                total += part.view(total.shape)


_BY_TASK: WeakValueDictionary[int, _Buckets] = WeakValueDictionary()
"""The nodes keep these alive, so a backward that fails leaves nothing behind for the next."""


class _Use:
    def __init__(self, x: Tensor, layout: Layout, reduce: Callable[[Tensor], Tensor]) -> None:
        self.source, self.layout, self.reduce = x, layout, reduce
        self.buckets: _Buckets | None = None


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: _Use) -> Tensor:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        buckets, ctx.use.buckets = ctx.use.buckets, None
        if buckets is not None:
            buckets.finish()
        return grad, None


class _Launch(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: _Use) -> Tensor:
        ctx.use = use
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        use = ctx.use
        if torch.is_grad_enabled() or type(grad) is not Tensor:
            return use.reduce(grad), None
        use.buckets = _BY_TASK.setdefault(running_task(), _Buckets())
        return use.buckets.add(id(use.source), grad, use.layout), None


_wait, _launch = applier(_Wait), applier(_Launch)


def bucketed(x: Tensor, layout: Layout, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, whose gradient is made of terms as in `layout`. `reduce` sums one at once, differentiably."""
    use = _Use(x, layout, reduce)
    waiting = _wait(x, use)
    run_last(waiting.grad_fn)
    return _launch(waiting, use)  # type: ignore[no-any-return]
