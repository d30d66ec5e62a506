"""The registry of meshes, and the process groups that serve their axes.

`mesh_info_of` and `mesh_of_group` turn the user's DeviceMesh or process group into a `MeshInfo`, which is plain data
with a unique key. `communicator_of` goes the other way, from a `MeshInfo` and some of its axes to a process group.
"""

import dataclasses
import multiprocessing
import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.call_log import CallLog
from shardwise._comm.in_flight import keep_forever
from shardwise._comm.own_groups import PREFIX, destroy_own_groups, own_group, served_device
from shardwise._comm.watchdog import lost_rank, running_watchdog, stop_watching, watchdog
from shardwise._errors import ShardError
from shardwise._layout import MeshInfo
from shardwise._refusal import refusal
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.distributed import (
    backends_of,
    device_types,
    existing_groups,
    groups_of,
    guard_on_world,
    is_alive,
    options_of,
    real_object,
    resolve_process_group,
    timeout_in,
)
from shardwise._torch.dynamo import dynamo_frame
from shardwise._torch.patches import install
from shardwise._torch.tracing import unset_fake_temporarily

_KEEPS_SPLIT = "~"
"""This ends the key of a mesh whose `keeps_split` is set."""


class _Meshes(dict[str, MeshInfo]):
    def __missing__(self, key: str) -> MeshInfo:
        """Make a variant of a known mesh. A graph from a cache may name one that this process has not made yet."""
        if key.endswith(_KEEPS_SPLIT):
            return with_keeps_split(self[key.removesuffix(_KEEPS_SPLIT)], True)
        base, slash, factor = key.rpartition("/")
        if not slash:
            raise KeyError(key)
        return factored(self[base], *map(int, factor.split(":")))


MESHES = _Meshes()
"""All meshes by their keys, which is how compiled graphs and flattened tensors name them."""
DEVICE_TYPES: set[str] = set()
"""The device types of the meshes that have been used."""
_DEVICE_MESHES: dict[MeshInfo, DeviceMesh] = {}
_GROUPS: dict[MeshInfo, list[weakref.ref[dist.ProcessGroup]]] = {}
"""For each mesh, the default group and then the user's group along each axis.

Names would not do, since they recur once the default group is made anew.
"""
FACTORED: dict[MeshInfo, tuple[MeshInfo, int]] = {}
"""For each result of `factored`, this has the user's mesh and the axis that became two."""
_COMMUNICATORS: dict[tuple[MeshInfo, tuple[int, ...], str, bool], "Communicator"] = {}
ON_USE: list[Callable[..., None]] = []
"""These are called when this process starts to act as a rank, and with each process group that it communicates on."""
INHERITED: list[dist.ProcessGroup] = []
"""The groups of the processes that this one was forked from. Their threads do not run here."""

_FIX = "Use shardwise.DataLoader, whose samples may be shardwise.Lazy arrays, or use num_workers=0."
FORKED = (
    "This call communicates, but this process was forked from a rank, as a DataLoader worker is. "
    f"Only the rank itself can use its process groups. {_FIX}"
)


def hint_for_workers() -> str:
    """Return a sentence to add to an error about a missing process group, if this may be a spawned worker."""
    if multiprocessing.parent_process() is None or dist.is_initialized():
        return ""
    return f" If this process is a DataLoader worker, it is no rank and cannot join the job. {_FIX}"


def mesh_info_of(device_mesh: DeviceMesh) -> MeshInfo:
    """Return the one `MeshInfo` of a DeviceMesh. This raises if its process groups have been destroyed."""
    device_mesh = real_object(device_mesh)
    if not isinstance(device_mesh, DeviceMesh):
        raise refusal(f"Expected a DeviceMesh, but got {device_mesh!r}. Make one with init_device_mesh.")
    mesh = MESHES.get(vars(device_mesh).get("_shardwise_key", ""))
    if mesh is None:
        groups = _groups_of_mesh(device_mesh)
        here = device_mesh.get_coordinate()
        if here is None:
            raise refusal(f"Rank {dist.get_rank()} is not in {device_mesh}. Use a mesh on its own ranks only.")
        with disable_current_modes(), unset_fake_temporarily():
            ranks = device_mesh.mesh.flatten().tolist()
        mesh = _interned(device_mesh.shape, ranks, here, groups, device_mesh.mesh_dim_names)
        vars(device_mesh)["_shardwise_key"] = mesh.key
    elif not is_alive(_GROUPS[mesh][1]()):
        raise _destroyed()
    _DEVICE_MESHES[mesh] = device_mesh
    if frame := dynamo_frame():
        guard_on_world(frame)
    DEVICE_TYPES.add(device_mesh.device_type)
    return mesh


def _groups_of_mesh(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    if not dist.is_initialized():
        raise _destroyed()
    groups = [] if mesh.get_coordinate() is None else groups_of(mesh)
    for group in groups:
        require_alive(group)
    return groups


def require_alive(group: dist.ProcessGroup | None) -> None:
    if not is_alive(group):
        raise _destroyed()


def require_one_world(a: MeshInfo, b: MeshInfo) -> None:
    """Raise unless both meshes belong to one default group. In a new one, a rank may hold other rows."""
    if _GROUPS[a][0] is not _GROUPS[b][0]:
        raise _destroyed()


def _destroyed() -> ShardError:
    return refusal(
        "The process group of this tensor, mesh or compiled function has been destroyed. A new group does not take its "
        "place, since its ranks may be in another order. Finish with the tensor before that, or keep its to_local() "
        f"and pass that to ShardTensor.from_local with a new mesh.{hint_for_workers()}"
    )


def mesh_of_group(name: str, ranks: Sequence[int] | None = None) -> MeshInfo:
    """Return a process group as a mesh of one axis, with its ranks in the given order.

    The result has `names == ()`, which sets it apart from every mesh that comes from a DeviceMesh.
    """
    if frame := dynamo_frame():
        guard_on_world(frame)
    group = resolve_process_group(name)
    ranks = ranks or dist.get_process_group_ranks(group)
    return _interned([len(ranks)], ranks, [ranks.index(dist.get_rank())], [group], ())


def world_mesh() -> MeshInfo:
    return mesh_of_group(existing_groups()[0].group_name)


def group_with(ranks: Sequence[int]) -> str:
    """Return the name of the user's oldest process group that has exactly these ranks."""
    if not dist.is_initialized():
        raise refusal(f"There is no process group. Call shardwise.init() first.{hint_for_workers()}")
    for group in existing_groups():
        if sorted(dist.get_process_group_ranks(group)) == sorted(ranks) and not group.group_name.startswith(PREFIX):
            return group.group_name
    raise refusal(
        f"Rank {dist.get_rank()} is in no process group with the ranks {list(ranks)}. "
        "Create it first, on all ranks, with torch.distributed.new_group."
    )


def axis_of(mesh: MeshInfo, dim: Any) -> int:
    """Return the axis for a mesh dim that is given by its name or its index."""
    if dim in (mesh.names or ()):
        return (mesh.names or ()).index(dim)
    if type(dim) is int and -len(mesh.shape) <= dim < len(mesh.shape):
        return dim % len(mesh.shape)
    raise refusal(f"A mesh of shape {mesh.shape} has no dim {dim!r}. Use one of {[*mesh.axes, *(mesh.names or ())]}.")


def device_mesh_of(mesh: MeshInfo) -> DeviceMesh:
    return _DEVICE_MESHES[with_keeps_split(mesh, False)]


def user_group(mesh: MeshInfo, axis: int) -> dist.ProcessGroup:
    """Return the user's group along one axis, and raise if this process cannot communicate on it."""
    group = _GROUPS[mesh][1 + axis]()
    if group is None or not is_alive(group):
        raise _destroyed()
    if group in INHERITED:
        raise refusal(FORKED)
    return group


def transport_device(mesh: MeshInfo, wanted: torch.device) -> torch.device:
    """Return `wanted` if the mesh's backend can send from there, and else a device that it can send from."""
    types = device_types(user_group(mesh, 0))
    return wanted if wanted.type in types else torch.device(types[0])


def device_for_counts(mesh: MeshInfo, data: torch.device) -> torch.device:
    """Return the device from which to send sizes that go with tensors on `data`.

    That is the CPU if the mesh can send from there, since reading from a GPU waits for all the work queued on it.
    """
    on_host = data.type == "cpu" or "cpu" in device_types(user_group(mesh, 0))
    return torch.device("cpu") if on_host else data


def _interned(
    shape: Sequence[int], ranks: Sequence[int], here: Sequence[int], groups: Sequence[dist.ProcessGroup], names: Any
) -> MeshInfo:
    """Return the `MeshInfo` with these fields, and register it if it is new."""
    group_names = tuple(group.group_name for group in groups)
    fields = (tuple(shape), tuple(ranks), tuple(here), group_names, names and tuple(names))
    stem = f"{'x'.join(map(str, shape))}@{','.join(group_names)}#{zlib.crc32(repr(fields).encode()):08x}"
    made_with = [weakref.ref(group) for group in (existing_groups()[0], *groups)]
    # A mesh of a destroyed world keeps its key, so that plans and graphs that name it never serve the new one.
    keys = (f"{stem}+{earlier}" if earlier else stem for earlier in count())
    key = next(key for key in keys if key not in MESHES or _GROUPS[MESHES[key]] == made_with)
    if key not in MESHES:
        install("mesh")
        mesh = MeshInfo(key, *fields)
        _GROUPS[mesh], MESHES[key] = made_with, mesh
        if watchdog():  # a rank must answer for itself even if it never comes to a collective
            _announce_use()
    return MESHES[key]


def _announce_use(*groups: dist.ProcessGroup) -> None:
    for hook in ON_USE:
        hook(*groups)


def with_keeps_split(base: MeshInfo, keeps_split: bool) -> MeshInfo:
    """Return the variant of `base` with this value of `keeps_split`.

    The flag is part of the mesh so that every layout that an op derives inherits it, as do graphs and their keys.
    """
    if base.keeps_split == keeps_split:
        return base
    key = base.key + _KEEPS_SPLIT if keeps_split else base.key.removesuffix(_KEEPS_SPLIT)
    if key not in MESHES:
        mesh = dataclasses.replace(base, key=key, keeps_split=keeps_split)
        _GROUPS[mesh], MESHES[key] = _GROUPS[base], mesh
    return MESHES[key]


def factored(base: MeshInfo, axis: int, inner: int) -> MeshInfo:
    """Return `base` with `axis` divided into two axes, of which the second has `inner` ranks.

    For example, an axis of 8 ranks with `inner=2` becomes 4 x 2. Ops use such a mesh internally; no tensor lies on it.
    """
    key = f"{base.key}/{axis}:{inner}"
    if key not in MESHES:

        def spliced(items: Sequence[Any], *two: Any) -> tuple[Any, ...]:
            return *items[:axis], *two, *items[axis + 1 :]

        shape = spliced(base.shape, base.shape[axis] // inner, inner)
        here, names = spliced(base.coordinate, *divmod(base.coordinate[axis], inner)), base.groups
        mesh = MeshInfo(key, shape, base.ranks, here, spliced(names, names[axis], names[axis]), None, base.keeps_split)
        world, *groups = _GROUPS[base]
        _GROUPS[mesh] = [world, *spliced(groups, groups[axis], groups[axis])]
        FACTORED[mesh], MESHES[key] = (base, axis), mesh
    return MESHES[key]


class Communicator:
    """The process group and call log of the ranks that differ from this one along some mesh axes only.

    Gradient buckets have a process group of their own, so that a small call that backward waits for does not queue
    behind a bucket. Both groups' calls go into one log, since NCCL needs them to start in the same order on all ranks.
    """

    def __init__(self, mesh: MeshInfo, axes: tuple[int, ...], device: torch.device, for_buckets: bool) -> None:
        source, *_ = (user_group(mesh, axis) for axis in axes)
        world = existing_groups()[0]
        ranks, label = dist.get_process_group_ranks(source), str(source.group_name)
        """The members' world ranks, in the group's order."""
        if len({mesh.groups[axis] for axis in axes}) > 1 or mesh.count(axes) != len(ranks):
            ranks, label = sorted(map(mesh.rank_at, mesh.along(axes))), "joint"
            if len(ranks) == world.size() and backends_of(source) == backends_of(world):
                source, label = world, world.group_name
        # Tensors on the CPU get gloo beside a backend for GPUs only, as in the NCCL groups that trainers make.
        backend = backends_of(source).get(device.type, "gloo" if device.type == "cpu" else None)
        if backend is None:
            raise refusal(
                f"A tensor on {device.type} cannot travel over the backend {dist.get_backend_config(source)!r}. "
                "Move it to the mesh's device."
            )
        self.source = source
        """The user's group, whose backend and timeout this communicator has."""
        self.ranks = ranks
        """The members' world ranks, in the group's order."""
        self.rank = ranks.index(dist.get_rank())
        self.on_stream = device.type != "cpu" and backend != "gloo"
        """Whether a wait holds back a stream, and not the host."""
        self.pairwise = device.type == "cpu" or self.on_stream
        """Whether the backend can send this device's tensors from one rank to another."""
        self.has_tags = device.type == "cpu" and backend == "gloo"
        """Whether messages between two ranks pair up by a tag, and not by their order alone."""
        self.backend = backend
        self.connected = False
        """Whether all ranks have made a first call together, as NCCL needs before sends and receives."""
        self.source_options = options_of(source, served_device(source, device))
        self.options: Any = None
        """The backend's options of `group`, which hold its timeout. They are None until the group is made."""
        self.mesh, self.axes, self._label, self._device = mesh, axes, label, device
        self._suffix = "-buckets" if for_buckets else ""
        # The user may start collectives on several groups of their own in another order on each rank.
        in_one_order = mesh.names != () or source is world
        # Making a duplicate waits for the peers, so it needs one order. Without that, the user's group is used.
        self._uses_source = not in_one_order and device.type in backends_of(source)
        name = f"{label}-{in_one_order}-{zlib.crc32(repr(ranks).encode()):08x}"
        self.watchdog = watchdog() if len(ranks) > 1 else None
        """The check that the ranks are in step. It is None if they are fake, or if there is only one."""
        self.log = (self.watchdog.log if self.watchdog else CallLog)(name, ranks, dist.get_rank(), in_one_order)

    @property
    def on_host(self) -> "Communicator":
        """The communicator among the same ranks for tensors on the CPU."""
        return communicator_of(self.mesh, self.axes, torch.device("cpu"))

    @cached_property
    def group(self) -> dist.ProcessGroup:
        """The process group that the collectives run on.

        The first collective makes it after it has entered the log, so that the watchdog notices peers that never come.
        """
        group = self.source if self._uses_source else self._duplicate()
        if self.backend != "fake":
            _announce_use(group)
        if self.watchdog:
            (self.watchdog.users_groups if self._uses_source else self.watchdog.groups).add(group)
            self.log.on_stream |= self.on_stream
        return group

    def _duplicate(self) -> dist.ProcessGroup:
        if self.source_options is not None:  # else this world is fake, and the real one only seems destroyed
            _forget_destroyed(self.ranks)
        try:
            group = own_group(self.ranks, self.source, self._label + self._suffix, self.backend, self._device)
        except RuntimeError as error:
            raise lost_rank(error) from error
        if self.source_options is not None:
            group.set_timeout(timeout_in(self.source_options))
            self.options = options_of(group, self._device)
        return group

    def destroy(self) -> None:
        """Destroy the group, unless it spans several of the user's groups. Other meshes may share such a one."""
        if self._label != "joint":
            if self.watchdog:
                self.watchdog.logs.pop(self.log.name, None)
            if is_alive(vars(self).get("group")):
                dist.destroy_process_group(self.group)


def communicator_of(
    mesh: MeshInfo, axes: tuple[int, ...], device: torch.device, for_buckets: bool = False
) -> Communicator:
    """Return the communicator along `axes` for tensors on `device`, with the current timeout of the user's group."""
    comm = _COMMUNICATORS.get((mesh, axes, device.type, for_buckets))
    if comm is None or not is_alive(comm.source):
        comm = _COMMUNICATORS[mesh, axes, device.type, for_buckets] = Communicator(mesh, axes, device, for_buckets)
    elif comm.options is not None and timeout_in(comm.options) != timeout_in(comm.source_options):
        comm.group.set_timeout(timeout_in(comm.source_options))
    return comm


def _forget_destroyed(ranks: list[int]) -> None:
    """Destroy our duplicates of the user's destroyed groups.

    NCCL may wait for the peers when it destroys a group, so this is done where all of `ranks` are known to be present.
    """
    for key, comm in list(_COMMUNICATORS.items()):
        if not is_alive(comm.source) and (comm.ranks == ranks or not is_alive(vars(comm).get("group"))):
            del _COMMUNICATORS[key]
            comm.destroy()


def reset_after_divergence() -> None:
    """If the ranks have diverged, drop the groups that were disconnected, so that the next calls make new ones."""
    if (check := running_watchdog()) and check.poll():
        stop_watching()
        watchdog()
        _COMMUNICATORS.clear()
        destroy_own_groups()


def _forget_communicators() -> None:
    """Drop the communicators in a forked child, so that each collective there reaches the error in `user_group`."""
    keep_forever(list(_COMMUNICATORS.values()))
    _COMMUNICATORS.clear()


os.register_at_fork(after_in_child=_forget_communicators)
