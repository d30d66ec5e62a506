"""This module checks and describes the two operands of `save`: the tensor, and the array that it goes to."""

import mmap
import os
import socket
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.groups import mesh_info_of, world_mesh
from shardwise._errors import ShardError
from shardwise._io.files.cf_values import Coding, coding_of
from shardwise._io.files.crash_safety import check_disk_space
from shardwise._io.files.errors import on_all_ranks
from shardwise._io.files.libraries import (
    bases_of,
    chunks_of,
    dim_names_of,
    file_of,
    is_from,
    is_scipy_variable,
    undecoded,
)
from shardwise._io.files.regions import Region
from shardwise._layout import MeshInfo
from shardwise._layout.arranging import in_ranges
from shardwise._layout.held import Slices, box_held
from shardwise._runtime.start import default_mesh
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import piece


class PiecesToSave:
    """This is a tensor that all ranks have agreed to save, cut into one box for each rank that writes.

    `boxes` has them by the rank's position in the mesh, and `coordinate` is this rank's. Of ranks with copies of a
    piece, only the first writes. A plain tensor is one box.
    """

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
    """Return the mesh that makes the call: that of the first ShardTensor, else the default mesh or the whole job."""
    for argument in arguments:
        if type(argument) is ShardTensor:
            return argument._spec.layout.mesh
    if (mesh := default_mesh()) is not None:
        return mesh_info_of(mesh)
    return world_mesh() if dist.is_initialized() else None


def _check_alike(x: Any, mesh: MeshInfo | None, failure: str) -> None:
    first, *others = on_all_ranks(mesh, failure, lambda: _describe(x))
    for rank, other in zip(mesh.ranks[1:] if mesh else (), others, strict=True):
        if mesh and other != first:
            raise ShardError(
                f"{failure}: rank {mesh.ranks[0]} has {first}, but rank {rank} has {other}. "
                "Pass the same tensor on every rank."
            )


def _describe(x: Any) -> str:
    """Describe the tensor in words that all ranks must agree on, or raise if it cannot be saved."""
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
    """Return float32 for bfloat16, which numpy lacks and float32 holds exactly. Any other dtype stays."""
    return torch.float32 if dtype is torch.bfloat16 else dtype


def numpy_dtype(x: Tensor) -> np.dtype[Any]:
    try:
        return torch.empty(0, dtype=_widened(x.dtype), device="cpu").numpy().dtype
    except TypeError:
        raise TypeError(f"it cannot store {x.dtype}, which numpy lacks. Save x.float() instead") from None


class Writers(Enum):
    """This says which processes can write different parts of one array at the same time."""

    BY_CHUNK = "Any, if each chunk has one writer: a Zarr array."
    ON_ONE_MACHINE = "Those that share a page cache: a memmap."
    ONE = "Only one, though others may have it open. HDF5 writes back the bytes round its own from a cache."
    ONE_OPENER = "Only one may even have it open, since each would overwrite the others' changes to the file."


class WriteTarget(NamedTuple):
    """This is the part of an array that a tensor goes to. It is equal on all ranks that have the array."""

    coding: Coding
    box: Slices
    dropped: tuple[int, ...]
    """The tensor lacks these dims of the array."""
    chunking: tuple[int, ...] | None
    """This is the shape of the array's chunks."""
    writers: Writers

    @staticmethod
    def of(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], region: Any) -> "WriteTarget":
        """Describe a region of an array, or raise unless a tensor of this shape and dtype can be written to it."""
        _check_writable(array)
        part = Region.of(region, tuple(array.shape), dim_names_of(array))
        if part.shape != shape:
            raise ValueError(
                f"{'it' if region is None else 'the region'} has shape {part.shape}, and the tensor {shape}"
            )
        if isinstance(array, Tensor) and array.dtype is torch.bfloat16 and dtype.kind in "iu":
            raise TypeError(f"it holds {array.dtype}, and the tensor {dtype}. Cast the tensor first")
        coding = Coding(numpy_dtype(array)) if isinstance(array, Tensor) else coding_of(array)
        coding.check_kind(dtype)
        writers = _writers_of(array)
        if writers is Writers.ONE_OPENER and (file := file_of(array)):
            check_disk_space(Path(file), _growth(array, part.as_box(), coding.dtype.itemsize))
        chunking = None if is_from("xarray", array) else chunks_of(array)
        return WriteTarget(coding, part.as_box(), tuple(part.dropped), chunking, writers)

    @property
    def kept(self) -> list[int]:
        """This has the array's dim for each dim of the tensor."""
        return [dim for dim in range(len(self.box)) if dim not in self.dropped]

    def in_array(self, box: Slices) -> Slices:
        """Return the box of the array that a box of the tensor goes to."""
        stored = list(self.box)
        for dim, rows in zip(self.kept, box, strict=True):
            stored[dim] = slice(stored[dim].start + rows.start, stored[dim].start + rows.stop)
        return tuple(stored)


class PassedTarget(NamedTuple):
    """With this a rank tells the others what it has passed to `save`: a path, an array, or with neither None."""

    path: str = ""
    target: WriteTarget | None = None
    host: str = ""

    @staticmethod
    def of(given: Any, shape: tuple[int, ...], dtype: np.dtype[Any], region: Any) -> "PassedTarget":
        if isinstance(given, str | os.PathLike):
            Path(given).resolve()  # may fail on one rank
            return PassedTarget(os.fspath(given) or ".")
        return (
            PassedTarget()
            if given is None
            else PassedTarget("", WriteTarget.of(given, shape, dtype, region), socket.gethostname())
        )


def _check_writable(array: Any) -> None:
    if hasattr(array, "placements"):
        raise TypeError("it is split itself. Use its copy_ method")
    if not hasattr(array, "shape"):
        raise TypeError("it is neither a path nor an array")
    if is_from("dask", array) or (is_from("xarray", array) and not array._in_memory):
        raise TypeError(
            "it is lazy, so a write would change a copy and never its file. Pass the zarr array or the netCDF4 "
            "variable behind it. Or load it into memory, save into that, and then store it"
        )
    if _is_read_only(array):
        raise ValueError("it is read-only")
    if isinstance(array, Tensor) and array.is_meta:
        raise TypeError("it is on the meta device, which holds no values")


def _is_read_only(array: Any) -> bool:
    if is_from("h5py", array) or is_from("h5netcdf", array):
        return bool(getattr(array, "_h5ds", array).file.mode == "r")
    values = bases_of(array)[0]
    return not values.flags.writeable if isinstance(values, np.ndarray) else is_from("zarr", array) and array.read_only


def check_netcdf4_writable(array: Any, box: Slices) -> None:
    """Write one element back as it is, since netCDF4 does not tell whether a file is open for writing."""
    if is_from("netCDF4", array) and all(rows.start < rows.stop for rows in box):
        first = tuple(slice(rows.start, rows.start + 1) for rows in box) or ...
        undecoded(array)[first] = undecoded(array)[first]


def _writers_of(array: Any) -> Writers:
    if is_from("netCDF4", array) or is_from("h5netcdf", array) or is_scipy_variable(array):
        return Writers.ONE_OPENER
    if is_from("h5py", array):  # a dataset without an offset is chunked, or not yet allocated
        return Writers.ONE_OPENER if array.id.get_offset() is None else Writers.ONE
    if is_from("zarr", array):
        return Writers.ONE_OPENER if type(array.store).__name__ == "ZipStore" else Writers.BY_CHUNK
    return Writers.ON_ONE_MACHINE


def _growth(array: Any, box: Slices, itemsize: int) -> int:
    """Estimate the most bytes that an HDF5 or NetCDF file gains: the chunks that the box touches, and their index."""
    size, count = itemsize, 1
    for rows, n in zip(box, chunks_of(array) or [max(n, 1) for n in array.shape], strict=True):
        count, size = count * (-(-rows.stop // n) - rows.start // n), size * n
    is_allocated = is_from("netCDF4", array) and array.group().data_model.startswith("NETCDF3")
    return 0 if is_allocated else count * (size + 128) + (1 << 16)


def private_memory(array: Any) -> object | None:
    """Return the object that owns the array's values if those are in this process's memory, and None for a file."""
    *views, owner = bases_of(array)
    if isinstance(owner, Tensor):
        storage = owner.untyped_storage()
        return None if owner.is_cpu and storage.is_shared() and storage.filename else storage
    if isinstance(owner, mmap.mmap):
        return owner if getattr(views[-1], "mode", None) == "c" else None
    return owner if isinstance(owner, np.ndarray) and owner.flags.owndata else None
