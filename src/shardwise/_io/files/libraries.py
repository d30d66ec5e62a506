"""These functions tell `load` and `save` what they need to know of the arrays of other libraries.

Each library keeps chunks, dim names and attributes in its own place. All of them are optional, so their objects are
recognised by the module of their class, and a library is imported only when a file needs it.
"""

import base64
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._collectives.agreement import sampled_places
from shardwise._io.files.regions import Chunking, Region, as_builtins


def is_from(library: str, array: Any) -> bool:
    """Return whether the object's class, or a base class of it, is defined in this library."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(array).__mro__)


def library(name: str, extra: str) -> ModuleType:
    """Import a library, or say which extra of shardwise installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f'this file needs {name}. Install it with: pip install "shardwise[{extra}]"') from error


def from_xarray(module: str) -> ModuleType:
    """Import a module of xarray, which the extra of each format installs."""
    return library(f"xarray.{module}", "netcdf")


def is_scipy_variable(array: Any) -> bool:
    return is_from("scipy", array) and hasattr(array, "maskandscale")


def name_of(array: Any) -> str:
    """Describe a path or an array for an error message."""
    if isinstance(array, str | os.PathLike):
        return str(os.fspath(array))
    if is_from("h5py", array):
        return repr(array)
    if is_from("zarr", array) and hasattr(array, "store_path"):
        return f"the array in {array.store_path}"
    return f"the array in {array.filename}" if isinstance(array, np.memmap) else f"the {type(array).__name__}"


def dtype_of(array: Any) -> Any:
    """Return the dtype that the array claims to have. The slices of a packed array come in another."""
    return array.data.dtype if is_scipy_variable(array) else array.dtype


def chunks_of(array: Any) -> tuple[int, ...] | None:
    """Return the shape of the chunks in which the array is stored, or None if it has none."""
    if is_from("netCDF4", array):
        chunking = tuple(chunks) if isinstance(chunks := array.chunking(), list) else None
    elif is_from("xarray", array):
        by_dim = array.encoding.get("preferred_chunks")
        chunking = tuple(by_dim.get(dim, 1) for dim in array.dims) if by_dim else None
    else:
        chunking = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return chunking if isinstance(chunking, tuple) and all(type(n) is int for n in chunking) else None


def read_chunks_of(array: Any) -> Chunking | None:
    """Return the chunks that a read should not divide. Dask computes its own whole, however little is wanted."""
    is_computed = hasattr(type(array), "__dask_graph__") and array.chunks and all(map(any, array.chunks))
    return tuple(tuple(map(int, lengths)) for lengths in array.chunks) if is_computed else chunks_of(array)


def dim_names_of(array: Any) -> tuple[str, ...]:
    """Return the names of the array's dims, or an empty tuple unless all have one."""
    names: Any = ()
    if is_from("xarray", array):
        names = array.dims
    elif is_from("netCDF4", array) or is_from("h5netcdf", array) or is_scipy_variable(array):
        names = array.dimensions
    elif is_from("zarr", array) and hasattr(array, "shape"):
        names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
    elif is_from("h5py", array) and hasattr(array, "dims"):
        names = [dim.label or _name_of_scale(dim[0] if len(dim) else array) for dim in array.dims]
    return tuple(names) if all(names) else ()


def _name_of_scale(dataset: Any) -> str:
    """Return the name of an HDF5 dimension scale, or "" if the dataset is none.

    NetCDF names a dataset's dim by attaching a scale to it. A scale's own dim has its name too.
    """
    return (dataset.name or "").rpartition("/")[2] if dataset.ndim == 1 and dataset.is_scale else ""


def origin_of(array: Any) -> str | None:
    """Return a string that is equal on two ranks only if their arrays are, without reading any values.

    The string is empty if the array is in memory, where values are cheap to compare. The result is None if nothing is
    known about the array.
    """
    if isinstance(array, np.ndarray | Tensor) or is_scipy_variable(array):
        return ""
    if is_from("xarray", array):
        return "" if array._in_memory else _origin_in_xarray(array)
    if is_from("netCDF4", array):
        return f"{os.path.realpath(array.group().filepath())} {array.group().path} {array.name}"
    if is_from("h5py", array) and hasattr(array, "file"):  # a view with another dtype has none
        return f"{os.path.realpath(array.file.filename)} {array.name}" if array.file.driver != "fileobj" else None
    if is_from("zarr", array):
        return "" if str(array.store).startswith("memory://") else str(array.store_path)
    return array.name if is_from("dask", array) else None  # dask's name is a hash of how the array is computed


def _origin_in_xarray(array: Any) -> str:
    """Return the origin of a lazy array of xarray: its file, its name and a checksum of what it selects.

    The labels tell selections from one variable apart. So do the positions, which only xarray's wrappers keep.
    """
    coords = getattr(array, "coords", {})
    labels = [(name, found.values) for name, found in coords.items() if found._in_memory or not found.ndim]
    checksums = sorted((str(name), _checksum(values)) for name, values in labels)
    data = getattr(array, "variable", array)._data
    positions = [getattr(getattr(wrapper, "key", None), "tuple", ()) for wrapper in _wrappers(data)]
    positions += [data.name] if is_from("dask", data) else []
    selection = zlib.crc32(repr((checksums, as_builtins(positions))).encode())
    return f"{array.encoding.get('source')} {getattr(array, 'name', '')} {selection:08x}"


def _wrappers(data: Any) -> Iterator[Any]:
    """Yield the layers of xarray's lazy indexing, from the outermost to the one that reads the file."""
    while is_from("xarray", data):
        yield data
        data = getattr(data, "array", None)


def underlying_arrays(array: Any, region: Region) -> Iterator[Any]:
    """Yield the stored arrays that a region of a lazy xarray or dask array reads, as far as it shows them.

    Xarray keeps only so many files open, so each may be closed once the next has been asked for.
    """
    data = getattr(array, "variable", array)._data if is_from("xarray", array) else array
    sources = [] if data is array else [data]
    if is_from("dask", data):  # it may join thousands of files, of which the region needs one
        part = data[tuple(pick if isinstance(pick, int) else _enclosing(pick) for pick in region.picks)]
        keys = list(product([part.name], *map(range, part.numblocks)))
        # Culling the layers is quick, but leaves some tasks that are not needed.
        tasks, _ = import_module("dask.optimization").cull(part.dask.cull(keys).to_dict(), keys)
        sources = [source for key, source in tasks.items() if str(key).startswith("original-")]
    for source in sources:
        if not is_from("xarray", source):
            yield source
        yield from (wrapper.get_array() for wrapper in _wrappers(source) if hasattr(wrapper, "get_array"))


def _enclosing(indices: Sequence[int]) -> slice:
    ends = [*indices[:1], *indices[-1:]] if isinstance(indices, range) else indices
    return slice(min(ends, default=0), max(ends, default=-1) + 1)


def identity_of(array: Any) -> str:
    """Return a string that is equal on ranks with the same array, and differs where its name or its values do."""
    origin = origin_of(array)
    if origin == "":
        origin = f"checksum {_checksum(array.data if is_scipy_variable(array) else array):08x}"
    return f"{origin or type(array).__name__} {tuple(map(int, array.shape))}"


def _checksum(array: Any) -> int:
    """Return a checksum of a sample of the array's values."""
    size = math.prod(array.shape)
    places = sampled_places(size, torch.device("cpu")).numpy()
    index = np.unravel_index(places, tuple(array.shape)) if size and len(array.shape) else ...
    values = array[index] if isinstance(array, Tensor) else np.asarray(array)[index]
    return zlib.crc32(repr(values.tolist()).encode())


def attributes_of(array: Any) -> Mapping[str, Any]:
    """Return a stored variable's attributes. An array of xarray has none here, since xarray has decoded it."""
    if is_from("netCDF4", array):
        return {name: array.getncattr(name) for name in array.ncattrs()}
    if is_scipy_variable(array):
        return array._attributes
    if is_from("zarr", array) and hasattr(array, "shape"):
        attributes = dict(array.attrs)
        # Xarray keeps the fill value in the metadata of Zarr 2, and that of floats in base64 in Zarr 3.
        if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and array.fill_value is not None:
            attributes.setdefault("_FillValue", array.fill_value)
        elif isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f" and len(fill) == 12:
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0]
        return attributes
    return getattr(array, "attrs", {}) if any(is_from(name, array) for name in ("h5py", "h5netcdf", "zarr")) else {}


def undecoded(array: Any) -> Any:
    """Return an object to index or assign to for the array's stored numbers, with no unpacking or masking."""
    return _Undecoded(array) if is_from("netCDF4", array) else array.data if is_scipy_variable(array) else array


class _Undecoded:
    """This wraps a variable of netCDF4, and turns its scaling and masking off during each access."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def __getitem__(self, box: Any) -> Any:
        return self._access(self.variable.__getitem__, box)

    def __setitem__(self, box: Any, numbers: Any) -> None:
        self._access(self.variable.__setitem__, box, numbers)

    def _access(self, method: Any, *arguments: Any) -> Any:
        mask, scale = self.variable.mask, self.variable.scale
        self.variable.set_auto_maskandscale(False)
        try:
            return method(*arguments)
        finally:
            self.variable.set_auto_mask(mask)
            self.variable.set_auto_scale(scale)


def bases_of(array: Any) -> list[Any]:
    """Return the values of an array in memory, then what those are a view of, and so on up to the memory's owner."""
    chain = [array.values if is_from("xarray", array) and array._in_memory else array]
    while isinstance(chain[-1], np.ndarray) and chain[-1].base is not None:
        chain.append(chain[-1].base)
    return chain


def file_of(array: Any) -> str | None:
    """Return the path of an open variable's HDF5 or NetCDF file, or None if it has none on disk."""
    array = array._h5ds if is_from("h5netcdf", array) else array
    path = None
    if is_from("netCDF4", array):
        path = array.group().filepath()
    elif is_from("h5py", array):
        path = getattr(array, "_dset", array).file.filename  # a view with another dtype wraps its dataset
    return os.path.realpath(path) if isinstance(path, str) and os.path.isfile(path) else None
