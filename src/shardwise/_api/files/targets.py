"""What `save` can write into, by how many ranks at once, and where a write would be lost."""

import mmap
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._api.files.arrays import (
    applied_packing,
    dim_names_of,
    dtype_of,
    ignored_attributes,
    is_from,
    is_scipy_variable,
    packing_in,
    unit_of,
)
from shardwise._api.files.regions import Region
from shardwise._sharding.held import Box


class Target(NamedTuple):
    """One rank's target, as it tells the others."""

    path: str = ""
    """As given, if the target is a path and not an array."""
    dtype: str = ""
    unit: tuple[int, ...] | None = None
    one_writer: bool = False
    """HDF5 writes back the bytes round its own from a cache, which would undo another process's."""
    one_opener: str = ""
    """What the array is, if each process that has it open would overwrite the others' changes to the file."""
    stored_in: str = ""
    """The file or folder of an array that several processes can write."""
    host: str = ""
    box: Box = ()
    """The part of the array to write."""
    dropped: tuple[int, ...] = ()
    """The array's dims that the tensor lacks."""

    @staticmethod
    def of(target: Any, shape: tuple[int, ...], dtype: np.dtype[Any], region: Any = None) -> "Target | None":
        if target is None:
            return None
        if isinstance(target, str | os.PathLike):
            Path(target).resolve()  # may fail on one rank
            return Target(os.fspath(target) or ".")
        part = _checked(target, shape, dtype, region)
        is_hdf5 = hasattr(getattr(target, "id", None), "get_offset") and target.file.driver != "mpio"
        one_opener = ""
        if is_hdf5 and target.id.get_offset() is None:
            one_opener = "an HDF5 dataset that is chunked or not yet allocated"
        elif is_from("netCDF4", target) or is_from("h5netcdf", target) or is_scipy_variable(target):
            one_opener = "a NetCDF file"
        unit = None if is_from("xarray", target) else unit_of(target)
        where = _stored_in(target), socket.gethostname(), part.as_box(), tuple(part.dropped)
        return Target("", str(dtype_of(target)), unit, is_hdf5, one_opener, *where)

    def is_like(self, other: "Target") -> bool:
        return self._replace(stored_in=other.stored_in, host=other.host) == other


def _checked(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], region: Any) -> Region:
    if hasattr(array, "placements"):
        raise TypeError("it is split itself. Use its copy_ method")
    if not hasattr(array, "shape"):
        raise TypeError("it is neither a path nor an array")
    if is_from("dask", array) or (is_from("xarray", array) and not array._in_memory):
        raise TypeError(
            "it is lazy, so a write would change a copy and never its file. Pass the zarr array or the netCDF4 "
            "variable behind it. Or load it into memory on one rank, pass None on the others, and then store it"
        )
    part = Region.of(region, tuple(array.shape), dim_names_of(array))
    if part.shape != shape:
        raise ValueError(f"{'it' if region is None else 'the region'} has shape {part.shape}, and the tensor {shape}")
    check_dtype(array, dtype)
    return part


def check_dtype(array: Any, dtype: np.dtype[Any]) -> None:
    if isinstance(array, Tensor):
        fits = torch.can_cast(torch.from_numpy(np.empty(0, dtype)).dtype, array.dtype)
    else:
        fits = np.can_cast(dtype, np.float64 if applied_packing(array) else dtype_of(array), "same_kind")
    if not fits and packing_in(ignored_attributes(array)):
        raise TypeError(f"it is packed as {dtype_of(array)}, but its library does not pack. Open it with netCDF4")
    if not fits:
        raise TypeError(f"it holds {dtype_of(array)}, and the tensor {dtype}. Cast the tensor first")


def _stored_in(array: Any) -> str:
    if is_from("zarr", array):
        root = getattr(array.store, "root", None)
        return os.path.realpath(Path(root, array.path)) if root else ""
    mapped = [view for view in _bases(array) if isinstance(view, np.memmap) and view.filename and view.mode != "c"]
    return os.path.realpath(mapped[-1].filename or "") if mapped else ""


def _bases(array: Any) -> list[Any]:
    """The array's values, what those are a view of, and so on up to the owner of the memory."""
    chain = [array.values if is_from("xarray", array) else array]
    while isinstance(chain[-1], np.ndarray) and chain[-1].base is not None:
        chain.append(chain[-1].base)
    return chain


def private_memory(array: Any) -> object | None:
    """The object whose end frees the array's values, if those are in this process's memory and nowhere else."""
    *views, owner = _bases(array)
    if isinstance(owner, Tensor):
        storage = owner.untyped_storage()  # not resizable if it borrows its memory, or lends it to numpy
        return storage if storage.resizable() and not (owner.is_cpu and storage.is_shared()) else None
    if isinstance(owner, mmap.mmap):
        return owner if getattr(views[-1], "mode", None) == "c" else None
    return owner if isinstance(owner, np.ndarray) and owner.flags.owndata else None


def writer_for(array: Any) -> Any:
    """What to assign slabs to."""
    packing = applied_packing(array)
    return _Packed(array, *packing) if packing and np.dtype(dtype_of(array)).kind in "iu" else array


class _Packed:
    """netCDF4 and scipy turn NaN, and a value beyond the packed range, into some other number without an error."""

    def __init__(self, array: Any, scale: float, offset: float) -> None:
        self.array, self.scale, self.offset = array, scale, offset

    def __setitem__(self, slab: tuple[slice, ...], values: np.ndarray) -> None:
        values, missing = values.astype(np.float64), np.isnan(values)
        with np.errstate(invalid="ignore"):
            self.array[slab] = np.ma.array(np.where(missing, self.offset, values), mask=missing)
        # Reading back covers every reason: the integers' range, the fill value, `valid_range` and `_Unsigned`.
        decoded = np.ma.asarray(self.array[slab])
        rounding = 4 * np.finfo(np.result_type(decoded.dtype, np.float32)).eps * (abs(values) + abs(self.offset))
        stored = np.ma.filled(decoded.astype(np.float64), np.nan)
        close = np.isfinite(values) & (abs(stored - values) <= abs(self.scale) + rounding)
        if (wrong := ~np.where(missing, np.isnan(stored), close)).any():
            raise ValueError(
                f"it is packed as {dtype_of(self.array)} with scale_factor {self.scale} and add_offset {self.offset}, "
                f"so {values[wrong][0]} reads back as {stored[wrong][0]}. Clamp the tensor, or use a float variable"
            )
