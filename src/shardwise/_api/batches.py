"""This module has `shard`, `scatter` and `gather`, for tensors and for nested batches of them."""

import dataclasses
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._collectives.agreement import require_same_tensors
from shardwise._collectives.move import move, send
from shardwise._comm.backend import all_gather_object
from shardwise._comm.groups import mesh_info_of, transport_device
from shardwise._errors import ShardError
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._refusal import refusal
from shardwise._runtime.start import mesh_for
from shardwise._tensor.conversions import redistribute
from shardwise._tensor.core import ShardTensor, from_piece
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.placements import Dim, GivenSizes, layout_along, mesh_key, placements_for
from shardwise._tensor.subclasses import strip_subclass


def split_dim_of(x: Tensor, dim: Dim, alone: bool) -> Dim:
    """Return the dim along which to split `x`, or None to keep it whole.

    Within a batch, a tensor that lacks the dim, such as a label, stays whole. One that is `alone` keeps the dim, and so
    gets an error later.
    """
    dims = dim if isinstance(dim, list | tuple) else [dim]
    lacking = any(type(d) is int and not -x.ndim <= d < x.ndim for d in dims)
    return None if all(d is None for d in dims) or (lacking and not alone) else dim


def shard(batch: Any, dim: Dim, device_mesh: DeviceMesh | None = None, *, sizes: GivenSizes | None = None) -> Any:
    """Split a tensor or a nested batch that every rank has, and keep only this rank's pieces, on the mesh's device.

    This is differentiable, and sends no piece. The ranks compare a sample of the values, and raise if those differ.

    Args:
        batch: A tensor, or any nesting of mappings, lists, tuples, dataclasses and PyG graphs. In a batch, tensors that
            lack the dim stay whole, and values such as numpy arrays stay as they are.
        dim: The dim to split, or a tuple with a dim or None for each mesh dim. A dict or a list gives each part of the
            batch its own, and what it leaves out stays whole.
        device_mesh: The ranks to split over, by default the mesh of `init`.
        sizes: The sizes of the pieces, as a list or as a dict of lists by mesh dim. The default is `torch.chunk`'s.
    """
    mesh = mesh_for("shard", device_mesh)
    sources: list[Tensor] = []
    cuts: list[Split] = []

    def cut(x: Tensor, dim: Dim) -> Tensor:
        dim = split_dim_of(x, dim, x is batch)
        if dim is not None:
            sources.append(x)
        x = x if dim is None else redistribute(x, mesh, placements_for(dim, mesh), sizes=sizes)
        if not torch.compiler.is_compiling() and type(x) is ShardTensor:
            cuts.extend(x._spec.layout.splits)
        return x if x.is_meta else x.to(mesh.device_type)

    if not leaves_of(batch):
        raise refusal(f"shard found no tensor in a {type(batch).__name__}. For arrays, use shardwise.load.")
    found = map_leaves(cut, batch, dim)
    require_same_tensors(mesh_key(mesh), "shard", sources, cuts)
    return found


@dataclasses.dataclass
class _TensorInfo:
    """This takes a tensor's place in the description of a batch that `scatter` sends first."""

    shape: Shape
    dtype: torch.dtype
    device_type: str
    requires_grad: bool
    splits: tuple[Split, ...]


class _Announcement(NamedTuple):
    """Each rank announces its `src`. The source adds the pickled description of its batch, or why it has none."""

    src: int
    batch: bytes = b""
    problem: str = ""


def scatter(
    batch: Any, dim: Dim, device_mesh: DeviceMesh | None = None, *, sizes: GivenSizes | None = None, src: int = 0
) -> Any:
    """Send each rank its pieces of a tensor or a nested batch that only one rank has.

    `src` is that rank's number within the mesh, and the other arguments are as for `shard`. The other ranks pass None
    for `batch`, and their `dim` and `sizes` are ignored. Tensors that are not split reach every rank whole, and other
    values are pickled. The results are new leaves, so no gradient flows back to `batch`.
    """
    device_mesh = mesh_for("scatter", device_mesh)
    mesh = mesh_info_of(device_mesh)
    mine = mesh.index(mesh.axes) == src

    def describe(x: Tensor, dim: Dim) -> _TensorInfo:
        if hasattr(x, "placements") or x.layout is not torch.strided or x.is_nested or x.is_meta:
            found = f"{type(x).__name__} with layout {x.layout} on {x.device}"
            raise ShardError(f"It holds a {found}. Pass plain, dense tensors.")
        splits = layout_along(x.shape, split_dim_of(x, dim, x is batch), mesh, sizes).splits
        return _TensorInfo(tuple(x.shape), x.dtype, transport_device(mesh, x.device).type, x.requires_grad, splits)

    try:
        if mine and batch is not None and not leaves_of(batch):
            raise ShardError(f"It found no tensor in a {type(batch).__name__}. For arrays, use torch.from_numpy.")
        announcement = _Announcement(
            src, pickle.dumps(map_leaves(describe, batch, dim)) if mine and batch is not None else b""
        )
    except Exception as error:  # the peers are waiting to hear of it
        announcement = _Announcement(src, problem=str(error))
    description = _agreed_batch(all_gather_object(mesh, announcement))
    tensors = iter(leaves_of(batch) if mine else ())

    def receive(info: _TensorInfo, _: Dim) -> Tensor:
        shape, layout = info.shape, Layout(mesh, info.splits)
        nothing = torch.empty(0, *shape, dtype=info.dtype, device=info.device_type)
        whole = strip_subclass(next(tensors)).detach().unsqueeze(0) if mine else nothing
        local = send(whole.to(info.device_type), (1, *shape), _held_by(mesh, src), shape, layout)
        return from_piece(local.to(device_mesh.device_type), shape, layout).requires_grad_(info.requires_grad)

    return map_leaves(receive, description, None, _TensorInfo)


def _agreed_batch(announcements: list[_Announcement]) -> Any:
    """Return the description of the source's batch, or raise the same error on every rank."""
    src = announcements[0].src
    if any(announcement.src != src for announcement in announcements) or src not in range(len(announcements)):
        given = [announcement.src for announcement in announcements]
        raise ShardError(
            f"scatter needs the same src on all ranks, from 0 to {len(announcements) - 1}, but got {given}."
        )
    if announcements[src].problem:
        raise ShardError(f"scatter cannot send the batch of the mesh's rank {src}. {announcements[src].problem}")
    if not announcements[src].batch:
        raise ShardError(f"scatter got None on the mesh's rank {src}, its src. Pass the batch there.")
    return pickle.loads(announcements[src].batch)


def _held_by(mesh: MeshInfo, rank: int) -> Layout:
    """Return the layout in which `rank` holds all of a tensor, as the only row of a new first dim."""
    return Layout(mesh, (Split.one_row(mesh.axes, rank, mesh),))


def gather(batch: Any, *, dst: int = 0) -> Any:
    """Bring the pieces of a tensor or a nested batch to one rank, which is the inverse of `scatter`.

    All ranks call this. The one whose number within the mesh is `dst` gets the whole, detached tensors, and the others
    get None.
    """
    split = leaves_of(batch, ShardTensor)
    mesh = mesh_info_of(split[0].device_mesh if split else mesh_for("gather", None))
    if dst not in range(len(mesh.ranks)):
        raise ShardError(f"gather got dst={dst!r} for a mesh of {len(mesh.ranks)} rank(s). Count from 0 in the mesh.")
    if any(x._spec.layout.mesh.ranks != mesh.ranks for x in split):
        raise ShardError("gather got tensors on meshes with different ranks. Gather those of each mesh apart.")

    def collect(x: Tensor, _: Dim) -> Tensor:
        if type(x) is not ShardTensor:
            if hasattr(x, "placements"):
                raise ShardError(f"gather got a {type(x).__name__}. Convert it with ShardTensor.from_dtensor.")
            return x.detach()
        shape, layout = tuple(x.shape), x._spec.layout
        local = move(x._local, shape, layout, layout.reduced)
        whole = send(local, shape, layout.reduced, (1, *shape), _held_by(layout.mesh, dst))
        return whole[0] if len(whole) else whole

    found = map_leaves(collect, batch)
    return found if mesh.index(mesh.axes) == dst else None
