"""The two differentiable conversions between a ShardTensor and local tensors. Each is the other's backward.

An op describes its local work by two layouts. `value` says how the local tensors make up the whole one, and `grad` how
their gradients make up its gradient. The two differ in two cases:

- A rank holds a copy, such as a weight, and uses it for its own part of the work. Its gradient is then a partial sum.
- A rank holds a partial sum. Its gradient is then a copy of the whole gradient.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, dtype, is_grad_enabled
from torch.autograd import Function
from torch.nn import Parameter

from shardwise._collectives.move import move
from shardwise._comm.async_tensor import AsyncTensor, waited
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.groups import FACTORED, with_keeps_split
from shardwise._comm.observers import ACTIVITY, OBSERVERS
from shardwise._comm.submeshes import spanning_mesh, translate_layout
from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._layout.layout import only_cuts
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor, bare_wrapper, wrap
from shardwise._tensor.deferred import Deferred, as_ordinary
from shardwise._tensor.spec import Spec, dense_spec, order_of
from shardwise._tensor.subclasses import strip_subclass
from shardwise._tensor.weight_grads import buckets
from shardwise._tensor.weight_grads.deadlines import END_OF_BACKWARD, deadline_of
from shardwise._tensor.weight_grads.graph_buckets import traced_buckets_for
from shardwise._tensor.weight_grads.uses import bucketed
from shardwise._torch.autograd import has_grad_observers
from shardwise._torch.functions import make_apply, node_type
from shardwise._torch.tracing import is_traced, untraced_detach
from shardwise._torch.transforms import (
    are_functorch_transforms_active,
    is_transformed,
    temporarily_clear_interpreter_stack,
)

_PLAIN = Tensor, Parameter


def to_local(x: Tensor, value: Layout, grad: Layout, cast: dtype | None = None) -> Tensor:
    """This rank's piece of `x` in the layout `value`, differentiably. `x` may be plain, or have any layout.

    `cast` is the dtype to which autocast is about to cast the piece. A weight may come back in it already.
    """
    if are_functorch_transforms_active():
        return _as_constant(to_local, x, value, grad)
    stays = type(x) is ShardTensor and x._spec.layout is value
    if not stays and type(x) is Deferred:
        return x._record.piece(x, value, grad)
    if x.requires_grad and is_grad_enabled():
        if stays and grad is value:
            return to_local_tracked(x, None)
        if grad.partials and not (value.splits or value.partials):
            if type(x) in _PLAIN and (deadline := deadline_of(x)):
                return bucketed(x, grad, deadline, _summed_now, buckets.PassBuckets, cast)
            if type(x) is not ShardTensor and is_traced(x) and (kind := traced_buckets_for(x)):
                return bucketed(x, grad, END_OF_BACKWARD, _summed_now, kind)
        elif type(x) in _PLAIN and _is_cut_weight(x, value, grad) and (deadline := deadline_of(x)):
            return _piece_of_weight(x, grad, deadline)
        return to_local_tracked(x, (value, grad, True))
    return x._local if stays else piece(x, value)  # type: ignore[attr-defined]


def _is_cut_weight(x: Tensor, value: Layout, grad: Layout) -> bool:
    """Whether `x` is a weight of which each rank reads one box, as of a table of positions, and fits into a bucket.

    Summing the boxes there sends more than gathering them would, but backward does not wait for it.
    """
    return (
        0 < len(value.splits) == len(set(value.split_dims))
        and not (value.partials or any(split.strided for split in value.splits) or value.mesh in FACTORED)
        and grad.splits == value.splits
        and is_weight(x)
        and x.nbytes * buckets.ALONE <= buckets.BUCKET_BYTES
        and not takes_split_gradient(x, value)
    )


def _piece_of_weight(x: Tensor, grad: Layout, deadline: int) -> Tensor:
    """This rank's box of a weight. Backward pads the box's gradient with zeros, and sums it in a bucket."""
    mesh, axes = grad.mesh, [axis for split in grad.splits for axis in split.axes]
    x = bucketed(x, mesh.whole.summed_over([*axes, *(axis for axis, _ in grad.partials)]), deadline, _summed_now)
    for split in grad.splits:
        x = x.narrow(split.dim, split.start(mesh), split.size(mesh))
    return x


def shared_local(x: ShardTensor) -> Tensor:
    """The piece of `x`, for code that only reads it. Such uses share a node, so autograd adds plain gradients."""
    node, local, (known_node, known_local, tracked) = x.grad_fn, x._local, x._tracked
    if node is known_node and local is known_local:
        return tracked
    tracked = to_local_tracked(x, None)
    if node is not None and not x._spec.traced:  # a leaf would keep itself alive
        x._tracked = node, local, tracked
    return tracked


def _summed_now(part: Tensor, layout: Layout) -> Tensor:
    """Sum the ranks' parts of a weight's gradient at once and differentiably, as `create_graph=True` needs."""
    part = whole(part)
    spec = dense_spec(part.shape, None, part.dtype, layout.mesh.whole, is_traced(part))
    return from_local(part, layout, layout.reduced, spec, True)


def to_local_async(x: Tensor, value: Layout, grad: Layout) -> Tensor:
    """`to_local` without waiting: the result may be an `AsyncTensor` whose values are still in flight."""
    if are_functorch_transforms_active():
        return _as_constant(to_local_async, x, value, grad)
    if type(x) is Deferred:
        return x._record.piece(x, value, grad)
    return to_local_tracked(x, (value, grad, False))


def from_local(local: Tensor, value: Layout, grad: Layout, spec: Spec, plain: bool = False) -> Any:
    """Join the ranks' `local`, which lie as `value` says, into a tensor with `spec`, differentiably.

    The pieces move if `spec` has another layout. With `plain`, the result is this rank's piece and not a ShardTensor.
    """
    if are_functorch_transforms_active():
        return _as_constant(from_local, local, value, grad, spec, plain)
    stays = value is grad is spec.layout and type(local) is Tensor and local.dtype is spec.dtype and not plain
    if not stays and type(local) is Deferred:
        local = as_ordinary(local)
    if not local.requires_grad:
        return wrap(spec.conform(local), spec) if stays else _joined(local, value, spec, plain)
    if is_grad_enabled():
        return from_local_tracked(local, spec, None if stays else (value, grad, plain))
    return _joined(local.detach(), value, spec, plain)


def _as_constant(convert: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """Run a conversion inside a `torch.func` transform, which works only if `x` is a constant of that transform.

    Ops convert beneath all transforms. Only the user's own calls, such as `shard`, come from inside one.
    """
    if is_transformed(x):
        raise refusal(
            f"Inside a torch.func transform, a tensor of shape {tuple(x.shape)} that is batched or has a derivative "
            "cannot be split, moved or taken apart into pieces. Call shard, from_local, redistribute, to_local, "
            "full_tensor and local_map outside the transformed function, or use backward() or autograd.grad."
        )
    with temporarily_clear_interpreter_stack():
        return convert(torch.func.debug_unwrap(x), *args)


def redistributed(x: Tensor, layout: Layout, keeps_partial: bool = False) -> ShardTensor:
    """`x` in another layout, differentiably. It may share memory with `x`."""
    spec = dense_spec(x.shape, order_of(x.shape, x.stride()), x.dtype, layout, traced(x), keeps_partial)
    local = to_local(x, layout, layout.reduced)
    if type(x) is not ShardTensor and layout.splits:  # a view would keep the whole tensor alive
        local = local.clone()
    return from_local(without_lazy_signs(local), layout, layout.reduced, spec)


def piece(x: Tensor, layout: Layout, wait: bool = True) -> Tensor:
    """This rank's piece of `x` in `layout`, outside autograd. Without `wait`, it may still be in flight."""
    if type(x) is not ShardTensor:
        if type(x) is Deferred:
            return x._record.piece(x, layout, None)
        if type(x) not in (Tensor, Parameter):
            x = strip_subclass(x)
        return x if layout.is_whole else move(x, x.shape, layout.mesh.whole, layout, wait)
    spec = x._spec
    if spec.layout is layout:
        origin = None if wait else vars(x).get("_source")
        return origin.result if isinstance(origin, _InFlight) else x._local
    if wait:
        return _moved(x._local, spec, spec.layout, layout)
    return move(x._local, spec.shape, *_on_one_mesh(spec.layout, layout), wait)


def _moved(local: Tensor, spec: Spec, source: Layout, target: Layout) -> Tensor:
    """Reshard a piece. Elements travel in their order in memory, which makes long runs and saves transposing."""
    order = spec.order
    if source.mesh is not target.mesh:
        source, target = _on_one_mesh(source, target)
    if order is None or not source.splits:
        return move(local, spec.shape, source, target)
    permute = _permuted if spec.traced else _cached_permuted
    back, shape, source, target = permute(order, spec.shape, source, target)
    return move(local.permute(order), shape, source, target, order=order).permute(back)


def _permuted(order: Shape, shape: Shape, source: Layout, target: Layout) -> tuple[Any, ...]:
    """The inverse of `order`, and the other arguments with their dims in that order."""
    back = [order.index(dim) for dim in range(len(order))]
    source, target = (side.with_splits(s.at(back[s.dim]) for s in side.splits) for side in (source, target))
    return back, tuple(shape[dim] for dim in order), source, target


_cached_permuted = lru_cache(maxsize=256)(_permuted)


def layout_on(mesh: MeshInfo, x: Tensor) -> Layout:
    """The layout of `x`, which must be plain, or split over axes that `mesh` has too."""
    if type(x) is not ShardTensor:
        return mesh.whole
    layout = x._spec.layout
    if layout.mesh is mesh:
        return layout
    found = translate_layout(layout, mesh)
    if found is None:
        common_mesh(mesh, layout.mesh)
        raise refusal(
            f"{x!r} is on the mesh dims {layout.mesh.names}, and cannot be used on the mesh dims {mesh.names}. "
            "Go by a mesh that has them all, and redistribute it to Replicate() along those that it leaves."
        )
    return found


def common_mesh(a: MeshInfo, b: MeshInfo) -> MeshInfo:
    """The mesh on which tensors of the meshes `a` and `b` can meet. This raises if there is none."""
    mesh = spanning_mesh(a, b)
    if mesh is None:
        raise refusal(
            f"A tensor on a mesh of shape {b.shape} cannot be used on another mesh of shape {a.shape} with other "
            "ranks or another order. Put all tensors on one mesh, or on its sub-meshes mesh[name]."
        )
    return mesh


def _on_one_mesh(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    """Both layouts, translated to their common mesh."""
    if source.mesh is target.mesh:
        return source, target
    mesh = common_mesh(target.mesh, source.mesh)
    new_source, new_target = translate_layout(source, mesh), translate_layout(target, mesh)
    assert new_source is not None and new_target is not None, "The common mesh has the axes of both."
    return new_source, new_target


def traced(x: Tensor) -> bool:
    """Whether `x`, plain or split, is being traced for a graph."""
    return x._spec.traced if type(x) is ShardTensor else is_traced(x)


class _InFlight:
    """The source of a piece that a collective has yet to deliver. The first read waits for it."""

    def __init__(self, result: AsyncTensor) -> None:
        self.result = result

    def piece(self, x: ShardTensor) -> Tensor:
        x._local = waited(self.result).detach()
        vars(x).pop("_source", None)  # another thread may have waited too
        return x._local


def _joined(local: Tensor, value: Layout, spec: Spec, plain: bool) -> Tensor:
    """The body of `from_local`, outside autograd."""
    if type(local) is not Tensor:
        local = strip_subclass(local)
    if value is not spec.layout:
        local = _moved(local, spec, value, spec.layout)
    if local.dtype is not spec.dtype:  # autocast decides this, unseen by the plan
        spec = spec.cast(local.dtype)
    if type(local) is AsyncTensor and not plain:
        if spec.order is None and not spec.traced:
            x = bare_wrapper(spec, local.device)
            x._source = _InFlight(local)
            return x
        local = waited(local)
    local = spec.conform(local)
    return local if plain else wrap(local, spec)


class _ToLocal(Function):
    """The autograd node of `to_local`.

    `move` is the two layouts and whether to wait, or None if nothing moves, forward or backward. `ctx.reverse` holds
    the arguments of the `from_local` that backward runs, or only the spec if nothing moves.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, move: tuple[Layout, Layout, bool] | None) -> Tensor:
        if move is None:
            spec = x._spec
            ctx.reverse = spec._gradient or spec
            return untraced_detach(x._local) if spec.traced else x._local.detach()
        value, grad, wait = move
        is_split = type(x) is ShardTensor
        if value.splits and value.mesh not in FACTORED and takes_split_gradient(x, value):
            ctx.expanded = ref(x)
            # Not on a split model's mesh, where the sum might stay split.
            layout = grad.reduced._replace(mesh=with_keeps_split(grad.mesh, False))
            spec = dense_spec(x.shape, None, x.dtype, layout, traced(x))
            ctx.reverse = grad, value.as_sums, spec, False
            if is_split:
                x.grad_fn.register_hook(partial(_as_shard_tensors, value.mesh))
        else:
            spec = _gradient_spec(x, grad) if is_split else _plain_spec(x, value.mesh)
            ctx.reverse = grad, value.as_sums, spec, not is_split
            ctx.gathers = not is_split and bool(value.splits) and ACTIVITY.label != "splitting" and not is_weight(x)
        return piece(x, value, wait).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        spec = reverse = ctx.reverse
        if type(reverse) is not tuple:
            if type(grad) is Tensor and not grad.requires_grad and not grad.is_sparse:
                # The order that a gradient comes in may differ between ranks, so it must not reach the spec.
                in_order = not spec.traced and grad.stride() == spec.local_stride
                return wrap(grad if in_order else spec.conform(grad), spec), None
            reverse = spec.layout, spec.layout, spec
        elif OBSERVERS and getattr(ctx, "gathers", False):
            for observer in OBSERVERS:
                observer.on_gathers("the gradient of a plain operand", 1)
        if grad.is_sparse:  # it can be neither sent nor a piece
            grad = grad.to_dense()
        # The gradient is split if a whole local tensor went on to meet split ones.
        found = from_local(whole(grad), *reverse)
        expanded = ctx.expanded() if "expanded" in vars(ctx) else None
        return whole(found) if expanded is not None and has_grad_observers(expanded) else found, None


def is_weight(x: Tensor) -> bool:
    """Whether `x` is a parameter or a view of one.

    Such a gradient is whole in any case, and joining its pieces is the cheapest way to sum it.
    """
    return isinstance(x, Parameter) or isinstance(x._base, Parameter)


def takes_split_gradient(x: Tensor, value: Layout) -> bool:
    """Whether `x` was just expanded along each dim that `value` splits. Backward then only sums over those."""
    if type(x.grad_fn).__name__ != "ExpandBackward0" or (type(x) is ShardTensor and x._spec.layout.splits):
        return False
    return all(statically_known_true(x.stride(s.dim) == 0) and guard_or_false(s.extent > 1) for s in value.splits)


def _as_shard_tensors(mesh: MeshInfo, grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    """Wrap plain gradients, since the backward of a view would pad those to the size of its whole base."""
    return tuple(redistributed(grad, mesh.whole) if type(grad) is Tensor else grad for grad in grads)


def _gradient_spec(x: ShardTensor, grad: Layout) -> Spec:
    """The spec in which the gradient of `x` is handed on, if its pieces come back in the layout `grad`."""
    spec, layout = x._spec.gradient, x._spec.layout
    if grad.partials and layout.is_whole and layout.mesh is grad.mesh and isinstance(x.grad_fn, _FROM_LOCAL_NODE):
        # Copies that came from a gather: their partial gradients add up first, and are then scattered once.
        return dense_spec(spec.shape, spec.order, spec.dtype, spec.layout._replace(partials=grad.partials), spec.traced)
    return spec


def _plain_spec(x: Tensor, mesh: MeshInfo) -> Spec:
    order = None if not is_traced(x) and x.is_contiguous() else order_of(x.shape, x.stride())
    return dense_spec(x.shape, order, x.dtype, mesh.whole, is_traced(x))


class _FromLocal(Function):
    """The autograd node of `from_local`. `move` is its other arguments, or None if nothing moves either way."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec, move: tuple[Layout, Layout, bool] | None) -> Tensor:
        ctx.set_materialize_grads(False)  # the zeros would have the global size
        if move is None:
            ctx.reverse = spec.layout, spec.layout
            return wrap(spec.conform(untraced_detach(local) if spec.traced else local.detach()), spec)
        value, grad, plain = move
        ctx.reverse = grad, value.as_sums
        return _joined(local.detach(), value, spec, plain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        value, reverse = ctx.reverse
        if type(grad) is ShardTensor and grad._spec.layout is value and not grad.requires_grad:
            return grad._local, None, None
        return _local_gradient(grad, value, reverse), None, None


def _local_gradient(grad: Tensor | None, value: Layout, reverse: Layout) -> Tensor | None:
    """The gradient of the local tensor of a `from_local`, given that of its result in any layout."""
    if grad is None:
        return None
    local = to_local(grad, value, reverse)
    if type(grad) is ShardTensor and grad._spec.layout is value:
        return local
    # A cut is a view, which a leaf would adopt and then add to, although other leaves may have the same view.
    source = grad._spec.layout if type(grad) is ShardTensor else value.mesh.whole
    return local.clone() if value.splits and only_cuts(*_on_one_mesh(source, value)) else local


class _AddSameLayout(Function):
    """An op such as `a + b` on tensors of one layout, which hands its gradient to each operand unchanged.

    This one node does the work of two `_ToLocal` and a `_FromLocal`.
    """

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], spec: Spec, *operands: ShardTensor) -> Tensor:
        ctx.layout, ctx.count = spec.layout, len(operands)
        ctx.set_materialize_grads(False)
        return wrap(spec.conform(run(*[x._local for x in operands])), spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None and not (type(grad) is ShardTensor and grad._spec.layout is ctx.layout):
            grad = redistributed(grad, ctx.layout)
        return None, None, *[grad] * ctx.count


add_same_layout = make_apply(_AddSameLayout, direct=True)
to_local_tracked = make_apply(_ToLocal, direct=True)
from_local_tracked = make_apply(_FromLocal, direct=True)
_FROM_LOCAL_NODE = node_type(_FromLocal)
LOCAL_NODES = (node_type(_ToLocal), node_type(_AddSameLayout), _FROM_LOCAL_NODE)
"""The types of the autograd nodes that accept a gradient in any layout."""


def whole(x: Tensor) -> Tensor:
    """`x` as a plain tensor with the strides that one process would have."""
    if type(x) is not ShardTensor:
        return x
    spec, layout = x._spec, x._spec.layout.mesh.whole
    local = to_local(x, layout, layout)
    if spec.layout.is_whole:
        return local
    return dense_spec(spec.shape, spec.order, spec.dtype, layout, spec.traced).conform(local)
