"""Reading this rank's piece of a stored array."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.groups import grid_of
from shardwise._errors import ShardError
from shardwise._job.dims import Dim, from_piece, layout_along
from shardwise._job.npy import NpyFile
from shardwise._job.slabs import name_of, slabs, together, unit_of
from shardwise._job.start import mesh_for
from shardwise._layout.held import box_held
from shardwise._tensor.core import Sizes


def load(
    source: Any,
    dim: Dim,
    device_mesh: DeviceMesh | None = None,
    *,
    sizes: Sizes | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Read only this rank's slice of a .npy file, or of an array that has a `shape` and can be sliced."""
    mesh, is_path = mesh_for("load", device_mesh), isinstance(source, str | os.PathLike)
    grid, failure = grid_of(mesh), f"load cannot read {name_of(source)}"
    found: list[Tensor] = []

    def read() -> tuple[tuple[int, ...], torch.dtype, object]:
        if hasattr(source, "placements"):
            raise TypeError("it is split already. Use shardwise.shard, or redistribute it")
        array, transposed = NpyFile.open(Path(source)) if is_path else (source, False)
        shape, stored = tuple(map(int, array.shape)), _dtype_of(array)
        whole = shape[::-1] if transposed else shape
        layout = layout_along(whole, dim, mesh, sizes)
        local = torch.empty(layout.local_shape(whole), dtype=dtype or stored, device=mesh.device_type)
        box, target = box_held(layout, whole), local
        if transposed:
            box, target = box[::-1], local.permute(tuple(reversed(range(local.ndim))))
        for slab, place in slabs(shape, unit_of(array), stored.itemsize, box):
            target[place] = _tensor_of(array[slab])
        found.append(from_piece(local, whole, layout))
        return whole, local.dtype, layout.splits

    first, *others = together(grid, failure, read)
    for rank, other in zip(grid.ranks[1:], others, strict=True):
        if other != first:
            raise ShardError(
                f"{failure}: rank {grid.ranks[0]} has {first[1]} {first[0]} as {first[2]}, but rank {rank} has "
                f"{other[1]} {other[0]} as {other[2]}. Give every rank the same array and arguments."
            )
    return found[0]


def _dtype_of(array: Any) -> torch.dtype:
    if isinstance(array.dtype, torch.dtype):
        return array.dtype
    if np.dtype(array.dtype).kind not in "biufc":
        raise TypeError(f"it holds {array.dtype} values, and a tensor needs numbers")
    return _tensor_of(np.empty(0, array.dtype)).dtype


def _tensor_of(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    values = np.asarray(values)
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W", "A"]))
