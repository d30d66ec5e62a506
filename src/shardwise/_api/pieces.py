"""A tensor that is to be stored: checked to be the same on all ranks, and cut into one box for each writer."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._api.slabs import together
from shardwise._api.start import default_mesh
from shardwise._comm.groups import grid_of, world_grid
from shardwise._errors import ShardError
from shardwise._sharding import Grid
from shardwise._sharding.arranging import in_ranges
from shardwise._sharding.held import box_held
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import piece


class Pieces:
    """`x` in boxes, by the position in the mesh of the rank that writes each. A plain tensor is one box."""

    def __init__(self, x: Tensor, grid: Grid | None, failure: str) -> None:
        # First of all: the ranks' moves below would not pair up if their tensors differed.
        _check_alike(x, grid, failure)
        self.grid, self.shape, self.dtype = grid, tuple(x.shape), _numpy_dtype(x)
        self.local, self.here, self.boxes = x.detach(), 0, {0: tuple(slice(0, n) for n in self.shape)}
        if grid is not None:
            layout = x._spec.layout if type(x) is ShardTensor else grid.whole
            self.layout = in_ranges(layout, self.shape, range(x.ndim))
            self.local, self.here = piece(x, self.layout).detach(), grid.index(grid.axes)
            copies = set(grid.axes) - self.layout.split_axes
            writers = (at for at in grid.along(grid.axes) if not any(at[axis] for axis in copies))
            self.boxes = {grid.index(grid.axes, at): box_held(self.layout, self.shape, at) for at in writers}


def grid_for(*arguments: Any) -> Grid | None:
    """The ranks that make the call: those of the first ShardTensor, and else the default mesh or the whole job."""
    for argument in arguments:
        if type(argument) is ShardTensor:
            return argument._spec.layout.grid
    if (mesh := default_mesh()) is not None:
        return grid_of(mesh)
    return world_grid() if dist.is_initialized() else None


def _check_alike(x: Any, grid: Grid | None, failure: str) -> None:
    first, *others = together(grid, failure, lambda: _described(x))
    for rank, other in zip(grid.ranks[1:] if grid else (), others, strict=True):
        if grid and other != first:
            raise ShardError(
                f"{failure}: rank {grid.ranks[0]} has {first}, but rank {rank} has {other}. "
                "Pass the same tensor on every rank."
            )


def _described(x: Any) -> str:
    if not isinstance(x, Tensor) or (hasattr(x, "placements") and type(x) is not ShardTensor):
        raise TypeError(f"save takes a path or an array, and then a tensor, but got a {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested or x.is_meta:
        raise TypeError(f"the tensor has layout {x.layout} on {x.device}. Pass a dense one that has values")
    _numpy_dtype(x)
    facts = [f"{x.dtype} {tuple(x.shape)}"]
    if type(x) is ShardTensor and not (layout := x._spec.layout).is_whole:
        for split in layout.splits:
            repeats = f" {split.outer} times" if split.strided else ""
            facts += [f"dim {split.dim} cut into {list(split.sizes)}{repeats} over mesh dim(s) {list(split.axes)}"]
        facts += [f"a partial {op} over mesh dim {axis}" for axis, op in layout.pending]
        facts += [f"on a mesh {layout.grid.shape} of ranks {list(layout.grid.ranks)}"]
    return ", ".join(facts)


def _numpy_dtype(x: Tensor) -> np.dtype[Any]:
    try:
        return torch.empty(0, dtype=x.dtype, device="cpu").numpy().dtype
    except TypeError:
        raise TypeError(f"it cannot store {x.dtype}, which numpy lacks. Save x.float() instead") from None
