"""What `save` can write into, and by how many ranks at once."""

import mmap
import os
import socket
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._io.files.arrays import (
    bases_of,
    coding_of,
    dim_names_of,
    file_of,
    is_scipy_variable,
    undecoded,
    unit_of,
)
from shardwise._io.files.coding import Coding
from shardwise._io.files.drafts import check_room
from shardwise._io.files.libraries import is_from
from shardwise._io.files.pieces import numpy_dtype
from shardwise._io.files.regions import Region
from shardwise._layout.held import Slices


class Writers(Enum):
    """Which processes can write different parts of one array at the same time."""

    BY_CHUNK = "Any, if each chunk has one writer: a Zarr array."
    ON_ONE_MACHINE = "Those that share a page cache: a memmap."
    ONE = "Only one, though others may have it open. HDF5 writes back the bytes round its own from a cache."
    ONE_OPENER = "Only one may even have it open, since each would overwrite the others' changes to the file."


class Target(NamedTuple):
    """The part of an array that a tensor goes to. It is equal on all ranks that have the array."""

    coding: Coding
    box: Slices
    dropped: tuple[int, ...]
    """The array's dims that the tensor lacks."""
    unit: tuple[int, ...] | None
    """The shape of the array's chunks."""
    writers: Writers

    @staticmethod
    def of(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], region: Any) -> "Target":
        """Raises unless a tensor of this shape and dtype can be written to the region."""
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
            check_room(Path(file), _growth(array, part.as_box(), coding.dtype.itemsize))
        unit = None if is_from("xarray", array) else unit_of(array)
        return Target(coding, part.as_box(), tuple(part.dropped), unit, writers)

    @property
    def kept(self) -> list[int]:
        """The array's dim for each of the tensor's."""
        return [dim for dim in range(len(self.box)) if dim not in self.dropped]

    def in_array(self, box: Slices) -> Slices:
        """Where a box of the tensor goes."""
        stored = list(self.box)
        for dim, rows in zip(self.kept, box, strict=True):
            stored[dim] = slice(stored[dim].start + rows.start, stored[dim].start + rows.stop)
        return tuple(stored)


class Held(NamedTuple):
    """What one rank has passed to `save`, as it tells the others. Both are empty if it has passed None."""

    path: str = ""
    target: Target | None = None
    host: str = ""

    @staticmethod
    def of(given: Any, shape: tuple[int, ...], dtype: np.dtype[Any], region: Any) -> "Held":
        if isinstance(given, str | os.PathLike):
            Path(given).resolve()  # may fail on one rank
            return Held(os.fspath(given) or ".")
        return Held() if given is None else Held("", Target.of(given, shape, dtype, region), socket.gethostname())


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


def try_netcdf4(array: Any, box: Slices) -> None:
    """netCDF4 does not tell whether a file is open for writing, so this writes one element back as it is."""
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
    """About how many bytes an HDF5 or NetCDF file gains at most: the chunks that the box touches, and their index."""
    size, count = itemsize, 1
    for rows, n in zip(box, unit_of(array) or [max(n, 1) for n in array.shape], strict=True):
        count, size = count * (-(-rows.stop // n) - rows.start // n), size * n
    is_allocated = is_from("netCDF4", array) and array.group().data_model.startswith("NETCDF3")
    return 0 if is_allocated else count * (size + 128) + (1 << 16)


def private_memory(array: Any) -> object | None:
    """The object that the array's values end with, if those are in this process's memory and not in a file."""
    *views, owner = bases_of(array)
    if isinstance(owner, Tensor):
        storage = owner.untyped_storage()
        return None if owner.is_cpu and storage.is_shared() and storage.filename else storage
    if isinstance(owner, mmap.mmap):
        return owner if getattr(views[-1], "mode", None) == "c" else None
    return owner if isinstance(owner, np.ndarray) and owner.flags.owndata else None
