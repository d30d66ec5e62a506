"""The gradients of marked parameters are summed over ranks in buckets, while backward goes on.

A use of such a parameter passes two nodes. In backward the inner one puts the gradient into a bucket, and hands
on a tensor that is yet to be filled. The outer one runs when no other node can, and waits for all buckets.
That is too late for per-layer FSDP2, so only parameters that `sync` has marked, and FSDP2 does not own, go this way.
"""

from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._comm.move import move
from shardwise._comm.pending import arrived
from shardwise._layout import Layout
from shardwise._torch.dispatcher import applier
from shardwise._torch.distributed import fsdp_stand_ins
from shardwise._torch.nodes import run_last, running_task, will_run

BUCKET_BYTES = 1 << 22
IN_FLIGHT = 2
"""More buckets than this wait for the oldest, which bounds their memory."""

MARKED = WeakTensorKeyDictionary()
"""For each parameter that `sync` has seen, whether its gradient may come late. None until its first use."""
_USES = WeakTensorKeyDictionary()
"""The inner nodes of each tensor that some graph still has."""
_DEPTH = 4
"""How many casts and views may lie between a parameter and its use."""


def is_marked(x: Tensor) -> bool:
    node: Any = x.grad_fn
    if node is None:
        return _may_be_late(x)
    for _ in range(_DEPTH):
        if node is None or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
        if hasattr(node, "variable"):
            return _may_be_late(node.variable)
    return False


def _may_be_late(parameter: Tensor) -> bool:
    if MARKED.get(parameter, False) is None:
        # A module that was unsharded during `sync` showed it the plain tensors whose gradients FSDP2 reads early.
        early = fsdp_stand_ins()
        MARKED.update({x: id(x) not in early for x in list(MARKED)})
    return bool(MARKED.get(parameter))


class _Buckets:
    """Those of one backward pass."""

    def __init__(self) -> None:
        self.open: dict[tuple[Layout, torch.dtype, torch.device], list[Tensor]] = {}
        self.flying: deque[tuple[Tensor, list[Tensor]]] = deque()
        self.unfinished: dict[tuple[int, Layout], tuple[Tensor, int]] = {}
        """For a tensor with several uses: this rank's terms so far, and how many are yet to come."""

    def add(self, use: "_Use", term: Tensor) -> Tensor | None:
        """The last use of a tensor gets the gradient of all, so that it travels once."""
        key = id(use.source), use.layout
        if key in self.unfinished:
            total, left = self.unfinished.pop(key)
            total += term
        else:
            total = term.clone()
            left = sum(will_run(node) for node in _USES[use.source] if node.use.layout == use.layout)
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
        _USES.setdefault(use.source, WeakSet()).add(ctx)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        use = ctx.use
        if torch.is_grad_enabled():
            return use.reduce(grad), None
        use.buckets = _BY_TASK.setdefault(running_task(), _Buckets())
        # The gradient is split if a whole local tensor went on to meet split ones.
        return use.buckets.add(use, grad.full_tensor() if hasattr(grad, "placements") else grad), None  # type: ignore[attr-defined]


_wait, _launch = applier(_Wait), applier(_Launch)


def bucketed(x: Tensor, layout: Layout, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, whose gradient is made of terms as in `layout`. `reduce` sums one at once, differentiably."""
    use = _Use(x, layout, reduce)
    waiting = _wait(x, use)
    run_last(waiting.grad_fn)
    return _launch(waiting, use)  # type: ignore[no-any-return]
