"""`shardwise.init`, which joins the ranks, and the default mesh that it chooses."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise._comm.backend import all_gather_object
from shardwise._comm.groups import (
    FORKED,
    INHERITED,
    communicator_of,
    hint_for_workers,
    mesh_info_of,
    reset_after_divergence,
    transport_device,
)
from shardwise._comm.watchdog import watchdog
from shardwise._errors import ShardError
from shardwise._layout import MeshInfo
from shardwise._refusal import refusal
from shardwise._runtime.joining import join, select_device
from shardwise._runtime.launch import launch_of
from shardwise._runtime.replicas import host_states, set_host_states
from shardwise._torch.distributed import DEFAULT_MESH, default_group, existing_groups

_default: tuple[DeviceMesh, object] | None = None
"""The default mesh, and the default process group that it belongs to."""
_joined: tuple[str, object] | None = None
"""The type of device that `init` made a world for, and that world."""


def init(
    shape: int | Sequence[int] | None = None,
    names: Sequence[str] | None = None,
    *,
    split: str | Sequence[str] | None = None,
    timeout: float | timedelta | None = None,
    device_type: str | None = None,
) -> DeviceMesh:
    """Connect the ranks that torchrun, srun or mpirun has started, and return their mesh.

    An existing process group is used as it is. Under plain `python` the job has one rank, whatever `shape` asks for.
    After the ranks have diverged and each has raised, another call on all of them lets them communicate again.

    Args:
        shape: The shape of the mesh, in which one size may be -1. By default it has one dim.
        names: The names of the mesh's dims.
        split: The names of the mesh dims that split inputs, by default all. They form the default mesh, whose ranks get
            the same state in their global random generators. The other dims are for data parallelism.
        timeout: How long to wait for the ranks to start, and later for a rank that has stopped responding, in seconds
            or as a `timedelta`. The default is torch's.
        device_type: "cuda" or "cpu". The default is "cuda" if there is a GPU, unless an existing group lacks NCCL.
    """
    global _default, _joined
    if default_group() in INHERITED:
        raise ShardError(FORKED)
    timeout = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    device_type = device_type or _best_device()
    reset_after_divergence()
    launch = None if dist.is_initialized() else launch_of(os.environ)
    count = launch.size if launch else dist.get_world_size()
    shape = _mesh_shape([count] if shape is None else [shape] if isinstance(shape, int) else list(shape), count)
    chosen = _split_dims(shape, names, split)
    if launch:
        join(launch, device_type, timeout)
        _joined = device_type, default_group()
    elif device_type == "cuda" and torch.cuda.is_available() and not torch.cuda.is_initialized():
        select_device(device_type, int(os.environ.get("LOCAL_RANK", dist.get_rank())))
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=tuple(names) if names else None)
    if timeout:
        for group in (existing_groups()[0], *mesh.get_all_groups()):
            group.set_timeout(timeout)
    if check := watchdog():
        check.adopt_thread()
    _connect(mesh_info_of(mesh))
    _default = mesh[chosen] if chosen else mesh, default_group()
    DEFAULT_MESH.set(mesh_info_of(_default[0]).key)
    sync_generators(mesh_info_of(_default[0]))
    return mesh


def default_mesh() -> DeviceMesh | None:
    return _default[0] if _default is not None and _default[1] is default_group() else None


@contextmanager
def as_default(mesh: DeviceMesh) -> Iterator[None]:
    global _default
    before, _default = _default, (mesh, default_group())
    try:
        yield
    finally:
        _default = before


def mesh_for(caller: str, given: DeviceMesh | None) -> DeviceMesh:
    """Return the `given` mesh or else the default one, and raise in the name of `caller` if there is neither."""
    mesh = default_mesh() if given is None else given
    if mesh is None:
        raise refusal(
            f"{caller} has no mesh to split over. Call shardwise.init() first, or pass device_mesh."
            + hint_for_workers()
        )
    return mesh


def sync_generators(mesh: MeshInfo) -> None:
    """Give the generators of Python, numpy, the CPU and this rank's GPU the states that they have on the first rank."""
    on_gpu = "nccl" in dist.get_backend_config() or torch.cuda.is_initialized()
    is_first = mesh.index(mesh.axes) == 0
    own = (host_states(), torch.cuda.get_rng_state() if on_gpu else None) if is_first else (None, None)
    host, gpu = all_gather_object(mesh, own)[0]
    if host is not None:  # in a fake world, each rank gets its own value back
        set_host_states(host)
    if on_gpu and gpu is not None:
        torch.cuda.set_rng_state(gpu)


def _connect(mesh: MeshInfo) -> None:
    """Make our groups on the host now, so that no later collective has to wait for that."""
    cpu = torch.device("cpu")
    for axes in [*((axis,) for axis in mesh.axes), mesh.axes] if transport_device(mesh, cpu) == cpu else ():
        _ = communicator_of(mesh, axes, cpu).group


def _best_device() -> str:
    if _joined is not None and _joined[1] is default_group():
        return _joined[0]
    usable = not dist.is_initialized() or "nccl" in dist.get_backend_config()
    return "cuda" if usable and torch.cuda.is_available() else "cpu"


def _mesh_shape(shape: list[int], count: int) -> tuple[int, ...]:
    """Check `shape` against `count` ranks, and resolve its -1.

    A lone rank takes any shape as ones, so that a script for many ranks also runs under plain `python`.
    """
    known = math.prod(n for n in shape if n != -1)
    valid = bool(shape) and shape.count(-1) <= 1 and all(type(n) is int and (n > 0 or n == -1) for n in shape)
    if not valid or (count > 1 and (count % known if -1 in shape else count != known)):
        raise ShardError(
            f"init cannot lay {count} rank(s) out as a mesh of shape {tuple(shape)}. "
            "The sizes must multiply to the number of ranks; one of them may be -1."
        )
    return tuple(1 if count == 1 else count // known if n == -1 else n for n in shape)


def _split_dims(
    shape: Sequence[int], names: Sequence[str] | None, split: str | Sequence[str] | None
) -> tuple[str, ...]:
    """Check the names of the mesh dims, and return those in `split`, in the mesh's order."""
    if names is not None and (isinstance(names, str) or len(set(names)) != len(shape)):
        raise ShardError(f"init needs a sequence of {len(shape)} different name(s), one a mesh dim, but got {names!r}.")
    wanted = [split] if isinstance(split, str) else list(split or ())
    if unknown := [name for name in wanted if name not in (names or ())]:
        raise ShardError(f"init is to split over {unknown}, but the mesh dims are named {names!r}. Use those names.")
    return tuple(name for name in names or () if name in wanted)
