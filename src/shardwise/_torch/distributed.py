"""Process groups, meshes, placements, and what trains with them."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.distributed_c10d import _world
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.optim import optimizer
from torch.utils import _foreach_utils

from shardwise._torch.versions import before

__all__ = ["StridedShard"]


def group_named(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def default_group() -> dist.ProcessGroup | None:
    return _world.default_pg


def existing_groups() -> list[dist.ProcessGroup]:
    """The groups that this rank is in, oldest first."""
    return list(_world.pg_map)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    """None for a pretended group, which has no options."""
    return getattr(group._get_backend(device).options, "_timeout", None)


def new_group_among(ranks: Sequence[int], like: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """A group with the backend and timeout of `like`, made by its members alone."""
    timeout = timeout_of(like, device)
    # Torch names groups by a counter that all ranks must share, and the other ranks are not here.
    count, _world.group_count = _world.group_count, -1
    # A world that is bound to a device would split its NCCL communicator, which takes all of its ranks.
    world = existing_groups()[0]
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group = dist.new_group(
            list(ranks), timeout, dist.get_backend(like), use_local_synchronization=True, device_id=like.bound_device_id
        )
        return cast(dist.ProcessGroup, group)
    finally:
        _world.group_count, world.bound_device_id = count, bound


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    return group._get_backend(device).name()


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Those that the group has a backend for."""
    return [device.type for device in group._device_types]


def current_mesh() -> DeviceMesh:
    """The mesh of the innermost `with mesh:`."""
    return _mesh_resources.get_current_mesh()  # type: ignore[no-any-return]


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
    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(kind)  # type: ignore[arg-type]


def fsdp_stand_ins() -> set[int]:
    """The ids of the plain parameters that FSDP2 puts into its modules while they are unsharded."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    states = [state() for state in list(_module_state_mapping.values())]
    groups = [group for state in states if isinstance(state, FSDPState) for group in _param_groups(state)]
    return {id(p._unsharded_param) for group in groups for p in group.fsdp_params if hasattr(p, "_unsharded_param")}


def _param_groups(state: Any) -> list[Any]:
    if before("2.12"):
        return [state._fsdp_param_group] if state._fsdp_param_group else []
    return state._fsdp_param_groups  # type: ignore[no-any-return]
