"""A tensor that is to be stored: checked to be the same on all ranks, and cut into one box for each writer."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.groups import mesh_info_of, world_mesh
from shardwise._errors import ShardError
from shardwise._io.files.slabs import together
from shardwise._layout import MeshInfo
from shardwise._layout.arranging import in_ranges
from shardwise._layout.held import box_held
from shardwise._runtime.start import default_mesh
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import piece


class Pieces:
    """`x` in boxes, by the position in the mesh of the rank that writes each. A plain tensor is one box."""

    def __init__(self, x: Tensor, mesh: MeshInfo | None, failure: str) -> None:
        # First of all: the ranks' moves below would not pair up if their tensors differed.
        _check_alike(x, mesh, failure)
        self.mesh, self.shape, self.dtype = mesh, tuple(x.shape), numpy_dtype(x)
        self.local, self.coordinate, self.boxes = x.detach(), 0, {0: tuple(slice(0, n) for n in self.shape)}
        if mesh is not None:
            layout = x._spec.layout if type(x) is ShardTensor else mesh.whole
            self.layout = in_ranges(layout, self.shape, range(x.ndim))
            self.local, self.coordinate = piece(x, self.layout).detach(), mesh.index(mesh.axes)
            copies = set(mesh.axes) - self.layout.split_axes
            writers = (at for at in mesh.along(mesh.axes) if not any(at[axis] for axis in copies))
            self.boxes = {mesh.index(mesh.axes, at): box_held(self.layout, self.shape, at) for at in writers}
        self.local = self.local.to(_widened(x.dtype))


def mesh_info_for(*arguments: Any) -> MeshInfo | None:
    """The ranks that make the call: those of the first ShardTensor, and else the default mesh or the whole job."""
    for argument in arguments:
        if type(argument) is ShardTensor:
            return argument._spec.layout.mesh
    if (mesh := default_mesh()) is not None:
        return mesh_info_of(mesh)
    return world_mesh() if dist.is_initialized() else None


def _check_alike(x: Any, mesh: MeshInfo | None, failure: str) -> None:
    first, *others = together(mesh, failure, lambda: _described(x))
    for rank, other in zip(mesh.ranks[1:] if mesh else (), others, strict=True):
        if mesh and other != first:
            raise ShardError(
                f"{failure}: rank {mesh.ranks[0]} has {first}, but rank {rank} has {other}. "
                "Pass the same tensor on every rank."
            )


def _described(x: Any) -> str:
    if not isinstance(x, Tensor) or (hasattr(x, "placements") and type(x) is not ShardTensor):
        raise TypeError(f"save takes a path or an array, and then a tensor, but got a {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested or x.is_meta:
        raise TypeError(f"the tensor has layout {x.layout} on {x.device}. Pass a dense one that has values")
    numpy_dtype(x)
    facts = [f"{x.dtype} {tuple(x.shape)}"]
    if type(x) is ShardTensor and not (layout := x._spec.layout).is_whole:
        for split in layout.splits:
            repeats = f" {split.outer} times" if split.strided else ""
            facts += [f"dim {split.dim} cut into {list(split.sizes)}{repeats} over mesh dim(s) {list(split.axes)}"]
        facts += [f"a partial {op} over mesh dim {axis}" for axis, op in layout.partials]
        facts += [f"on a mesh {layout.mesh.shape} of ranks {list(layout.mesh.ranks)}"]
    return ", ".join(facts)


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Numpy lacks bfloat16, and float32 holds it exactly."""
    return torch.float32 if dtype is torch.bfloat16 else dtype


def numpy_dtype(x: Tensor) -> np.dtype[Any]:
    try:
        return torch.empty(0, dtype=_widened(x.dtype), device="cpu").numpy().dtype
    except TypeError:
        raise TypeError(f"it cannot store {x.dtype}, which numpy lacks. Save x.float() instead") from None
