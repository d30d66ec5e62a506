"""Keeps track of a deferred tensor and its views, which share one value, and get memory or become split together.

They start with a node and no memory. Once they have memory, they turn into ordinary tensors, unless a gradient is
involved: autograd's graph refers to the tensors as they are. Those then keep their class, and their ops are run on the
memory below autograd.

One rank may ask for the memory alone, say to log a value through NumPy. All ranks must take the same route in backward
all the same, so a value that needs a gradient keeps its node beside the memory, until a write that cannot be recorded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shardwise._cache import BoundedCache
from shardwise._dispatch.call import Geometry
from shardwise._dispatch.deferred.evaluation import edge_to, evaluate, evaluate_whole, with_history
from shardwise._dispatch.deferred.gradients import replace_history
from shardwise._dispatch.deferred.nodes import (
    ElementwiseNode,
    FillNode,
    MaterializedNode,
    RecordNode,
    SourceNode,
)
from shardwise._dispatch.deferred.ranges import Range
from shardwise._dispatch.deferred.views import ViewChain, reshaped
from shardwise._dispatch.deferred.warning import warn_if_computed_whole, with_origin
from shardwise._layout import Layout
from shardwise._layout.guessing import is_large
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor, make_alias_of, wrap
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import piece, redistributed, to_local, traced
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import dense_spec, order_of
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.dispatcher import (
    INTERCEPTED,
    DisableTorchFunction,
    intercept_plain_tensors,
    skipping_interception,
    tracking_versions,
)
from shardwise._torch.functions import in_function_forward
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import (
    is_held_by_torch,
    make_wrapper_subclass,
    set_geometry,
    set_throw_on_mutable_data_ptr,
    share_storage,
    storage_id,
    swap_tensor_impl,
)
from shardwise._torch.tracing import active_fake_mode

KEPT_PIECES = 2
"""A deferred tensor and its views keep so many of the pieces that have been computed of them."""

LIVE_DEFERRALS: set[int] = set()
"""Has an entry for each living `AliasGroup` and each open `deferring` context.

While it is empty, ops do not look for deferred tensors among their operands, and so pay nothing.
"""


class AliasGroup:
    """The state that a deferred tensor shares with all its views: their record, or their memory, or both.

    It implements the protocol `DeferredRecord`, which describes the methods that `Deferred` calls.
    """

    def __init__(self, node: RecordNode) -> None:
        self.geometry, self.device, self.is_inference = node.geometry, node.device, node.modes.inference
        self.is_traced = active_fake_mode() is not None
        self._reshaped: dict[ViewChain, Tensor] = {}
        """In a graph, the memory of the tensors whose shapes have been changed in place."""
        self.node: RecordNode | None = node
        self.stored: Tensor | None = None
        """The memory, once there is any, as a tensor of `geometry`."""
        self._tensors: WeakValueDictionary[int, Deferred] = WeakValueDictionary()
        self._pieces: BoundedCache[tuple[Any, ...], Tensor] = BoundedCache(KEPT_PIECES)
        """The latest pieces without a history, by view and layout.

        Every layer asks for the same piece of a rotary table.
        """
        node.is_held = True
        LIVE_DEFERRALS.add(id(self))

    def __del__(self, alive: set[int] = LIVE_DEFERRALS) -> None:
        alive.discard(id(self))
        self.set_node(None)

    def set_node(self, node: RecordNode | None) -> None:
        if self.node is not None:
            self.node.release()
        self.node = node
        self._pieces.clear()
        if node is not None:
            node.is_held = True

    def new_tensor(self, view: ViewChain, geometry: Geometry, base: Deferred | None = None) -> Deferred:
        x = self._wrapper(geometry)
        if base is not None:
            share_storage(x, base)
        vars(x).update(_record=self, _view=view)
        self._tensors[id(x)] = x
        return x

    def _wrapper(self, geometry: Geometry) -> Deferred:
        changes = torch.is_inference_mode_enabled() != self.is_inference
        with torch.inference_mode(self.is_inference) if changes else nullcontext():
            shape, stride, offset, dtype = geometry
            x: Deferred = make_wrapper_subclass(
                Deferred, shape, stride, offset, None, dtype, torch.strided, self.device, *INTERCEPTED
            )
        set_throw_on_mutable_data_ptr(x)
        return x

    @contextmanager
    def set_aside(self, x: Deferred) -> Iterator[None]:
        """Within this context, the object `x` stands for a dummy. It is then restored, whatever it has become."""
        other = self._wrapper(Geometry(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype))
        attributes = dict(vars(x))
        swap_tensor_impl(x, other)
        try:
            yield
        finally:
            swap_tensor_impl(x, other)
            x.__class__, x.__dict__, self._tensors[id(x)] = Deferred, attributes, x

    def node_of(self, x: Deferred) -> RecordNode:
        """Return the node for the value that `x` has now, with its history."""
        if self.node is None:
            return SourceNode(self.view_of_memory(x), edge_to(x) if x.requires_grad else None, True)
        node: RecordNode = x._view.node(self.node)
        if self.stored is not None:
            node = ElementwiseNode(with_history, [MaterializedNode(self.view_of_memory(x), None), node])
            node.depth -= 1
        if x.requires_grad and not node.needs_grad:  # its history is that of a Function, which has returned it
            node = ElementwiseNode(Tensor.detach, [node])
            node.edge, node.needs_grad = edge_to(x), True
        return node if x.requires_grad or not node.needs_grad else ElementwiseNode(Tensor.detach, [node], False)

    def is_heavy(self, x: Deferred) -> bool:
        """Return whether `x` has no memory yet, and computing it whole would make a large tensor."""
        return self.stored is None and self.node is not None and x._view.node(self.node).is_heavy

    def piece(self, x: Deferred, value: Layout, grad: Layout | None) -> Tensor:
        tracks = grad is not None and x.requires_grad and torch.is_grad_enabled()
        if tracks or self.is_traced or self.stored is not None or not value.splits or active_fake_mode():
            return self._piece(x, value, grad, tracks)
        key = x.shape, x.stride(), x.storage_offset(), value, torch.is_inference_mode_enabled()
        kept = self._pieces.get(key)
        return self._pieces.store(key, self._piece(x, value, None, False)) if kept is None else kept

    def _piece(self, x: Deferred, value: Layout, grad: Layout | None, tracks: bool) -> Tensor:
        axes = value.split_axes | {axis for axis, _ in (grad.partials if grad and tracks else ())}
        if self.node is not None and self.stored is None:
            warn_if_computed_whole(x._view.node(self.node), value)
        if self.node is None or not axes or value.partials:
            found = redistributed(x, value.reduced) if self.node and value.splits else self.value(x)
            return piece(found, value) if grad is None else to_local(found, value, grad)
        shape: list[int] = []
        box: list[Range] = []
        for dim, size in enumerate(x.shape):
            for split in value.on(dim):
                start = split.start(value.mesh)
                shape += [split.outer] * split.strided + [split.total]
                box += [None] * split.strided + [(start, start + split.size(value.mesh))]
            if not value.on(dim):
                shape, box = [*shape, size], [*box, None]
        with without_recording():
            node = self.node_of(x) if len(shape) == x.ndim else reshaped(self.node_of(x), shape)
            local = evaluate(node, tuple(box), value.mesh.whole.summed_over(axes) if tracks else None)
            return local if len(shape) == x.ndim else local.reshape(value.local_shape(x.shape))

    def values_of(self, x: Deferred) -> Tensor:
        """Return all values of `x`, outside autograd. They must only be read."""
        if self.stored is not None or self.node is None:
            return self.view_of_memory(x)
        return evaluate_whole(x._view.node(self.node))

    def value(self, x: Deferred) -> Tensor:
        with without_recording():
            return _as_history_of(x, self.values_of(x))

    def view_of_memory(self, x: Deferred) -> Tensor:
        """Give the group its memory if it has none yet, and return the view of it that `x` is, outside autograd."""
        with without_recording(), tracking_versions():
            if self.stored is None:
                self.stored = self._computed()
                storage_state(self.stored).was_deferred = True
            if x._view in self._reshaped:
                return self._reshaped[x._view].detach()
            if self.is_traced:  # a graph cannot write through `as_strided`
                return _view_of(self.stored.detach(), x._view)
            return self.stored.detach().as_strided(x.shape, x.stride(), x.storage_offset())

    def _computed(self) -> Tensor:
        assert self.node is not None
        node, value = self.node, evaluate(self.node, (None,) * len(self.geometry.shape))
        shape, stride, _, dtype = self.geometry
        is_own = not (node.is_view or node.kept or value.storage_offset()) and value.stride() == tuple(stride)
        if not node.needs_grad:
            self.set_node(None)
        if is_own and value.is_inference() == self.is_inference:
            return value.detach()
        with torch.inference_mode(self.is_inference):
            return torch.empty_strided(shape, stride, dtype=dtype, device=self.device).copy_(value)

    def write(self, x: Deferred, value: RecordNode) -> None:
        """Record that `x` has `value` from now on. If the group has memory, that is written at once."""
        assert self.node is not None
        if self.stored is not None:
            self.view_of_memory(x).copy_(evaluate_whole(value))
        self.set_node(x._view.written(self.node, value))

    def drop_record(self, x: Deferred) -> Tensor:
        """Return `view_of_memory(x)` for an op that may write to it, and forget the record, which would be outdated."""
        view = self.view_of_memory(x)
        self.set_node(None)
        return view

    def require_no_tracked_views(self, x: Deferred, op: object) -> None:
        """Refuse to change the shape of `x` in place if it has aliases that need a gradient.

        Autograd replays the views of a subclass, which goes wrong once one of them or their base changes shape.
        """
        if x.requires_grad and sum(other.requires_grad for other in self._tensors.values()) > 1:
            raise refusal(
                f"Inside a split model, {op} cannot change the shape of a large tensor {tuple(x.shape)} that needs a "
                "gradient, and that is a view or has views. Use the op that returns a new tensor."
            )

    def update_geometry(self, x: Deferred, view: Tensor) -> None:
        """Bring `x` up to date after an op has written to `view`, its memory, and perhaps reshaped or replaced that."""
        assert self.stored is not None
        is_moved = storage_id(view) != storage_id(self.stored)
        if is_moved or (x.shape, x.stride(), x.storage_offset()) != (view.shape, view.stride(), view.storage_offset()):
            geometry = Geometry(tuple(view.shape), view.stride(), int(view.storage_offset()), view.dtype)
            set_geometry(x, self._wrapper(geometry))
            if self.is_traced:
                self._reshaped[x._view] = view
            if is_moved:
                self._tensors.pop(id(x), None)
                other = AliasGroup(FillNode(geometry, self.device, None))
                other.set_node(None)
                other.stored, other._tensors[id(x)] = view, x
                vars(x).update(_record=other, _view=ViewChain())

    def memory(self, x: Deferred, for_address: bool = False) -> Tensor:
        # A Function may write to the memory, and make that a part of its own history.
        view = self.drop_record(x) if in_function_forward() else self.view_of_memory(x)
        if for_address:
            storage_state(view).is_address_exposed = True
        self.make_all_ordinary()
        return _as_history_of(x, view) if type(x) is Deferred else x

    def make_leaf(self, x: Deferred) -> None:
        self.view_of_memory(x)
        self.make_all_ordinary()

    def make_ordinary(self, x: Deferred) -> None:
        view = self.drop_record(x)
        self.make_all_ordinary()
        if type(x) is Deferred:
            self._swap(x, _as_history_of(x, view))

    def make_all_ordinary(self) -> None:
        if self.stored is None or in_function_forward() or self.is_traced:
            return
        tensors = list(self._tensors.values())
        bases = [id(x._base) for x in tensors]
        # An op that is running on one of them, or a graph that has saved it, would go on with the deferred tensor.
        if any(x.requires_grad or is_held_by_torch(x, bases.count(id(x))) for x in tensors):
            return
        self.set_node(None)
        base = self.stored
        with without_recording(), torch.inference_mode(self.is_inference), torch.enable_grad():
            for x in sorted(tensors, key=lambda x: x._view.depth):
                is_base, view = not x._view.depth, base.as_strided(x.shape, x.stride(), x.storage_offset())
                self._swap(x, view if x._view.tracks and not is_base else view.detach())
                base = x if is_base else base

    def _swap(self, x: Deferred, other: Tensor) -> None:
        """Turn the object `x` into the ordinary tensor `other`.

        Never call this from inside an op, since C++ may have borrowed the tensor that `x` has stood for.
        """
        self._tensors.pop(id(x), None)
        swap_tensor_impl(x, other)
        vars(other).update({name: vars(x).pop(name) for name in ("_record", "_view")})
        x.__class__, other.__class__ = Tensor, Deferred  # type: ignore[assignment]

    def make_split(self, layout: Layout) -> None:
        """Turn each tensor of the group into a ShardTensor, in place.

        Both classes wrap the same kind of tensor, so autograd goes on.
        """
        assert self.node is not None
        tensors = sorted(self._tensors.values(), key=lambda x: x._view.depth)
        if tensors[0]._view.depth:  # only aliases without a gradient can outlive their base
            tensors.insert(0, self.new_tensor(ViewChain(), self.geometry))
        base: Any = tensors[0]
        with torch.inference_mode(self.is_inference), torch.enable_grad():
            if type(self.node) is FillNode and not base.requires_grad:  # a piece that is made anew needs no copy
                spec = dense_spec(base.shape, order_of(base.shape, base.stride()), base.dtype, layout, traced(base))
                with without_recording():
                    local = self.node.plan(tuple((0, n) for n in layout.local_shape(base.shape))).run()
                value = wrap(spec.conform(local), spec)
            else:
                value = redistributed(base, layout)
            self.set_node(None)
            self._tensors.clear()
            views = [vars(x).pop("_view") for x in tensors]
            for x, view in zip(tensors, views, strict=True):
                del vars(x)["_record"]
                with torch.no_grad():
                    split = _view_of(base, view) if view.depth else value
                    x.__class__ = ShardTensor  # type: ignore[assignment]
                    make_alias_of(x, split)  # type: ignore[arg-type]
            if base.requires_grad:
                replace_history(base, value)

    def watch_gradient(self, x: Deferred, use: str | None) -> None:
        node = x._view.node(self.node) if self.node is not None and x.requires_grad else None
        if node is None or not node.needs_grad or node.edge is not None:
            return
        if all(grad is None for grad in node.kept):
            node.edge = edge_to(x)
        elif use:
            raise refusal(
                f"{use} asks for the gradient of a plain tensor of shape {tuple(x.shape)} that a split model has "
                "computed. The tensor has already met a split one, for which each rank computed only its own rows, so "
                "no rank will have that gradient whole. Call retain_grad() on the tensor as soon as it is made."
            )


def _view_of(base: Tensor, view: ViewChain) -> Tensor:
    """Apply the steps of `view` to the real tensor `base`."""
    if view.parent is None or view.step is None:
        return base
    return view.step.op(_view_of(base, view.parent), *view.step.args[1:], **view.step.kwargs)


def _as_history_of(x: Tensor, value: Tensor) -> Tensor:
    """Return `value`, with a gradient that goes to `x` if that needs one."""
    if not x.requires_grad:
        return value
    with torch.inference_mode(False), torch.enable_grad():
        return with_history(value, x)


@contextmanager
def without_recording() -> Iterator[None]:
    """Within this context, ops run at once and are not recorded.

    Nor does a checkpoint in a graph see them. Its second run gets the first run's views, and so would make other calls.
    """
    with (
        skipping_interception(),
        DisableTorchFunction(),
        outside_checkpoints() if active_fake_mode() else nullcontext(),
    ):
        yield


def new_deferred(node: RecordNode) -> Deferred:
    return AliasGroup(node).new_tensor(ViewChain(), node.geometry)


def nodes_of(tensors: Sequence[Tensor], tracks: bool) -> list[RecordNode]:
    """Return the node for each operand of a call that is being recorded. A real tensor becomes a source."""

    def source(x: Tensor) -> RecordNode:
        # Gradient buckets know a weight by the tensor itself.
        edge = (x if x.is_leaf else edge_to(x)) if tracks and x.requires_grad else None
        return SourceNode(x, edge, is_or_was_deferred(x))

    return [aliases_of(x).node_of(x) if type(x) is Deferred else with_origin(source(x), x) for x in tensors]


def record_of(x: Tensor) -> RecordNode | None:
    """Return the node that gives the values of `x`, or None if those are in memory."""
    aliases = aliases_of(x) if type(x) is Deferred else None
    return vars(x)["_view"].node(aliases.node) if aliases and aliases.node and aliases.stored is None else None


def is_or_was_deferred(x: Tensor) -> bool:
    """Return whether `x` started as a deferred tensor. All ranks agree, even if only one has given it memory."""
    return type(x) is Deferred or (type(x) is Tensor and storage_state(x).was_deferred)


def is_heavy_on_all_ranks(x: Tensor) -> bool:
    """Return `AliasGroup.is_heavy` in a form that does not depend on which ranks have given `x` memory.

    An op with a gradient needs this, since it must take the same route on all ranks.
    """
    if type(x) is Deferred and x.requires_grad and (root := aliases_of(x).node) and root.needs_grad:
        return x._view.node(root).is_heavy
    return is_large(x.shape, x.itemsize) and is_or_was_deferred(x)


def aliases_of(x: Tensor) -> AliasGroup:
    return vars(x)["_record"]


@contextmanager
def deferring(function: str | None) -> Iterator[None]:
    """Within this context, ops on plain tensors are deferred if their results are large.

    `function` is the name of what the model has called, and None turns deferring off.
    """
    before, token = SCOPE.deferring, object()
    SCOPE.deferring = function
    LIVE_DEFERRALS.add(id(token))
    intercept_plain_tensors(function is not None)
    try:
        yield
    finally:
        intercept_plain_tensors(before is not None)
        LIVE_DEFERRALS.discard(id(token))
        SCOPE.deferring = before
