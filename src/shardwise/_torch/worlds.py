"""The default process group: its store, and a pretended one that takes its place for a while."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardwise._torch.compilations import meet_compiler
from shardwise._torch.guards import Guarded, guard_on

DEFAULT_MESH = Guarded[str]("default_mesh", "")
"""The key of the mesh that `init` has chosen."""
_GROUP_NUMBERS = count(1 << 30, 1 << 20)
"""Groups are registered under their numbers, and ours must not meet the user's."""


def world_store() -> tuple[dist.Store, int] | None:
    """The default group's store and this rank. None if there is no such group, or a pretended one."""
    world, groups = c10d._world.default_pg, c10d._world.pg_map
    backend, store = groups.get(world, ("fake", None))  # type: ignore[arg-type]
    return None if world is None or store is None or backend == "fake" else (store, world.rank())


def guard_on_world(frame: Any) -> None:
    """Have the graph that Dynamo is tracing compiled again for a new default group, or a new default mesh.

    Dynamo's own guards miss both: the new mesh may equal the old one, and code that it does not trace reads it.
    """
    meet_compiler()
    guard_on(frame, c10d.__name__, "_world._default_pg", "ID_MATCH")
    DEFAULT_MESH.get()


@contextmanager
def pretended_world(rank: int, size: int) -> Iterator[None]:
    """Be `rank` of `size` ranks that do not exist. The real groups are put aside untouched."""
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


def finished_work() -> Any:
    """What an op of `torch.ops.c10d` returns to be waited for."""
    return torch._C._distributed_c10d.FakeWork().boxed()
