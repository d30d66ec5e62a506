"""What `load` and `save` need to know of the arrays of other libraries, none of which is imported.

A NetCDF variable may be packed: it stores small integers, and its attributes `scale_factor` and `add_offset` say what
they stand for. netCDF4, xarray and scipy (with `maskandscale`) apply those, and h5py, h5netcdf and zarr do not.
"""

import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from shardwise._api.files.regions import as_builtins
from shardwise._api.files.slabs import Unit

CHECKED_VALUES = 256


def is_from(library: str, array: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(array).__mro__)


def is_scipy_variable(array: Any) -> bool:
    return is_from("scipy", array) and hasattr(array, "maskandscale")


def name_of(array: Any) -> str:
    """A path or an array, for an error message."""
    if isinstance(array, str | os.PathLike):
        return str(os.fspath(array))
    if is_from("netCDF4", array) or is_from("xarray", array):
        return f"the {type(array).__name__}"  # they would look the attributes below up in a file that may be closed
    if where := getattr(array, "filename", None) or getattr(array, "store_path", None):
        return f"the array in {where}"
    return repr(array) if hasattr(array, "file") else f"the {type(array).__name__}"


def dtype_of(array: Any) -> Any:
    """The dtype that the array claims. That of a packed one's slices differs."""
    return array.data.dtype if is_scipy_variable(array) else array.dtype


def unit_of(array: Any) -> tuple[int, ...] | None:
    """The shape of the chunks in which the array is stored, if it is."""
    if is_from("netCDF4", array):
        unit = tuple(chunks) if isinstance(chunks := array.chunking(), list) else None
    elif is_from("xarray", array):
        by_dim = array.encoding.get("preferred_chunks")
        unit = tuple(by_dim.get(dim, 1) for dim in array.dims) if by_dim else None
    else:
        unit = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return unit if isinstance(unit, tuple) and all(type(n) is int for n in unit) else None


def read_unit_of(array: Any) -> Unit | None:
    """Dask computes one of its own chunks whole, however little of it is wanted."""
    is_computed = hasattr(type(array), "__dask_graph__") and array.chunks and all(map(any, array.chunks))
    return tuple(tuple(map(int, lengths)) for lengths in array.chunks) if is_computed else unit_of(array)


def dim_names_of(array: Any) -> tuple[str, ...]:
    """Empty if the dims have no names."""
    names: Any = ()
    if is_from("xarray", array):
        names = array.dims
    elif is_from("netCDF4", array) or is_from("h5netcdf", array) or is_scipy_variable(array):
        names = array.dimensions
    elif is_from("zarr", array) and hasattr(array, "shape"):
        names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
    elif is_from("h5py", array) and hasattr(array, "dims"):
        names = [dim.label for dim in array.dims]
    return tuple(names) if all(names) else ()


def origin_of(array: Any) -> str | None:
    """Words that are equal on two ranks only if their arrays are, found without reading any values.

    The empty string if the array is in memory, where values are cheap to compare. None if nothing is known.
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
    return None


def _origin_in_xarray(array: Any) -> str:
    """The labels tell selections from one variable apart. So do the positions, which only xarray's wrappers keep."""
    coords = getattr(array, "coords", {})
    labels = [(name, found.values) for name, found in coords.items() if found._in_memory or not found.ndim]
    checksums = sorted((str(name), _checksum(values)) for name, values in labels)
    positions, wrapper = [], getattr(array, "variable", array)._data
    while is_from("xarray", wrapper):
        positions += getattr(getattr(wrapper, "key", None), "tuple", ())
        wrapper = getattr(wrapper, "array", None)
    selection = zlib.crc32(repr((checksums, as_builtins(positions))).encode())
    return f"{array.encoding.get('source')} {getattr(array, 'name', '')} {selection:08x}"


def identity_of(array: Any) -> str:
    """Words that are equal on ranks that have the same array, and that differ where its name or its values do."""
    origin = origin_of(array)
    if origin == "":
        origin = f"checksum {_checksum(array.data if is_scipy_variable(array) else array):08x}"
    return f"{origin or type(array).__name__} {tuple(map(int, array.shape))}"


def _checksum(array: Any) -> int:
    """Of up to `CHECKED_VALUES` values, at places that fall in step with no dim's size."""
    size = math.prod(array.shape)
    steps = np.arange(min(size, CHECKED_VALUES))
    places = steps if size <= CHECKED_VALUES else (steps * (5**0.5 - 1) / 2 % 1 * size).astype(np.int64)
    index = np.unravel_index(places, tuple(array.shape)) if size and len(array.shape) else ...
    values = array[index] if isinstance(array, Tensor) else np.asarray(array)[index]
    return zlib.crc32(repr(values.tolist()).encode())


def applied_packing(array: Any) -> tuple[float, float] | None:
    """The scale and offset that the array's library applies as it reads and writes."""
    if is_from("netCDF4", array) and array.scale:
        return packing_in({name: array.getncattr(name) for name in array.ncattrs()})
    return packing_in(vars(array)) if is_scipy_variable(array) and array.maskandscale else None


def ignored_attributes(array: Any) -> Mapping[str, Any]:
    """Those that the array's library keeps, but does not act on. Xarray removes the ones that it has applied."""
    if is_scipy_variable(array):
        return {} if array.maskandscale else vars(array)
    attributes = getattr(array, "attrs", None)
    return attributes if isinstance(attributes, Mapping) else {}


def packing_in(attributes: Mapping[str, Any]) -> tuple[float, float] | None:
    scale, offset = [*_numbers(attributes, "scale_factor"), 1][0], [*_numbers(attributes, "add_offset"), 0][0]
    return None if (scale, offset) == (1, 0) else (float(scale), float(offset))


def fill_values_in(attributes: Mapping[str, Any]) -> list[float]:
    return [*_numbers(attributes, "_FillValue"), *_numbers(attributes, "missing_value")]


def _numbers(attributes: Mapping[str, Any], name: str) -> list[float]:
    values = np.ravel(attributes.get(name, ()))
    return values.tolist() if values.dtype.kind in "iuf" else []
