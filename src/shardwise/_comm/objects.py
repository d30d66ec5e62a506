"""Small Python values between ranks, for set-up and for errors. Never on a hot path."""

from typing import TypeVar

import torch

from shardwise._comm.exchange import gather_objects
from shardwise._comm.groups import team_of
from shardwise._layout import Grid
from shardwise._torch.distributed import device_types, group_named

T = TypeVar("T")


def transport_device(grid: Grid, wanted: torch.device) -> torch.device:
    """`wanted`, if the grid's backend can send from there, and else this rank's device that it can send from."""
    types = device_types(group_named(grid.groups[0]))
    return wanted if wanted.type in types else torch.device(types[0])


def from_all(grid: Grid, value: T) -> list[T]:
    """Every rank's `value`, in the grid's order."""
    team = team_of(grid, grid.axes, transport_device(grid, torch.device("cpu")))
    values = gather_objects(value, team)
    by_rank = dict(zip(team.ranks, values, strict=True))
    return [by_rank[rank] for rank in grid.ranks]
