"""The helpers of lowerings and decompositions, which take this rank's piece of an operand and wrap its local result.

A typical op is `wrap_result(call, kernel(own_piece(call.x, layout)), layout)`. Taking a piece reshards the operand if
it lies otherwise. Both steps are differentiable, so the op needs no backward of its own. Use `shared_piece` for an
operand, such as a weight, that several ranks hold but apply to different data.
"""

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
    """Return this rank's piece of `x` in `layout`, for work whose local gradient is that piece's complete gradient."""
    return to_local(x, layout, layout)


def readonly_piece(x: Tensor, layout: Layout) -> Tensor:
    """Return what `own_piece` does, more cheaply, for a kernel that does not write to the piece."""
    if type(x) is ShardTensor and x._spec.layout is layout and x.requires_grad and torch.is_grad_enabled():
        return shared_local(x)
    return to_local(x, layout, layout)


def shared_piece(x: Tensor, layout: Layout, work: Layout) -> Tensor:
    """Return this rank's piece of `x` in `layout`, for work that is split as in the layout `work`.

    Ranks that hold the same piece but do different work each get a part of its gradient, and backward sums those.
    """
    return to_local(x, layout, partial_grad_layout(layout, work))


def partial_grad_layout(layout: Layout, work: Layout) -> Layout:
    """Return the layout of the gradient of a `shared_piece`, which is partial along axes that split only the work."""
    return layout.summed_over(work.split_axes - layout.split_axes)


def wrap_result(call: Call, local: Tensor, layout: Layout, stride: Shape | None = None) -> Tensor:
    """Return the result of `call` that the ranks' `local` tensors make up, if they lie as in `layout`.

    The global shape follows from the two. `stride` is that of the whole result, which is contiguous by default.
    """
    return from_local(local, *plan_result(call, layout.whole_shape(local.shape), stride, local.dtype, layout))


def wrap_eager_result(local: Tensor, layout: Layout) -> Tensor:
    """Return what `wrap_result` does, for eager code that has no `Call`.

    Partial values are reduced at once, and a result that is then whole is a plain tensor.
    """
    spec = dense_spec(layout.whole_shape(local.shape), None, local.dtype, layout.reduced, False)
    return from_local(local, layout if layout.partials else spec.layout, spec.layout, spec, not layout.splits)


def split_from_counts(caller: str, mesh: MeshInfo, dim: int, axes: tuple[int, ...], count: int, like: Tensor) -> Split:
    """Return the split of `dim` over `axes` in which this rank has `count` rows, a number that depends on data.

    This is a collective, on the device of `like`, and the host waits for it. `caller` is the op's name in error
    messages.
    """
    if mesh.count(axes) == 1:
        return Split(dim, axes, (count,))
    size_gather = SizeGather(caller, mesh, tuple(sorted(axes)), ((0, axes),), "", False)
    (sizes,) = size_gather.sizes((count,), size_gather.take(like.new_empty(count, 0)).tolist())
    return Split(dim, axes, sizes)


def all_gather_results(
    call: Call, local: Tensor, layout: Layout, dims: Sequence[int], grad: Layout | None = None
) -> Tensor:
    """Gather the ranks' small results `local`, which lie as in `layout`, along `dims` into a plain tensor.

    By default all ranks must go on to compute the same from it. If they do not, pass the layout of its gradient as
    `grad`.
    """
    shared = layout.without(*dims)
    return to_local(wrap_result(call, local, layout), shared, grad or shared)


def global_indices(index: Tensor, layout: Layout, dim: int) -> Tensor:
    """Convert `index`, which points into `dim` of this rank's piece, to indices into the whole tensor."""
    found, scale = torch.zeros_like(index), 1
    for split in reversed(layout.on(dim)):
        size = sym_max(split.size(layout.mesh), 1)
        row = index // size % sym_max(split.outer, 1)
        found = found + (row * split.total + split.start(layout.mesh) + index % size) * scale
        index, scale = index // sym_max(size * split.outer, 1), scale * split.outer * split.total
    return found


def call_with(call: Call, /, **arguments: Any) -> Any:
    """Call the op again, with these `arguments` replaced, as in `call_with(call, reduction=0)`."""
    args, kwargs = list(call.args), dict(call.kwargs)
    for name, value in arguments.items():
        call.slot(name).put(args, kwargs, value)
    return call.op(*args, **kwargs)


def broadcast_along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """View the vector `values` so that it broadcasts along `dim` of a tensor with `ndim` dims."""
    return values.view(-1, *[1] * (ndim - 1 - dim))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to add up values of `dtype`. Half precision becomes single precision."""
    if dtype.is_complex:
        return torch.complex64 if dtype is torch.complex32 else dtype
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
