"""Puts back the training state that a planned step changes.

A step may close over anything, and drops gradients before any op shows whose they are. So this finds all modules,
optimizers, schedulers, gradient scalers and leaves of the process, and the deferred and split tensors that a model may
have cached.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardwise._cache import BoundedCache
from shardwise._dispatch.deferred.aliases import AliasGroup, aliases_of
from shardwise._dispatch.deferred.nodes import RecordNode
from shardwise._dispatch.deferred.views import ViewChain
from shardwise._layout import MeshInfo
from shardwise._layout.arranging import also_over
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.spec import dense_spec
from shardwise._tools.caches import Caches
from shardwise._tools.dry_run import dataless_like
from shardwise._torch.dispatcher import DisableTorchFunctionSubclass
from shardwise._torch.tensors import swap_contents, swap_tensor_impl

_HOLDERS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, AliasGroup, RecordNode, ViewChain)
_PLAIN = (Tensor, nn.Parameter, nn.UninitializedParameter, nn.UninitializedBuffer)
_DEPTH = 3
"""This many levels lead from an optimizer to its `state`, and on to that of one parameter."""


class Snapshot:
    """A shallow copy of the process's training state."""

    def __init__(self) -> None:
        kinds = (*_HOLDERS, Tensor)
        objects = gc.get_objects()
        self.caches = Caches(objects)
        found = [thing for thing in objects if issubclass(type(thing), kinds)]
        del objects
        holders = [thing for thing in found if not isinstance(thing, Tensor)]
        self.modules = [holder for holder in holders if isinstance(holder, nn.Module) and vars(holder)]
        self.optimizers = [holder for holder in holders if isinstance(holder, Optimizer)]
        self._contents = [(box, box.copy()) for holder in holders for box in _boxes(vars(holder), _DEPTH)]
        held = {id(x) for _, old in self._contents for x in _values(old) if type(x) in _PLAIN}
        with DisableTorchFunctionSubclass():
            tensors = [x for x in found if type(x) in _PLAIN and _is_leaf(x) and (x.requires_grad or id(x) in held)]
            tensors = [x for x in tensors if x.layout is torch.strided and not x.is_nested]
            self._leaves = [(x, x.data, x.grad, x.requires_grad) for x in tensors]
            self._meta = [x for x in tensors if x.is_meta and not nn.parameter.is_lazy(x)]
        self._deferred = [x for x in found if type(x) is Deferred and not x.requires_grad]
        self._with_rows = [holder for holder in holders if isinstance(holder, RecordNode) and not holder.keeps_whole]
        """These nodes may have kept the rows of this real rank, which a simulated one would not have."""
        self._split = [x for x in found if type(x) is ShardTensor and not (x.requires_grad or x._spec.traced)]
        self._classes = [(thing, type(thing)) for thing in chain(holders, tensors)]  # a lazy one changes its class

    @contextmanager
    def restoring(self, device: torch.device, mesh: MeshInfo) -> Iterator[None]:
        """Restore the state after the block. Within it, meta weights and buffers are dataless ones on `device`."""
        swapped = [(x, dataless_like(x.detach(), device).requires_grad_(x.requires_grad)) for x in self._meta]
        for pair in swapped:
            swap_contents(*pair)
        try:
            with ExitStack() as stack:
                for x in self._deferred:
                    stack.enter_context(aliases_of(x).set_aside(x))
                for split in self._split:
                    stack.enter_context(_split_over(mesh, split, device))
                for node in self._with_rows:
                    node.kept.clear()
                yield
        finally:
            for pair in swapped:
                swap_contents(*pair)
            self._restore()

    def _restore(self) -> None:
        for box, old in self._contents:
            if len(box) != len(old) or any(a is not b for a, b in zip(_values(box), _values(old))):
                box.clear()
                box.update(old) if isinstance(box, dict) else box.extend(old)
        with DisableTorchFunctionSubclass():
            for x, data, grad, requires_grad in self._leaves:
                if x.untyped_storage() is not data.untyped_storage():
                    x.data = data
                if _is_leaf(x) and x.grad is not grad:
                    x.grad = grad
                if _is_leaf(x) and x.requires_grad != requires_grad:
                    x.requires_grad = requires_grad
        for thing, kind in self._classes:
            if type(thing) is not kind:
                thing.__class__ = kind


@contextmanager
def _split_over(mesh: MeshInfo, x: ShardTensor, device: torch.device) -> Iterator[None]:
    """Within the block, turn `x`, whose pieces are on real ranks, into a dataless tensor that is split over `mesh`."""
    old, layout = x._spec.layout, mesh.whole
    if old.mesh.shape == mesh.shape:
        layout = layout.with_splits(old.splits)
    elif dims := old.split_dims:
        for axis in mesh.axes:
            dim = dims[min(axis, len(dims) - 1)]
            layout = also_over(layout, dim, x.shape[dim], [axis])
    piece = dataless_like(torch.empty(layout.local_shape(x.shape), dtype=x.dtype, device="meta"), device)
    other, attributes = wrap(piece, dense_spec(x.shape, None, x.dtype, layout, False)), vars(x)
    swap_tensor_impl(x, other)
    x.__dict__ = vars(other)
    try:
        yield
    finally:
        swap_tensor_impl(x, other)
        x.__dict__ = attributes


def _is_leaf(x: Tensor) -> bool:
    """Whether `x` is known to be a leaf.

    Torch refuses to say for some views whose base has changed, such as the chunks of a weight after an update.
    """
    try:
        return x.is_leaf
    except RuntimeError:
        return False


def _values(box: Any) -> Any:
    return box.values() if isinstance(box, dict) else box


def _boxes(box: Any, depth: int) -> Iterator[Any]:
    """Yield `box` and the standard dicts and lists and the bounded caches within it, down to `depth` levels."""
    if not (depth and isinstance(box, dict | list)):
        return
    if type(box) is BoundedCache or type(box).__module__ in ("builtins", "collections"):
        yield box
        for item in list(_values(box)):
            yield from _boxes(item, depth - 1)
