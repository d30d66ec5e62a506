"""From the `dim` that scripts give to a layout, and to a tensor that has it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from shardwise._layout import Layout, MeshInfo
from shardwise._refusal import refusal
from shardwise._tensor.core import GivenSizes, wrap
from shardwise._tensor.placements import target_for
from shardwise._tensor.spec import dense_spec
from shardwise._torch.dispatcher import is_traced

Dim = int | str | Sequence[Any] | Mapping[Any, Any] | None
"""A dim, or a tuple with a dim or None for each mesh dim. For a batch also a dict by key, or a list by position."""


def placements_for(dim: Dim, mesh: DeviceMesh | MeshInfo) -> list[Placement]:
    ndim = len(mesh.shape)
    dims: list[Any] = list(dim) if isinstance(dim, list | tuple) else [dim] * ndim
    if len(dims) != ndim or not all(d is None or type(d) is int for d in dims):
        raise refusal(
            f"dim={dim!r} does not say how to split a tensor over a mesh of shape {tuple(mesh.shape)}. "
            f"Give one dim, or a tuple with a dim or None for each of the {ndim} mesh dim(s). "
            "For a dim for each part of a batch, give a list or a dict."
        )
    return [Replicate() if d is None else Shard(d) for d in dims]


def by_position(dim: Dim, names: Sequence[str]) -> Dim:
    """For a stored array, whose dims may be given by their `names`."""
    if isinstance(dim, list | tuple):
        return tuple(by_position(one, names) for one in dim)
    if isinstance(dim, str) and dim not in names:
        known = f"has the dims {tuple(names)}" if names else "has no names for its dims. Give a position"
        raise refusal(f"dim is {dim!r}, but the result {known}.")
    return names.index(dim) if isinstance(dim, str) else dim


def layout_along(shape: Sequence[int], dim: Dim, mesh: MeshInfo, sizes: GivenSizes | None) -> Layout:
    placements = placements_for(dim, mesh)
    splits = any(placement.is_shard() for placement in placements)
    return target_for(mesh.whole, torch.empty(shape, device="meta"), placements, sizes if splits else None)


def from_piece(local: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """A leaf from this rank's new piece: plain, if nothing is split."""
    return wrap(local, dense_spec(shape, None, local.dtype, layout, is_traced(local))) if layout.splits else local
