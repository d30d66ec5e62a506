"""`shardwise.sync` and `no_sync`, which make a model equal on all ranks and choose when its gradients are summed."""

import io
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from shardwise._comm.backend import all_gather_object, broadcast_in_place
from shardwise._comm.groups import communicator_of, mesh_info_of, transport_device, world_mesh
from shardwise._comm.reduce import batches_of
from shardwise._comm.submeshes import axes_within
from shardwise._comm.watchdog import watchdog
from shardwise._errors import ShardError
from shardwise._layout import MeshInfo
from shardwise._ops.norm.synced import count_plain_inputs_as_torch_does, count_plain_inputs_once
from shardwise._runtime.start import default_mesh, sync_generators
from shardwise._tensor.backward import stop_keeping_gradient_plain
from shardwise._tensor.weight_grads.accumulation import keeping_gradients
from shardwise._tensor.weight_grads.deadlines import is_synced, mark_synced, unmark_synced
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.functions import renew_aliases
from shardwise._torch.tensors import unflatten_dense_tensors

Model = TypeVar("Model", bound=nn.Module)

BROADCAST_BYTES = 1 << 25


def sync(model: Model, device_mesh: DeviceMesh | None = None) -> Model:
    """Give all ranks the first rank's parameters, buffers and random state, and return `model`.

    From then on, the parameters' gradients are summed in buckets while backward goes on. `split` calls this for you.

    Args:
        model: The module. Its tensors must have the same names, shapes and dtypes on all ranks.
        device_mesh: The ranks to make equal. By default all ranks of the job get the weights, and the random state is
            copied only within each replica.
    """
    if device_mesh is None and not dist.is_initialized():
        return model
    mesh = world_mesh() if device_mesh is None else mesh_info_of(device_mesh)
    if check := watchdog():
        check.adopt_thread()
    named = {name: x for name, x in (*model.named_parameters(), *model.named_buffers()) if _is_copied(x)}
    _check_alike(mesh, {name: f"{tuple(x.shape)} {x.dtype}" + ", frozen" * _is_frozen(x) for name, x in named.items()})
    with torch.no_grad(), DisableAutocast():
        plain = [x for x in named.values() if not hasattr(x, "placements")]
        _broadcast([x for x in plain if _is_dense(x)], mesh, mesh.axes)
        _broadcast_stored([x for x in plain if not _is_dense(x)], mesh)
        for x in named.values():
            if hasattr(x, "placements"):
                _copy_pieces(x, mesh)
    mark_synced(model)
    renew_aliases([*model.modules(), *{type(module) for module in model.modules()}])
    replica = default_mesh() if device_mesh is None else None  # data-parallel replicas keep their own draws
    in_step = mesh if replica is None else mesh_info_of(replica)
    sync_generators(in_step)
    count_plain_inputs_once(model, in_step)
    return model


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which `backward()` adds to the gradients of `model` without summing them over the ranks.

    The first `backward()` outside it sends what has accumulated, once. Reading `.grad` before that sends it too, so all
    ranks must make such a read. This concerns only the ranks that split a sample: with DDP, enter its `no_sync` too.
    """
    if not isinstance(model, nn.Module):
        raise ShardError(f"no_sync takes the nn.Module whose gradients accumulate, but got a {type(model).__name__}.")
    if not dist.is_initialized():
        return nullcontext()
    if not any(map(is_synced, model.modules())):
        mark_synced(model)
    return keeping_gradients(model)


def unsync(model: nn.Module) -> None:
    """Remove the marks and hooks that `sync`, and ops on ShardTensors, have left on a model."""
    unmark_synced(model)
    count_plain_inputs_as_torch_does(model)
    for parameter in model.parameters():
        stop_keeping_gradient_plain(parameter)


def _broadcast(tensors: list[Tensor], mesh: MeshInfo, axes: tuple[int, ...]) -> None:
    """Give the tensors the values that they have on the first rank along `axes`, in batches of one dtype."""
    root = mesh.rank_at(next(mesh.along(axes)))
    for batch in batches_of(tensors, BROADCAST_BYTES):
        device = transport_device(mesh, batch[0].device)
        flat = torch.cat([x.to(device).reshape(-1) for x in batch])
        broadcast_in_place(flat, root, communicator_of(mesh, axes, device))
        for x, values in zip(batch, unflatten_dense_tensors(flat, batch), strict=True):
            once = tuple(slice(None if step else 1) for step in x.stride())  # an expanded tensor refuses a write
            x[once].copy_(values[once])


def _broadcast_stored(tensors: list[Tensor], mesh: MeshInfo) -> None:
    """Broadcast sparse and quantized tensors as `torch.save` stores them, since their size differs between ranks."""
    if not tensors:
        return
    stream = io.BytesIO()
    torch.save([x.detach() for x in tensors], stream)
    stored = torch.empty(all_gather_object(mesh, stream.tell())[0], dtype=torch.uint8, device="cpu")
    if mesh.index(mesh.axes) == 0:
        stored = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    _broadcast([stored], mesh, mesh.axes)
    for x, first in zip(tensors, torch.load(io.BytesIO(stored.numpy().data), map_location="cpu"), strict=True):
        if x.layout not in (torch.strided, torch.sparse_coo):  # these copy only into room for as many elements
            x.resize_as_sparse_(first.to(x.device))
        x.copy_(first.to(x.device))


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_quantized


def _is_copied(x: Tensor) -> bool:
    """Whether `x` has values to copy. Lazy and meta tensors have none yet."""
    return not (nn.parameter.is_lazy(x) or x.is_meta)


def _copy_pieces(x: Any, mesh: MeshInfo) -> None:
    """Broadcast the piece of a ShardTensor or DTensor along the mesh dims that replicate it."""
    own, device_mesh = mesh_info_of(x.device_mesh), x.device_mesh._get_root_mesh()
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
    """Raise on all ranks unless they have the same names, shapes and dtypes in `own`."""
    first, *others = all_gather_object(mesh, own)
    for rank, other in zip(mesh.ranks[1:], others, strict=True):
        for ours, theirs in zip([*first.items(), None], [*other.items(), None], strict=False):
            if ours != theirs:
                found = [" ".join(entry) if entry else "nothing more" for entry in (ours, theirs)]
                raise ShardError(
                    f"sync got models that differ: rank {mesh.ranks[0]} has {found[0]} where rank {rank} has "
                    f"{found[1]}. Build the same model on every rank."
                )
