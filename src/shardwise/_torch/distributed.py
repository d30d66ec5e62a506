"""The insides of `torch.distributed`: process groups, meshes, a fake world, and the stagers of `async_save`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from operator import attrgetter
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.distributed_c10d import _world
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

from shardwise._torch.dynamo import Guarded, guard_on, mark_compilation
from shardwise._torch.patches import replaces

__all__ = ["StridedShard"]


resolve_process_group: Callable[..., dist.ProcessGroup] = _resolve_process_group


def default_group() -> dist.ProcessGroup | None:
    return _world.default_pg


def existing_groups() -> list[dist.ProcessGroup]:
    """Return the process groups that this rank is in, oldest first."""
    return list(_world.pg_map)


def is_alive(group: dist.ProcessGroup | None) -> bool:
    """Return whether `group` has not been destroyed. A new group with its name does not count."""
    return group in c10d._pg_map


def groups_of(mesh: DeviceMesh) -> list[dist.ProcessGroup]:
    """Return the groups that `mesh` was made with.

    Its own `get_group` looks them up by names, which recur in a new world.
    """
    made_with = mesh._get_root_mesh()._pg_registry
    return [made_with.get(name) or resolve_process_group(name) for name in mesh._dim_group_names]


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return _world.pg_map[group][1]


def options_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the backend's own options, whose timeout is thus always the current one, or None for a fake group."""
    options = getattr(group._get_backend(device), "options", None)
    return options if hasattr(options, "_timeout") and backends_of(group)[device.type] != "fake" else None


timeout_in = attrgetter("_timeout")
"""Read the timeout from the result of `options_of`, without a Python call."""


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    options = options_of(group, device)
    return None if options is None else cast(timedelta, timeout_in(options))


def new_group_among(
    ranks: Sequence[int], name: str, backend: str, store: dist.Store, timeout: timedelta, device: torch.device | None
) -> dist.ProcessGroup:
    """Make a group among its members alone. Torch destroys it with the world, but never picks it for these ranks.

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
    """Return the name of the group's backend for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Return the types of device for which the group has a backend."""
    return [device.type for device in group._device_types]


def calls_started(group: dist.ProcessGroup) -> int:
    """Return a count that grows with each call on the group, or 0 if its backends keep none."""
    try:
        backends: list[Any] = [group._get_backend(device) for device in group._device_types]
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    except RuntimeError:
        return 0


def current_mesh() -> DeviceMesh:
    """Return the mesh of the innermost `with mesh:`."""
    return _mesh_resources.get_current_mesh()


def real_object(value: Any) -> Any:
    """Return the mesh or group itself, where traced code has been handed a fake object for it."""
    return getattr(value, "real_obj", value)


def is_async_collective_tensor(x: torch.Tensor) -> bool:
    """Return whether `x` is the result of one of torch's functional collectives, which may still be in flight."""
    return isinstance(x, AsyncCollectiveTensor)


DEFAULT_MESH = Guarded[str]("default_mesh", "")
"""The key of the mesh that `init` has chosen."""
_GROUP_NUMBERS = count(1 << 30, 1 << 20)
"""Where each fake world starts to number its groups, whose names must differ from those of the user's."""


def world_store() -> tuple[dist.Store, int] | None:
    """Return the default group's store and this rank, or None if there is no such group or it is a fake one."""
    if (world := _world.default_pg) is None:
        return None
    backend, store = _world.pg_map.get(world, ("fake", None))
    return None if store is None or backend == "fake" else (store, world.rank())


def guard_on_world(frame: Any) -> None:
    """Have the graph that Dynamo is tracing compiled again for a new default group, or a new default mesh.

    Dynamo's own guards miss both: the new mesh may equal the old one, and code that it does not trace reads it.
    """
    mark_compilation()
    guard_on(frame, c10d.__name__, "_world._default_pg", "ID_MATCH")
    DEFAULT_MESH.get()


@contextmanager
def fake_world(rank: int, size: int) -> Iterator[None]:
    """Act as `rank` in a world of `size` ranks that do not exist. The real groups are put aside untouched."""
    import torch.testing._internal.distributed.fake_pg  # registers the backend

    state, hook, world = vars(c10d), sys.excepthook, c10d._world.default_pg
    # Read as attributes, so that the check at import sees them.
    tables = {
        "_pg_map": c10d._pg_map,
        "_pg_names": c10d._pg_names,
        "_pg_group_ranks": c10d._pg_group_ranks,
        "_pg_backend_config": c10d._pg_backend_config,
        "_tags_to_pg": c10d._tags_to_pg,
        "_pg_to_tag": c10d._pg_to_tag,
    }
    saved = {
        **tables,
        "_group_count": c10d._group_count,
        "_backend": c10d._backend,
        "_default_pg_init_method": c10d._default_pg_init_method,
    }
    state.update({name: {} for name in tables}, _group_count=next(_GROUP_NUMBERS))
    own = dict(vars(c10d._world))
    vars(c10d._world).update(vars(c10d._World()))
    try:
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
        yield
    finally:
        for name in c10d._pg_names.values():
            torch._C._distributed_c10d._unregister_process_group(name)
        state.update(saved)
        vars(c10d._world).update(own)
        c10d._update_default_pg(world)
        sys.excepthook = hook


def fake_work() -> Any:
    """Return a finished work object, such as an op of `torch.ops.c10d` returns to be waited for."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def stage_by_piece(kind: type, piece_of: Callable[[Any], Tensor], staged: Callable[[Any, Tensor], Tensor]) -> None:
    """Have the stagers of `async_save` copy `piece_of(x)` for an `x` of this type, and keep `staged(x, copy)`."""

    @replaces("stager")
    def offload_tensor(offload: Any, stager: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not kind:
            return offload(stager, x, *args, **kwargs)
        memo, *rest = args
        options = dict(zip(["non_blocking"], rest), **kwargs)
        return staged(x, stager.deepcopy_with_tensor_offload(piece_of(x), memo, **options))

    def has_any(value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return type(value) is kind or any(map(has_any, items))

    def mapped(change: Callable[[Any, Any], Tensor], value: Any, other: Any) -> Any:
        """Return `other`, which has the structure of `value`, changed wherever `value` has a tensor of the type."""
        if not has_any(value):
            return other
        if isinstance(value, dict):
            return {key: mapped(change, item, other[key]) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [mapped(change, *pair) for pair in zip(value, other, strict=True)]
            return items if isinstance(value, list) else tuple(items)
        return change(value, other)

    @replaces("blocking stager")
    def stage_pieces(stage: Any, stager: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        pieces = mapped(lambda x, _: piece_of(x), state_dict, state_dict)
        return mapped(staged, state_dict, stage(stager, pieces, *args, **kwargs))
