"""Making a model, and the random generator, equal on all ranks."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from shardwise._api.start import default_mesh, sync_generators
from shardwise._comm.backend import broadcast_in_place
from shardwise._comm.groups import communicator_of, mesh_info_of, world_mesh
from shardwise._comm.objects import from_all, transport_device
from shardwise._comm.submeshes import axes_within
from shardwise._compat.dispatcher import unflattened, without_autocast
from shardwise._compat.distributed import root_of
from shardwise._errors import ShardError
from shardwise._sharding import MeshInfo
from shardwise._tensor.deadlines import mark

Model = TypeVar("Model", bound=nn.Module)

BROADCAST_BYTES = 1 << 25


def sync(model: Model, device_mesh: DeviceMesh | None = None) -> Model:
    """Give all ranks of the mesh, by default the world, its first rank's parameters, buffers and random state.

    The parameters' gradients are from then on summed in buckets, while backward goes on. Returns `model`.
    """
    if device_mesh is None and not dist.is_initialized():
        return model
    mesh = world_mesh() if device_mesh is None else mesh_info_of(device_mesh)
    named = {name: x for name, x in (*model.named_parameters(), *model.named_buffers()) if _is_copied(x)}
    _check_alike(mesh, {name: f"{tuple(x.shape)} {x.dtype}" + ", frozen" * _is_frozen(x) for name, x in named.items()})
    with torch.no_grad(), without_autocast():
        _broadcast([x for x in named.values() if not hasattr(x, "placements")], mesh, mesh.axes)
        for x in named.values():
            if hasattr(x, "placements"):
                _copy_pieces(x, mesh)
    mark(model)
    replica = default_mesh() if device_mesh is None else None  # data-parallel replicas keep their own draws
    sync_generators(mesh if replica is None else mesh_info_of(replica))
    return model


def _broadcast(tensors: list[Tensor], mesh: MeshInfo, axes: tuple[int, ...]) -> None:
    """From the first rank along `axes`. Neighbours of one dtype travel together."""
    root = mesh.rank_at(next(mesh.along(axes)))
    batches: list[list[Tensor]] = []
    filled = 0
    for x in sorted((x for x in tensors if x.numel()), key=lambda x: str(x.dtype)):
        if not batches or x.dtype is not batches[-1][0].dtype or filled + x.nbytes > BROADCAST_BYTES:
            batches.append([])
            filled = 0
        batches[-1].append(x)
        filled += x.nbytes
    for batch in batches:
        device = transport_device(mesh, batch[0].device)
        flat = torch.cat([x.to(device).reshape(-1) for x in batch])
        broadcast_in_place(flat, root, communicator_of(mesh, axes, device))
        for x, values in zip(batch, unflattened(flat, batch), strict=True):
            x.copy_(values)


def _is_copied(x: Tensor) -> bool:
    """Lazy and meta tensors have no values yet."""
    return not (nn.parameter.is_lazy(x) or x.is_meta)


def _copy_pieces(x: Any, mesh: MeshInfo) -> None:
    """Pieces differ on purpose along the mesh dims that split a ShardTensor or DTensor, and along no others."""
    own, device_mesh = mesh_info_of(x.device_mesh), root_of(x.device_mesh)
    axes = axes_within(own, mesh_info_of(device_mesh))
    if axes is None:
        axes, device_mesh = own.axes, x.device_mesh
    splitting = {axis for axis, placement in zip(axes, x.placements, strict=True) if placement != Replicate()}
    wide, piece = mesh_info_of(device_mesh), x.detach().to_local()
    for axis in wide.axes:
        if axis not in splitting and set(map(wide.rank_at, wide.along([axis]))) <= set(mesh.ranks):
            _broadcast([piece], wide, (axis,))


def _is_frozen(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) and not x.requires_grad


def _check_alike(mesh: MeshInfo, own: dict[str, str]) -> None:
    first, *others = from_all(mesh, own)
    for rank, other in zip(mesh.ranks[1:], others, strict=True):
        for ours, theirs in zip([*first.items(), None], [*other.items(), None], strict=False):
            if ours != theirs:
                found = [" ".join(entry) if entry else "nothing more" for entry in (ours, theirs)]
                raise ShardError(
                    f"sync got models that differ: rank {mesh.ranks[0]} has {found[0]} where rank {rank} has "
                    f"{found[1]}. Build the same model on every rank."
                )
