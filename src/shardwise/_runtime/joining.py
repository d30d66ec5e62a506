"""Makes the default process group: the ranks meet at a store, compare their devices, and choose one backend."""

import json
import os
import socket
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise._comm.store import unused_part_of
from shardwise._errors import ShardError
from shardwise._runtime.exits import destroy_world_at_exit
from shardwise._runtime.launch import Launch

_JOINED = "_SHARDWISE_JOINED"
"""This variable names the process that has joined a job, and its place there.

It tells a rank from its children, which inherit the launcher's variables.
"""


class RankDevice(NamedTuple):
    """The device that one rank computes on."""

    host: str
    type: str
    uuid: str = ""
    """This identifies a GPU. An index would not do: with one visible GPU each, all ranks have index 0."""


def join(launch: Launch, device_type: str, timeout: timedelta | None) -> None:
    device = _take_device(device_type, launch.local_rank)
    store = _store_of(launch, timeout or dist.default_pg_timeout)
    store.set(f"device/{launch.rank}", json.dumps(device))
    found = store.multi_get([f"device/{rank}" for rank in range(launch.size)])
    backend, warning = choose_backend([RankDevice(*json.loads(text)) for text in found])
    if warning and launch.rank == 0:
        warnings.warn(warning, stacklevel=3)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=launch.rank, world_size=launch.size)
    destroy_world_at_exit()


def choose_backend(devices: Sequence[RankDevice]) -> tuple[str, str]:
    """Return the backend for ranks with these devices, and a warning if it is a slow one."""
    kind = devices[0].type
    for rank, device in enumerate(devices):
        if device.type != kind:
            raise ShardError(
                f"init found rank 0 on {kind} (host {devices[0].host}), but rank {rank} on {device.type} (host "
                f'{device.host}). Let every rank see a GPU, or pass device_type="cpu" on all.'
            )
    if kind == "cpu":
        return "gloo", ""
    fast = dist.get_default_backend_for_device(kind)
    first_user: dict[RankDevice, int] = {}
    for rank, device in enumerate(devices):
        if first_user.setdefault(device, rank) != rank:
            return "gloo", (
                f"Ranks {first_user[device]} and {rank} share a GPU on {device.host}, which {fast.upper()} does not "
                "allow. All ranks use gloo instead, which sends GPU tensors through host memory and is much slower. "
                "For speed, start one rank for each GPU."
            )
    # Gloo too, so that host data need not pass through a device.
    return f"cpu:gloo,{kind}:{fast}", ""


def select_device(device_type: str, local_rank: int) -> int:
    """Make this rank's GPU current. A DeviceMesh would take the index `LOCAL_RANK`, whether it is visible or not."""
    count = torch.get_device_module(device_type).device_count()
    if not count:
        raise ShardError(
            f'init sees no {device_type} device on {socket.gethostname()}. Give it one, or pass device_type="cpu".'
        )
    # The device that torch 2.16 binds NCCL to, whichever is current.
    torch.accelerator.set_device_index(local_rank % count)
    return local_rank % count


def _take_device(device_type: str, local_rank: int) -> RankDevice:
    if device_type == "cpu":
        return RankDevice(socket.gethostname(), "cpu")
    index = select_device(device_type, local_rank)
    uuid = torch.get_device_module(device_type).get_device_properties(index).uuid
    return RankDevice(socket.gethostname(), device_type, str(uuid))


def _require_known(host: str) -> None:
    try:
        socket.getaddrinfo(host, None)
    except socket.gaierror as error:
        raise ShardError(
            f"init can find no address for {host!r}, the first node of the job ({error}). "
            "On all ranks, set MASTER_ADDR to the host name or IP address of rank 0."
        ) from error


def _store_of(launch: Launch, timeout: timedelta) -> dist.Store:
    """Connect to the job's store, and export the variables that torchrun would have set."""
    if launch.size == 1:
        return dist.HashStore()
    place = f"rank {launch.rank} of the job at {launch.address}:{launch.port}"
    process, _, taken = os.environ.get(_JOINED, "").partition(" ")
    if taken == place and process != str(os.getpid()):
        raise ShardError(
            f"init was called in a child of process {process}, which is {place}. A child, such as a DataLoader worker, "
            'is no rank. Call init under `if __name__ == "__main__":`, and let workers return plain tensors.'
        )
    if not os.environ.get("MASTER_ADDR"):  # a name that the user gave may come to exist, and torch waits for that
        _require_known(launch.address)
    # Torch reads these, and so do most training scripts.
    os.environ.update(launch.variables(), **{_JOINED: f"{os.getpid()} {place}"})
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    except dist.DistError as error:
        raise ShardError(
            f"init could not join as {place}, which has {launch.size} ranks. Check that all have started, that "
            f"MASTER_ADDR names the machine of rank 0, and that MASTER_PORT is free there. The store said: {error}"
        ) from error
    store.set_timeout(timeout)
    return unused_part_of(store, f"world-{launch.size}", launch.rank)
