"""Splits one tensor as it enters a split model. It becomes an alias if it is split already, and otherwise a copy."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._collectives.agreement import require_same_tensors
from shardwise._comm.groups import MESHES, device_mesh_of, with_keeps_split
from shardwise._comm.observers import activity
from shardwise._graph.library import graph_call
from shardwise._layout.guessing import guess_layout, is_large
from shardwise._layout.sizes import guard_or_false
from shardwise._refusal import refusal
from shardwise._runtime.start import mesh_for
from shardwise._tensor import conversions
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import redistributed
from shardwise._tensor.placements import mesh_key, placements_for
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import spec_of
from shardwise._torch.dispatcher import tree_map_only
from shardwise._torch.transforms import temporarily_clear_interpreter_stack


@torch.compiler.assume_constant_result
def mesh_key_of(device_mesh: DeviceMesh | None) -> str:
    """Return the key of the model's mesh. Unlike the mesh, it can be a constant of a graph."""
    return mesh_key(mesh_for("A split model", device_mesh))


@graph_call
def require_same_inputs(lead: ShardTensor, sources: list[Tensor]) -> None:
    """Check that all ranks have passed the same whole tensors `sources`, of which each has taken its piece."""
    require_same_tensors(with_keeps_split(lead._spec.layout.mesh, False).key, "a split model's input", sources)


@graph_call
def split_along(x: Tensor, key: str, dim: Any) -> Tensor:
    """Split `x` along `dim`. A tensor that lacks the dim stays whole, and a ShardTensor keeps its layout."""
    if type(x) is ShardTensor:
        return x if x._spec.layout.mesh.keeps_split else _alias(x)
    if hasattr(x, "placements"):
        raise refusal(f"A split model got a {type(x).__name__}. Convert it with ShardTensor.from_dtensor.")
    mesh = with_keeps_split(MESHES[key], True)
    dim = tree_map_only(torch.SymInt, int, dim)  # with `dynamic=True`, Dynamo makes a symbol of it
    dims = [d for d in (dim if isinstance(dim, list | tuple) else [dim]) if d is not None]
    if dims and x.layout is torch.strided and all(-x.ndim <= d < x.ndim for d in dims):
        with activity("splitting"):
            x = conversions.redistribute_on(x, mesh, placements_for(dim, device_mesh_of(mesh)), None, False)
    return x if x.is_meta or not x.ndim else x.to(device_mesh_of(mesh).device_type)


@graph_call
def split_like_lead(x: Tensor, lead: ShardTensor) -> Tensor:
    """Split `x` as the first split argument, `lead`, if it is as long in those dims, or else if it is large."""
    like = lead._spec.layout.reduced
    if type(x) is Deferred and SCOPE.in_model:  # a mask that `generate` has made, which attention computes by blocks
        return x
    if hasattr(x, "placements") or x.layout is not torch.strided:
        return split_along(x, like.mesh.key, None)
    dims = like.split_dims
    with activity("splitting"):
        if dims and all(d < x.ndim and guard_or_false(x.shape[d] == lead.shape[d]) for d in dims):
            x = redistributed(x, like)
        elif dims and is_large(x.shape, x.itemsize):
            x = redistributed(x, guess_layout(tuple(x.shape), like))
    return x if x.is_meta or not x.ndim else x.to(lead.device)


def _alias(x: ShardTensor) -> ShardTensor:
    """Return a view of `x` with the flag `keeps_split`. Autograd and the compiler see a write to it as one to `x`."""
    with temporarily_clear_interpreter_stack(), torch.enable_grad():  # the model may turn gradients on again
        view: ShardTensor = torch.ops.aten.alias.default(x)
    spec = view._spec
    layout = spec.layout._replace(mesh=with_keeps_split(spec.layout.mesh, True))
    view._spec = spec_of(spec.shape, spec.stride, spec.offset, spec.dtype, layout, spec.traced, x._spec.keeps_partial)
    if view.grad_fn is not None:
        view.grad_fn.register_hook(_leave_model)
    return view


def _leave_model(grads: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    return tuple(map(without_keeps_split, grads))


def without_keeps_split(x: Any) -> Any:
    """Return `x` without the flag `keeps_split`, for a gradient or data that a caller's ShardTensor will get."""
    if type(x) is not ShardTensor or not x._spec.layout.mesh.keeps_split:
        return x
    layout = x._spec.layout
    return redistributed(x, layout._replace(mesh=with_keeps_split(layout.mesh, False)))
