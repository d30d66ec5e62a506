"""The two autograd nodes that each use of a weight passes, so that its gradient goes through a bucket.

In backward the inner one puts the gradient into a bucket, and hands on the tensor that will hold the sum. The outer
one is torch's own node of an alias, which does nothing, but is held back until its deadline (`deadlines.py`).

One node for many weights would be cheaper still. But backward would then reach the weights that a step has not used:
it would call their hooks, and DDP would count them twice under a reentrant checkpoint.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.buffers import without_lazy_signs
from shardwise._layout import Layout
from shardwise._tensor.weight_grads import buckets, fsdp
from shardwise._tensor.weight_grads.accumulation import (
    NO_SYNC_BLOCKS,
    UNSENT,
    GradRanks,
    joins_unsent,
    keeps_unsent,
    ranks_of,
    with_unsent,
)
from shardwise._tensor.weight_grads.buckets import PASSES, PassBuckets
from shardwise._tensor.weight_grads.fsdp import FSDP_WEIGHTS
from shardwise._torch.autograd import (
    GradObservers,
    current_graph_task_id,
    leaf_of_cast,
    queue_callback,
    store_grad,
    stored_grad,
)
from shardwise._torch.dispatcher import keep_as_long_as_casts
from shardwise._torch.functions import make_apply
from shardwise._torch.tensors import is_kept_gradient, is_shared_gradient
from shardwise._torch.tracing import untraced_detach


class _Casts(dict[tuple[int, int, torch.dtype | None], Any]):
    """The last cast of each weight, by its id, its version and the dtype. The cast keeps the weight and its id alive.

    Under autocast, the uses of a weight share one cast, as they do in one process. Autocast's own cache takes only
    leaves, and what an op gets of a synced weight has passed two nodes, so the inner node makes the cast. Only its
    memory is shared: each use keeps its nodes, so the order of backward does not depend on what a rank has found here.

    A matrix's cast is referred to weakly, so that a checkpoint frees it. No op saves a bias's, which must be kept here.
    """


class _Region(threading.local):
    """A weak reference to the casts of the `torch.autocast` block that this thread is in."""

    def __init__(self) -> None:
        self.casts: Callable[[], _Casts | None] = lambda: None


_REGION = _Region()


def _casts_of_region(weight: Tensor) -> _Casts:
    """The casts of the outermost `torch.autocast` block.

    They end with that block, since a write to a weight need not change its version.
    """
    if not torch.is_autocast_cache_enabled():
        return _Casts()
    if (casts := _REGION.casts()) is None:
        casts = _Casts()
        keep_as_long_as_casts(casts, weight)
        _REGION.casts = ref(casts)
    return casts


def _forget_casts() -> None:
    """Drop the casts when a backward pass starts inside autocast, since an optimizer's step follows."""
    if casts := _REGION.casts():
        casts.clear()


class _Use(Function):
    """The inner node of a use of a weight. Backward puts this rank's part of the gradient in a bucket, or keeps it.

    `bucketed` stores what backward needs as `ctx.use`. That is a bare tuple, since a named one would cost a Python call
    for each use.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach() if type(x) is Tensor else untraced_detach(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        uses, layout, deadline, sum_now, kind, outer_node, weight, is_cast, observed = ctx.use
        unused = object()  # a baseline for the reference count of `grad`
        if grad.is_sparse:
            grad = grad.to_dense()
        if torch.is_grad_enabled():
            return sum_now(grad.float() if is_cast else grad, layout)
        if type(grad) is not Tensor or grad.is_conj() or grad.is_neg():
            # The gradient is split if a whole local tensor went on to meet split ones.
            grad = without_lazy_signs(grad.full_tensor() if hasattr(grad, "placements") else grad)  # type: ignore[attr-defined]
            grad = grad.clone() if kind is PassBuckets else grad
        # As in `x + weight`, where a hook on `x` may yet write to the gradient, or a hook on the sum may have kept it.
        elif not is_cast and (
            is_shared_gradient(grad)
            or (grad.nbytes * buckets.ALONE > buckets.BUCKET_BYTES and is_kept_gradient(grad, unused))
        ):
            grad = grad.clone()
        task = current_graph_task_id()
        if (running := PASSES.get(task)) is None:
            running = PASSES[task] = kind()
            queue_callback(running.wait)
            _forget_casts()
        if is_cast and id(uses) not in running.unfinished:  # otherwise the sum with the earlier parts widens it
            grad = grad.float()
        part = running.merged(uses, grad) if len(uses) > 1 or running.unfinished else grad
        if part is None:
            return None
        if (NO_SYNC_BLOCKS or UNSENT or FSDP_WEIGHTS) and kind is PassBuckets:
            ranks = ranks_of(layout)
            if observed is not None:  # the op got a cast of the weight
                if not observed and accumulates_cast_gradient(weight, part, ranks):
                    return None
            elif keeps_local(weight, ranks):
                return _accumulated(weight, part, ranks.size)
            elif FSDP_WEIGHTS and fsdp.joins_held(weight, part, ranks):
                return None
            else:
                part = with_unsent(weight, part, ranks)
        return running.add(part, layout, deadline, outer_node, weight)


class _CastUse(Function):
    """A use of a float32 weight by an op that autocast runs in `dtype`. `earlier` may give a cast of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, earlier: Callable[[], Tensor | None] | None) -> Tensor:
        cast = earlier and earlier()
        return x.to(dtype) if cast is None else cast.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Use.backward(ctx, grad), None, None


_use, _cast_use = make_apply(_Use, direct=True), make_apply(_CastUse, direct=True)


def _accumulated(weight: Any, part: Tensor, factor: int) -> Tensor | None:
    """Add `factor * part` to the weight's gradient with one kernel, or return it for autograd to do so."""
    grad = stored_grad(weight)
    if grad is None or grad.is_sparse:
        return part * factor
    grad.add_(part, alpha=factor)
    return None


def bucketed(
    x: Tensor,
    layout: Layout,
    deadline: int,
    sum_now: Callable[[Tensor, Layout], Tensor],
    kind: type[PassBuckets] = PassBuckets,
    cast: torch.dtype | None = None,
) -> Tensor:
    """An alias of `x` for one use, whose gradient is summed in a bucket by `deadline`.

    `layout` says which ranks hold parts of that gradient. `sum_now` sums one at once and differentiably, for
    `create_graph=True`. `cast` is the dtype that autocast is about to give `x`, and a float32 weight comes back in it.
    """
    alias: Any = x[...]
    # Uses are merged by autograd edge. The tensor will not do, since a write gives it another history.
    outer_node = alias.grad_fn
    source, output = outer_node.next_functions[0]
    uses = source.metadata.setdefault((output, layout), set())
    is_input = x.is_leaf if kind is PassBuckets else not source.next_functions
    if is_cast := cast is not None and is_input and x.dtype is torch.float32:
        casts, key = _casts_of_region(x), (id(x), x._version, cast)
        used = _cast_use(alias, cast, casts.get(key))
        casts[key] = weakref.ref(used) if x.ndim > 1 else lambda: used
    else:
        used = _use(alias)
    node, weight = used.grad_fn, x if is_input else leaf_of_cast(x)
    observed = None if is_input or weight is None or kind is not PassBuckets else GradObservers(x)
    node.use = uses, layout, deadline, sum_now, kind, outer_node, weight, is_cast, observed
    uses.add(weakref.ref(node, uses.discard))
    return used


def keeps_local(weight: Any, ranks: GradRanks) -> bool:
    """Whether this rank's part of a gradient stays here, for `no_sync` or for FSDP2 to reduce.

    If so, the caller hands on `ranks.size` times that part.
    """
    return bool(
        (fsdp.FSDP_WEIGHTS and fsdp.holds(weight, ranks))
        or ((NO_SYNC_BLOCKS or UNSENT) and keeps_unsent(weight, ranks))
    )


def accumulates_cast_gradient(weight: Any, part: Tensor, ranks: GradRanks) -> bool:
    """Try to add `part`, which belongs to a cast of `weight`, to the weight's own gradient.

    The result says whether it was added. Autograd would take it there in the cast's dtype. In that, a multiple may
    overflow, and what earlier passes have accumulated would be rounded.
    """
    if not (keeps_local(weight, ranks) or joins_unsent(weight, ranks)):
        return fsdp.joins_held(weight, part, ranks)
    grad = stored_grad(weight)
    if grad is not None and not grad.is_sparse:
        grad.add_(part, alpha=ranks.size)
    else:
        total = torch.empty_like(weight, dtype=weight.grad_dtype).copy_(part).mul_(ranks.size)
        store_grad(weight, total if grad is None else total.add_(grad))
    return True
