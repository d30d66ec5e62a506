"""The conversions that users call, with the checks of their arguments.

These are the bodies of the methods of `ShardTensor` that make, move or unwrap one, and the public functions `full` and
`redistribute`. A function that is marked `graph_call` is one node of Dynamo's graph, and takes a mesh by its key.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardwise._collectives.adjoint import as_partial_sum, averaged_over
from shardwise._collectives.agreement import share_error
from shardwise._collectives.arguments import require, sizes_from, sizes_problem
from shardwise._collectives.gather_sizes import SizeGather
from shardwise._comm.async_tensor import AsyncTensor
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.groups import MESHES, mesh_info_of
from shardwise._comm.observers import activity
from shardwise._comm.reduce import OPS
from shardwise._graph.collective_op import traceable_tolist
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.cuts import even
from shardwise._layout.layout import only_cuts
from shardwise._layout.sizes import dense_strides, guard_or_false
from shardwise._refusal import refusal
from shardwise._tensor.core import IMPL, ShardTensor
from shardwise._tensor.local import from_local, layout_on, to_local, to_local_async, traced
from shardwise._tensor.materialized import MaterializedView
from shardwise._tensor.piece_writes import expose_piece
from shardwise._tensor.placements import (
    GivenSizes,
    ParsedPlacements,
    describe,
    gradient_for,
    layout_for,
    mesh_key,
    named_sizes,
    parse,
    placements_of,
    problem_with,
    target_for,
)
from shardwise._tensor.spec import dense_spec, order_of
from shardwise._torch.distributed import StridedShard, is_async_collective_tensor
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import make_apply
from shardwise._torch.state import storage_state
from shardwise._torch.tracing import is_traced


@never_compile
def full(x: Tensor, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """Return the whole of `x` as a plain tensor, on every rank.

    A plain `x` is returned as it is. `grad_placements` is as for `ShardTensor.full_tensor`.
    """
    return x.full_tensor(grad_placements=grad_placements) if isinstance(x, ShardTensor) else x


@never_compile
def redistribute(
    x: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    sizes: GivenSizes | None = None,
    async_op: bool = False,
) -> Tensor:
    """Return `x` in another layout, as `ShardTensor.redistribute` does, but accept a plain `x` too.

    A plain `x` counts as equal on all ranks of `device_mesh`, and is split without communication. Without a mesh it is
    returned as it is, so that one model can serve both split and plain inputs.
    """
    if device_mesh is not None:
        return redistribute_on_key(x, mesh_key(device_mesh), placements, sizes, async_op)
    if isinstance(x, ShardTensor):
        return x.redistribute(None, placements, sizes=sizes, async_op=async_op)
    return x


def checked_from_local(
    local: Tensor, key: str, placements: Any, sizes: Any, global_shape: Any, is_users: bool = False
) -> ShardTensor:
    """The body of `ShardTensor.from_local`. `is_users` says that the user may keep `local` and write to it.

    Dynamo inlines this function, and so learns of the symbols for inferred sizes.
    """
    found = None
    if isinstance(sizes, str) and sizes == "infer":
        needs_grad = isinstance(local, Tensor) and local.requires_grad and torch.is_grad_enabled()
        found = traceable_tolist(gather_sizes(local, key, placements, global_shape, needs_grad))
    return join_pieces(local, key, placements, sizes, global_shape, found, is_users)


def _problem(local: Tensor, mesh: MeshInfo, placements: Any, global_shape: Any) -> str:
    """What is wrong with this rank's own arguments, or the empty string."""
    _require_plain(local)
    problem = problem_with(placements, mesh, local.ndim, local.dtype)
    if problem or global_shape is None:
        return problem
    problem = sizes_problem(global_shape, "global_shape")
    if not problem and len(global_shape) != local.ndim:
        return f"It needs as many dims as global_shape {tuple(global_shape)} has."
    return problem


def _size_gather(local: Tensor, mesh: MeshInfo, placements: Any, global_shape: Any, needs_grad: bool) -> SizeGather:
    """Describe the collective that infers the sizes. It also carries this rank's problem to the others."""
    problem = _problem(local, mesh, placements, global_shape)
    if problem:
        return SizeGather("from_local", mesh, mesh.axes, (), f"placements={placements!r}", needs_grad, problem)
    request = parse(placements, local.ndim)
    layout = Layout(mesh, tuple(Split(dim, axes, ()) for dim, axes in request.splits), request.partials)
    asked = f"placements={list(placements_of(layout))}"
    return SizeGather("from_local", mesh, mesh.axes, request.splits, asked, needs_grad)


@graph_call
def gather_sizes(local: Tensor, key: str, placements: Any, global_shape: Any, needs_grad: bool) -> Tensor:
    """Exchange the shapes of the ranks' pieces, and raise on all ranks if they do not fit together."""
    size_gather = _size_gather(local, MESHES[key], placements, global_shape, needs_grad)
    unknown = global_shape is None or size_gather.complaint
    return size_gather.take(local, () if unknown else sizes_from(global_shape, "global_shape"))


@graph_call
def join_pieces(
    local: Tensor,
    key: str,
    placements: Any,
    sizes: Any,
    global_shape: Any,
    found: list[int] | None,
    is_users: bool = False,
) -> ShardTensor:
    """Wrap each rank's `local`. `found` is the result of `gather_sizes`, or None if the sizes are stated."""
    mesh = MESHES[key]
    require(_problem(local, mesh, placements, global_shape), "from_local", local.shape)
    request = parse(placements, local.ndim)
    if found is None:
        shape = _stated_shape(local, mesh, request, sizes, global_shape)
        layout = layout_for(request, shape, sizes, mesh.whole)
        check_piece(local, shape, layout)
    else:
        size_gather = SizeGather("from_local", mesh, mesh.axes, request.splits, "", False)
        inferred = zip(request.splits, size_gather.sizes(local.shape, found, global_shape), strict=True)
        layout = Layout(mesh, tuple(Split(dim, axes, n) for (dim, axes), n in inferred), request.partials)
        shape = layout.whole_shape(local.shape)
    copies = is_users and is_activation(local)
    local = local.clone(memory_format=torch.contiguous_format) if copies else local
    local = as_partial_sum(without_lazy_signs(local), shape, layout)
    spec = dense_spec(shape, None, local.dtype, layout, traced(local))
    x: ShardTensor = from_local(local if local.requires_grad else local.detach(), layout, layout.reduced, spec)
    if not copies and (is_users or local.is_leaf):
        note_shared(x)
    return x


def is_activation(x: Tensor) -> bool:
    """Whether autograd could record a write to `x`, which it would not see through a second tensor of that memory.

    A graph cannot tell which of its inputs are leaves.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return False
    base = x._base
    return traced(x) or not (x if base is None else base).is_leaf


def note_shared(x: ShardTensor) -> None:
    """Record that the piece of the new tensor `x` is the memory of a leaf, or of a tensor without a gradient."""
    state = storage_state(x)
    state.has_plain_alias = True
    if x.requires_grad and not x._spec.traced:
        state.is_memory_of_leaf = True


def _require_plain(local: Any, caller: str = "from_local") -> None:
    if not isinstance(local, Tensor) or hasattr(local, "placements") or local.layout is not torch.strided:
        kind = local.layout if type(local) is Tensor else type(local).__name__
        fix = "Convert it with ShardTensor.from_dtensor(d)" if kind == "DTensor" else "Pass a plain, dense tensor"
        raise refusal(f"{caller} cannot take a {kind}. {fix}.")
    if torch.autograd.forward_ad.unpack_dual(local).tangent is not None:
        raise refusal(f"{caller} would lose this tensor's tangent. Split it first, and pass it to torch.func.jvp.")


def _stated_shape(local: Tensor, mesh: MeshInfo, request: ParsedPlacements, sizes: Any, given: Any) -> Shape:
    """The whole shape, as it is `given` or as it follows from explicit sizes."""
    if given is not None:
        return sizes_from(given, "global_shape")
    named = {} if isinstance(sizes, str) and sizes == "chunk" else named_sizes(sizes, request, mesh)
    if any(dim not in named for dim, _ in request.splits):
        problem = 'Pass global_shape, the sizes of every split dim, or sharding_shapes="infer".'
        require(f"The global shape does not follow from one piece. {problem}", "from_local", local.shape)
    return tuple(sum(named[dim]) if dim in named else n for dim, n in enumerate(local.shape))


def check_piece(local: Tensor, shape: Shape, layout: Layout) -> None:
    """Raise unless `local` has the shape of this rank's piece. Only this rank can tell, so it tells the others."""
    wanted = layout.local_shape(shape)
    if any(guard_or_false(a != b) for a, b in zip(local.shape, wanted, strict=True)):
        error = refusal(
            f"from_local on rank {dist.get_rank()} got a piece of shape {tuple(local.shape)}, but its piece of "
            f"the global shape {shape} with {describe(layout)} has shape {wanted}. "
            'Correct the piece or the sizes, or pass sharding_shapes="infer".'
        )
        if not is_traced(local):
            share_error(layout.mesh, error)
        raise error
    for a, b in zip(local.shape, wanted, strict=True):
        torch._check(a == b)


def redistribute_on(x: Tensor, mesh: MeshInfo, placements: Any, sizes: Any, async_op: bool) -> ShardTensor:
    """Redistribute a ShardTensor or a plain tensor on `mesh`. One that is placed so already is returned as is."""
    source = layout_on(mesh, x)
    target = target_for(source, x, placements, sizes)
    if type(x) is ShardTensor and x._spec.layout.mesh is mesh and target.matches(source):
        return x
    return _copied_to(x, source, target, async_op)


def rebalanced(x: ShardTensor) -> ShardTensor:
    source = x._spec.layout
    target = source.with_splits(split._replace(sizes=even(split.total, len(split.sizes))) for split in source.splits)
    return x if target.matches(source) else _copied_to(x, source, target, False)


def _copied_to(x: Tensor, source: Layout, target: Layout, async_op: bool) -> ShardTensor:
    """Move `x` to `target`, in new memory.

    The result is contiguous, unless it is cut from a plain tensor whose channels come last.
    """
    order = order_of(x.shape, x.stride()) if type(x) is not ShardTensor and x.ndim in (4, 5) else None
    order = order if order == (0, *range(2, x.ndim), 1) else None
    local = (to_local_async if async_op else to_local)(x, target, target.reduced)
    if type(local) is not AsyncTensor and _may_share(source, target):
        local = local.clone(memory_format=torch.preserve_format if order else torch.contiguous_format)
    spec = dense_spec(x.shape, order, x.dtype, target, traced(x))
    return from_local(local, target, target.reduced, spec)


def _may_share(source: Layout, target: Layout) -> bool:
    """Whether a move may have been a local cut. That would alias the input on some ranks only."""
    return set(source.partials) <= set(target.partials) and only_cuts(source, target)


@graph_call
def redistribute_on_key(x: Tensor, key: str, placements: Any, sizes: Any, async_op: bool) -> ShardTensor:
    """`redistribute_on` as one node of a graph, for the mesh with this key."""
    if type(x) is not ShardTensor:
        _require_plain(x, "redistribute")
    with activity("splitting"):
        return redistribute_on(x, MESHES[key], placements, sizes, async_op)


def checked_to_local(
    x: ShardTensor, layout: Layout, grad_placements: Sequence[Placement] | None, whole: bool = False
) -> Tensor:
    """The body of `ShardTensor.to_local`, or with `whole`, of `full_tensor`."""
    grad = layout.reduced if grad_placements is None else gradient_for(layout, x, grad_placements)
    if whole and type(x._materialized) is MaterializedView and x._spec.layout.is_whole:
        return to_local(x, layout, grad).clone()  # like any gather, it gives a copy, which the base need not watch
    if layout is not x._spec.layout and not layout.matches(x._spec.layout):
        return to_local(x, layout, grad)
    local = to_local_async(x, x._spec.layout, grad)
    expose_piece(x)
    return _shared(local, layout) if local.requires_grad else local


class _Shared(Function):
    """The autograd node of a piece that shares the ShardTensor's memory.

    Returning the input makes autograd refuse writes to it, which the ShardTensor's gradient would miss.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return local.detach() if type(local) is AsyncTensor else local

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if any(op in ("min", "max") for _, op in ctx.layout.partials):
            raise refusal(
                f"to_local() of a tensor with {describe(ctx.layout)} has no gradient, because the "
                "whole tensor does not determine its partial values. Use the tensors that it was made from."
            )
        count = averaged_over(ctx.layout)
        return grad if count == 1 else grad * count, None


_shared = make_apply(_Shared)


@graph_call
def from_dtensor(d: DTensor) -> ShardTensor:
    """The body of `ShardTensor.from_dtensor`. A DTensor's pieces always have `torch.chunk`'s sizes."""
    if not isinstance(d, DTensor):
        raise refusal(f"from_dtensor takes a DTensor, not a {type(d).__name__}. Join plain pieces with from_local.")
    mesh, placements = mesh_info_of(d.device_mesh), tuple(map(_nearest, d.placements))
    require(problem_with(placements, mesh, d.ndim, d.dtype), "from_dtensor", d.shape)
    if [type(p) for p in placements] != [type(p) for p in d.placements]:
        d = d.redistribute(placements=placements)
    layout = layout_for(parse(placements, d.ndim), d.shape, "chunk", mesh.whole)
    local = d.to_local(grad_placements=_reduced(placements))
    copies = is_activation(d) or is_async_collective_tensor(local)
    local = local.clone() if copies else without_lazy_signs(local)
    check_piece(local, d.shape, layout)
    spec = dense_spec(d.shape, None, d.dtype, layout, traced(local))
    x: ShardTensor = from_local(local if local.requires_grad else local.detach(), layout, layout.reduced, spec)
    if not copies:
        note_shared(x)
        expose_piece(x)
    return x


def to_dtensor(x: ShardTensor) -> DTensor:
    source = x._spec.layout
    layout = target_for(source, x, None, "chunk")
    stays = layout.matches(source)
    layout, placements = source if stays else layout, placements_of(layout)
    local = to_local(x, layout, layout.reduced).contiguous()
    if stays and is_activation(x):
        local = local.clone()
    elif stays:
        expose_piece(x)
    # Its backward takes the gradient of a Partial tensor as Replicate, as ours does.
    return DTensor.from_local(local, x.device_mesh, placements, shape=x.shape, stride=dense_strides(x.shape))


def _nearest(placement: Placement) -> Placement:
    """The nearest placement that a ShardTensor can have. DTensor has more kinds, such as a norm's partial values."""
    if type(placement) is StridedShard:
        return Shard(placement.dim)
    known = type(placement) is Shard or (type(placement) is Partial and placement.reduce_op in OPS)
    return placement if known else Replicate()


def _reduced(placements: Sequence[Placement]) -> list[Placement]:
    """The placements of a gradient. Both classes hand over that of the whole tensor, not that of a partial value."""
    return [Replicate() if isinstance(p, Partial) else p for p in placements]


IMPL.from_local, IMPL.to_local = checked_from_local, checked_to_local
IMPL.redistribute, IMPL.rebalance = redistribute_on, rebalanced
IMPL.from_dtensor, IMPL.to_dtensor = from_dtensor, to_dtensor
