"""Small Python values between ranks, and the devices that they travel from."""

from typing import TypeVar

import torch

from shardwise._comm.exchange import gather_objects
from shardwise._comm.groups import team_of, user_group
from shardwise._compat.distributed import device_types
from shardwise._sharding import Grid

T = TypeVar("T")

_CPU = torch.device("cpu")


def transport_device(grid: Grid, wanted: torch.device) -> torch.device:
    """`wanted`, if the grid's backend can send from there, and else this rank's device that it can send from."""
    types = device_types(user_group(grid, 0))
    return wanted if wanted.type in types else torch.device(types[0])


def device_for_counts(grid: Grid, data: torch.device) -> torch.device:
    """The CPU if the grid can send from there: reading counts off a GPU waits for all the work queued on it."""
    on_host = data.type == "cpu" or "cpu" in device_types(user_group(grid, 0))
    return _CPU if on_host else data


def from_all(grid: Grid, value: T) -> list[T]:
    """Every rank's `value`, in the grid's order."""
    team = team_of(grid, grid.axes, transport_device(grid, _CPU))
    values = gather_objects(value, team)
    by_rank = dict(zip(team.ranks, values, strict=True))
    return [by_rank[rank] for rank in grid.ranks]
