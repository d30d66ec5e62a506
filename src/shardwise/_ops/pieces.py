"""What handlers have in common: taking this rank's piece, working on it, and joining the results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._collectives.gather_sizes import SizeGather
from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.sizes import sym_max
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, shared_local, to_local
from shardwise._tensor.spec import dense_spec


def own_piece(x: Tensor, layout: Layout) -> Tensor:
    """This rank's piece of `x` in `layout`, for work in which each rank's result is its own."""
    return to_local(x, layout, layout)


def readonly_piece(x: Tensor, layout: Layout) -> Tensor:
    """`own_piece`, for a kernel that does not write to it."""
    if type(x) is ShardTensor and x._spec.layout is layout and x.requires_grad and torch.is_grad_enabled():
        return shared_local(x)
    return to_local(x, layout, layout)


def shared_piece(x: Tensor, layout: Layout, work: Layout) -> Tensor:
    """The same, where the work is split as in `work`: copies of `x` get terms of its gradient."""
    return to_local(x, layout, partial_grad_layout(layout, work))


def partial_grad_layout(layout: Layout, work: Layout) -> Layout:
    """The layout of the gradients of `shared_piece`."""
    return layout.summed_over(work.split_axes - layout.split_axes)


def wrap_result(call: Call, local: Tensor, layout: Layout, stride: Shape | None = None) -> Tensor:
    """The result of `call` that the ranks' `local` make up in `layout`, by default contiguous."""
    return from_local(local, *plan_result(call, layout.whole_shape(local.shape), stride, local.dtype, layout))


def wrap_eager_result(local: Tensor, layout: Layout) -> Tensor:
    """`wrap_result` for eager code that has no `Call`. Sums are done, and a result that is then whole is plain."""
    spec = dense_spec(layout.whole_shape(local.shape), None, local.dtype, layout.reduced, False)
    return from_local(local, layout if layout.partials else spec.layout, spec.layout, spec, not layout.splits)


def split_from_counts(caller: str, mesh: MeshInfo, dim: int, axes: tuple[int, ...], count: int, like: Tensor) -> Split:
    """The split of `dim` in which this rank has `count` rows. It asks the peers for theirs, on the device of `like`."""
    if mesh.count(axes) == 1:
        return Split(dim, axes, (count,))
    size_gather = SizeGather(caller, mesh, tuple(sorted(axes)), ((0, axes),), "", False)
    (sizes,) = size_gather.sizes((count,), size_gather.take(like.new_empty(count, 0)).tolist())
    return Split(dim, axes, sizes)


def all_gather_results(
    call: Call, local: Tensor, layout: Layout, dims: Sequence[int], grad: Layout | None = None
) -> Tensor:
    """The ranks' partial results `local`, which lie as in `layout`, joined along `dims` on every rank.

    By default all ranks go on to compute the same from them.
    """
    shared = layout.without(*dims)
    return to_local(wrap_result(call, local, layout), shared, grad or shared)


def global_indices(index: Tensor, layout: Layout, dim: int) -> Tensor:
    """Indices along `dim` of this rank's piece, as indices of the whole tensor."""
    found, scale = torch.zeros_like(index), 1
    for split in reversed(layout.on(dim)):
        size = sym_max(split.size(layout.mesh), 1)
        row = index // size % sym_max(split.outer, 1)
        found = found + (row * split.total + split.start(layout.mesh) + index % size) * scale
        index, scale = index // sym_max(size * split.outer, 1), scale * split.outer * split.total
    return found


def call_with(call: Call, /, **arguments: Any) -> Any:
    """The op again, with other values for some arguments."""
    args, kwargs = list(call.args), dict(call.kwargs)
    for name, value in arguments.items():
        call.slot(name).put(args, kwargs, value)
    return call.op(*args, **kwargs)


def broadcast_along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along `dim` of a tensor with `ndim` dims."""
    return values.view(-1, *[1] * (ndim - 1 - dim))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up values of `dtype`."""
    if dtype.is_complex:
        return torch.complex64 if dtype is torch.complex32 else dtype
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
