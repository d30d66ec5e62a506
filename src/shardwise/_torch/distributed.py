"""Process groups, meshes, placements, and what trains with them."""

from collections.abc import Sequence
from datetime import timedelta
from operator import attrgetter
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.distributed_c10d import _world
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

from shardwise._torch.patches import changes

__all__ = ["StridedShard"]


def group_named(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def default_group() -> dist.ProcessGroup | None:
    return _world.default_pg


def existing_groups() -> list[dist.ProcessGroup]:
    """The groups that this rank is in, oldest first."""
    return list(_world.pg_map)


def is_alive(group: dist.ProcessGroup | None) -> bool:
    """False once it is destroyed, even if a new group has its name."""
    return group in c10d._pg_map


def groups_of(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    """Those that the mesh was made with. `get_group` looks them up by their names, which recur in a new world."""
    made_with = root_of(mesh)._pg_registry
    return [made_with.get(name) or group_named(name) for name in mesh._dim_group_names]


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return _world.pg_map[group][1]


def options_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The backend's own object, so its timeout is always the current one. None for a pretended group."""
    options = getattr(group._get_backend(device), "options", None)
    return options if hasattr(options, "_timeout") and backends_of(group)[device.type] != "fake" else None


timeout_in = attrgetter("_timeout")
"""Of `options_of` a group."""


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    options = options_of(group, device)
    return None if options is None else cast(timedelta, timeout_in(options))


def new_group_among(
    ranks: Sequence[int], name: str, backend: str, store: dist.Store, timeout: timedelta, device: torch.device | None
) -> dist.ProcessGroup:
    """A group made by its members alone, which torch ends with the world but never picks for these ranks.

    `new_group` would name it by how many groups this rank has, on which the members need not agree.
    """
    # A world that is bound to a device would split its NCCL communicator, which takes all of its ranks.
    with patch.object(c10d, "_get_split_source", return_value=None):
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            store,
            cast(Any, name),
            timeout=timeout,
            pg_tag=name,
            device_id=device,
            group_desc="shardwise",
        )
    made = cast(dist.ProcessGroup, group)
    _world.pg_group_ranks[made] = {rank: index for index, rank in enumerate(ranks)}
    return made


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of its backend for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Those that the group has a backend for."""
    return [device.type for device in group._device_types]


def calls_started(group: dist.ProcessGroup) -> int:
    """A count that grows with each call on the group, or 0 if its backends keep none."""
    try:
        backends: list[Any] = [group._get_backend(device) for device in group._device_types]
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    except RuntimeError:
        return 0


def current_mesh() -> DeviceMesh:
    """The mesh of the innermost `with mesh:`."""
    return _mesh_resources.get_current_mesh()


def real_object(value: Any) -> Any:
    """A mesh or group itself. Traced code is handed a stand-in for it."""
    return getattr(value, "real_obj", value)


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that `mesh` was sliced from, or itself."""
    return mesh._get_root_mesh()


def is_in_flight(x: torch.Tensor) -> bool:
    """Whether `x` is torch's stand-in for the result of a collective."""
    return isinstance(x, AsyncCollectiveTensor)


def allow_foreach(kind: type) -> None:
    """As DTensor does. Otherwise one such parameter puts optimizers and clipping on their slow loops."""

    @changes("foreach in optimizers", "foreach in clipping")
    def add(types: list[type]) -> list[type]:
        types.append(kind)
        return types
