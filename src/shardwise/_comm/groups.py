"""From meshes and process groups to grids, and back to the group that spans some axes of a grid."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.refusal import refusal
from shardwise._layout import Grid
from shardwise._torch.dispatcher import without_modes
from shardwise._torch.distributed import (
    backend_name,
    default_group,
    existing_groups,
    group_named,
    new_group_among,
    real_object,
)
from shardwise._torch.tracing import untraced

GRIDS: dict[str, Grid] = {}
"""Compiled graphs and flattened tensors name a grid by its key."""
_MESHES: dict[Grid, DeviceMesh] = {}
_TEAMS: dict[tuple[Grid, tuple[int, ...], str], "Team"] = {}
_JOINT_GROUPS: dict[tuple[tuple[int, ...], str], dist.ProcessGroup] = {}


def grid_of(mesh: DeviceMesh) -> Grid:
    """Every use of a mesh passes through here, so this is also where a GPU mesh keeps backward on its thread."""
    mesh = real_object(mesh)
    if not isinstance(mesh, DeviceMesh):
        raise refusal(f"Expected a DeviceMesh, but got {mesh!r}. Make one with init_device_mesh.")
    grid = GRIDS.get(vars(mesh).get("_shardwise_key", ""))
    if grid is None:
        here = mesh.get_coordinate()
        if here is None:
            raise refusal(f"Rank {dist.get_rank()} is not in {mesh}. Use a mesh on its own ranks only.")
        with without_modes(), untraced():
            ranks = mesh.mesh.flatten().tolist()
        groups = [mesh.get_group(axis).group_name for axis in range(mesh.ndim)]
        grid = _interned(mesh.shape, ranks, here, groups, mesh.mesh_dim_names)
        vars(mesh)["_shardwise_key"] = grid.key
    _MESHES[grid] = mesh
    if mesh.device_type != "cpu":
        # Backward runs nodes in order of their numbers, and each thread numbers its own. Were a second derivative's
        # nodes made on autograd's device thread, ranks that make fewer would run the collectives in another order.
        torch.autograd.set_multithreading_enabled(False)
    return grid


def grid_of_group(name: str, ranks: Sequence[int] | None = None) -> Grid:
    """A process group as a grid of one axis, with its ranks in the given order."""
    ranks = ranks or dist.get_process_group_ranks(group_named(name))
    return _interned([len(ranks)], ranks, [ranks.index(dist.get_rank())], [name], None)


def world_grid() -> Grid:
    return grid_of_group(existing_groups()[0].group_name)


def group_with(ranks: Sequence[int]) -> str:
    """The name of the oldest process group that has exactly these ranks."""
    for group in existing_groups():
        if sorted(dist.get_process_group_ranks(group)) == sorted(ranks):
            return group.group_name
    raise refusal(
        f"Rank {dist.get_rank()} is in no process group with the ranks {list(ranks)}. "
        "Create it first, on all ranks, with torch.distributed.new_group."
    )


def axis_of(grid: Grid, dim: Any) -> int:
    if dim in (grid.names or ()):
        return (grid.names or ()).index(dim)
    if type(dim) is int and -len(grid.shape) <= dim < len(grid.shape):
        return dim % len(grid.shape)
    raise refusal(f"A mesh of shape {grid.shape} has no dim {dim!r}. Use one of {[*grid.axes, *(grid.names or ())]}.")


def mesh_of(grid: Grid) -> DeviceMesh:
    return _MESHES[grid]


def _interned(
    shape: Sequence[int], ranks: Sequence[int], here: Sequence[int], groups: Sequence[str], names: Any
) -> Grid:
    fields = (tuple(shape), tuple(ranks), tuple(here), tuple(groups), names and tuple(names))
    key = f"{'x'.join(map(str, shape))}@{','.join(groups)}#{zlib.crc32(repr(fields).encode()):08x}"
    return GRIDS.setdefault(key, Grid(key, *fields))


@dataclass
class Team:
    """The ranks that differ from this one along some mesh axes only."""

    group: dist.ProcessGroup
    ranks: list[int]
    """World ranks, in the group's order."""
    world: Any
    """The default group that this team belongs to. Group names recur once that is made anew."""
    pairwise: bool
    """Whether the backend can send this device's tensors from one rank to another."""
    connected: bool = False


def team_of(grid: Grid, axes: tuple[int, ...], device: torch.device) -> Team:
    """All ranks of the team must ask at the same point, since the first call may create its group."""
    team, world = _TEAMS.get((grid, axes, device.type)), default_group()
    if team is None or team.world is not world:
        if world is None:
            raise refusal("This tensor's process group has been destroyed. Finish with it before that.")
        group = group_named(grid.groups[axes[0]])
        if len(axes) > 1:
            group = _joint_group(tuple(sorted(map(grid.rank_at, grid.along(axes)))), group, device)
        pairwise = device.type == "cpu" or backend_name(group, device) != "gloo"
        team = Team(group, dist.get_process_group_ranks(group), world, pairwise)
        _TEAMS[grid, axes, device.type] = team
    return team


def _joint_group(ranks: tuple[int, ...], like: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    backend = dist.get_backend_config(like)  # a group split from "nccl" calls its backend "cuda:nccl"
    if len(ranks) == dist.get_world_size() and backend == dist.get_backend_config():
        return existing_groups()[0]
    if _JOINT_GROUPS.get((ranks, backend)) not in existing_groups():
        _JOINT_GROUPS[ranks, backend] = new_group_among(ranks, like, device)
    return _JOINT_GROUPS[ranks, backend]
