"""Process groups that only shardwise uses.

Collectives pair up by their order within a group. On a group of the user's, ours would get mixed up with those of any
other thread, such as the one that `dcp.async_save` starts. So the default group and each group of a mesh have a
duplicate, made at its first use.
"""

import os
import zlib
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise._comm.exits import watch_at_exit
from shardwise._compat.dispatcher import without_modes
from shardwise._compat.distributed import backends_of, existing_groups, new_group_among, store_of, timeout_of

PREFIX = "shardwise-"
"""Of their names."""

_CPU = torch.device("cpu")
_TIME_TO_CONNECT = timedelta(minutes=5)


def own_group(ranks: Sequence[int], like: dist.ProcessGroup, label: str, device: torch.device) -> dist.ProcessGroup:
    """The group of `ranks` that goes by `label`, with the backend that `like` has for `device`.

    All of `ranks` must ask at the same point: the first call makes the group, and waits for them.
    """
    backend, same_ranks = backends_of(like)[device.type], list(ranks) == dist.get_process_group_ranks(like)
    if backend in ("fake", "mpi") and same_ranks:  # one sends nothing, and the other cannot be made by its members
        return like
    name = f"{PREFIX}{label}-{backend}-{zlib.crc32(repr(list(ranks)).encode()):08x}"
    for group in existing_groups():
        if group.group_name == name:
            return group
    world, timeout = existing_groups()[0], timeout_of(like, device) or dist.default_pg_timeout
    if _meet(ranks, like if same_ranks else world, zlib.crc32(name.encode()) >> 1, timeout):
        timeout = _TIME_TO_CONNECT
    store = unused_part_of(store_of(world), name, world.rank())
    group = new_group_among(ranks, name, backend, store, timeout, None if device == _CPU else like.bound_device_id)
    if backend != "fake":
        watch_at_exit(group)
    return group


def unused_part_of(store: dist.Store, name: str, rank: int) -> dist.Store:
    """Torchrun's store outlives restarts and destroyed groups, whose keys hold addresses that nobody answers at."""
    prefix = f"shardwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/uses/{rank}', 1)}", store)


def _meet(ranks: Sequence[int], through: dist.ProcessGroup, tag: int, timeout: timedelta) -> bool:
    """Wait for `ranks`, if `through` has gloo. Unlike the store, its connections tell at once that a peer has exited.

    Messages with a tag of their own pair up whatever collectives other threads make on `through`.
    """
    if backends_of(through).get("cpu") != "gloo":
        return False
    peers = [dist.get_group_rank(through, rank) for rank in ranks if rank != dist.get_rank()]
    with without_modes():
        works = [
            call([torch.zeros(1, dtype=torch.uint8, device=_CPU)], peer, tag)
            for call in (through.recv, through.send)
            for peer in peers
        ]
    for work in works:
        work.wait(timeout)
    return True
