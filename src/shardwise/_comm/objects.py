"""Small Python values between ranks, and the devices that they travel from."""

from typing import TypeVar

import torch

from shardwise._comm.backend import gather_objects
from shardwise._comm.groups import communicator_of, user_group
from shardwise._layout import MeshInfo
from shardwise._torch.distributed import device_types

T = TypeVar("T")

_CPU = torch.device("cpu")


def transport_device(mesh: MeshInfo, wanted: torch.device) -> torch.device:
    """`wanted`, if the mesh's backend can send from there, and else this rank's device that it can send from."""
    types = device_types(user_group(mesh, 0))
    return wanted if wanted.type in types else torch.device(types[0])


def device_for_counts(mesh: MeshInfo, data: torch.device) -> torch.device:
    """The CPU if the mesh can send from there: reading counts off a GPU waits for all the work queued on it."""
    on_host = data.type == "cpu" or "cpu" in device_types(user_group(mesh, 0))
    return _CPU if on_host else data


def from_all(mesh: MeshInfo, value: T) -> list[T]:
    """Every rank's `value`, in the mesh's order."""
    comm = communicator_of(mesh, mesh.axes, transport_device(mesh, _CPU))
    values = gather_objects(value, comm)
    by_rank = dict(zip(comm.ranks, values, strict=True))
    return [by_rank[rank] for rank in mesh.ranks]
