"""The two autograd nodes that each use of a weight passes, so that its gradient goes through a bucket.

In backward the inner one puts the gradient into a bucket, and hands on a tensor that is yet to be filled. The outer one
is torch's own node of an alias, which does nothing, but is held back until its deadline (`deadlines.py`).

One node for many weights would be cheaper still. But backward would then reach the weights that a step has not used:
it would call their hooks, and DDP would count them twice under a reentrant checkpoint.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.buffers import without_lazy_signs
from shardwise._compat.aliasing import is_shared
from shardwise._compat.dispatcher import applier, detached
from shardwise._compat.engine import when_backward_ends
from shardwise._compat.nodes import running_task
from shardwise._sharding import Layout
from shardwise._tensor.accumulation import BLOCKS, UNSENT, Ranks, keeps, with_unsent
from shardwise._tensor.buckets import PASSES, Pass
from shardwise._tensor.grad_reads import stored_grad


class _Launch(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, use: tuple[set[Any], Layout, int, Any, type[Pass], Any]) -> Tensor:
        ctx.use = use
        use[0].add(weakref.ref(ctx, use[0].discard))
        return x.detach() if use[4] is Pass else detached(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        uses, layout, deadline, sum_now, kind, weight = ctx.use
        if grad.is_sparse:
            grad = grad.to_dense()
        if torch.is_grad_enabled():
            return sum_now(grad, layout), None
        if type(grad) is not Tensor or grad.is_conj() or grad.is_neg():
            # The gradient is split if a whole local tensor went on to meet split ones.
            grad = without_lazy_signs(grad.full_tensor() if hasattr(grad, "placements") else grad)  # type: ignore[attr-defined]
        if kind is Pass and is_shared(grad):  # as in `x + weight`, where a hook on `x` may yet write to it
            grad = grad.clone()
        task = running_task()
        if (running := PASSES.get(task)) is None:
            running = PASSES[task] = kind()
            when_backward_ends(running.land)
        part = running.merged(uses, grad) if len(uses) > 1 or running.unfinished else grad
        if part is None:
            return None, None
        if (BLOCKS or UNSENT) and kind is Pass:
            ranks = Ranks.along(layout.mesh, tuple(a for a, _ in layout.partials))
            if keeps(weight, ranks):
                return _accumulated(weight, part, ranks.size), None
            part = with_unsent(weight, part, ranks)
        return running.add(part, layout, deadline, ctx.next_functions[0][0], weight), None


_launch = applier(_Launch, direct=True)


def _accumulated(weight: Any, part: Tensor, factor: int) -> Tensor | None:
    """Add `factor * part` to the weight's gradient with one kernel, or return it for autograd to do so."""
    grad = stored_grad(weight)
    if grad is None or grad.is_sparse:
        return part * factor
    grad.add_(part, alpha=factor)
    return None


def bucketed(
    x: Tensor, layout: Layout, deadline: int, sum_now: Callable[[Tensor, Layout], Tensor], kind: type[Pass] = Pass
) -> Tensor:
    """`x`, whose gradient is made of terms as in `layout`. `sum_now` sums one at once, differentiably."""
    alias: Any = x[...]
    # Uses are merged by autograd edge. The tensor will not do, since a write gives it another history.
    source, output = alias.grad_fn.next_functions[0]
    uses = source.metadata.setdefault((output, layout), set())
    return _launch(alias, (uses, layout, deadline, sum_now, kind, None if source.next_functions else x))  # type: ignore[no-any-return]
