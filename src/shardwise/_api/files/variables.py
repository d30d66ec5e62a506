"""Making room for named variables and their coordinates in a NetCDF, HDF5 or Zarr file, which one rank does.

The files follow the conventions that xarray reads. A dim that the region indexes with an int, such as the time of a
forecast, grows as steps are written.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise._api.files.arrays import dim_names_of
from shardwise._api.files.formats import File, open_to_write
from shardwise._api.files.regions import Region, indices_by_dim

CHUNK_BYTES = 1 << 24
_EPOCH = "seconds since 1970-01-01"


class Variables(NamedTuple):
    """What a call of `save` is to write."""

    names: list[str]
    dims: Sequence[str] | None
    coords: Mapping[str, Any]
    region: Any
    shape: tuple[int, ...]
    """Of the values for one variable."""
    piece: tuple[int, ...]
    """A shape of chunks that no cut between two ranks divides, or else the longest piece's."""
    dtype: np.dtype[Any]


def prepare(path: Path, wanted: Variables, files: ExitStack) -> list[Any]:
    """Create or extend the variables, write the coordinates, and return the variables' arrays."""
    file = open_to_write(path, files)
    found = [file.get(name) for name in wanted.names]
    dims = _dims_of(wanted, next((array for array in found if array is not None), None))
    indices = dict(zip(dims, indices_by_dim(wanted.region, len(dims), dims), strict=True))
    steps = {dim: int(index) for dim, index in indices.items() if not isinstance(index, slice) and np.ndim(index) == 0}
    coords = _coordinates(wanted.coords, dims, steps)
    sizes = _sizes(file, wanted, indices, steps, coords)
    shape = tuple(sizes.values())
    if (room := Region.of(wanted.region, shape, dims)).shape != wanted.shape:
        raise ValueError(f"the region has shape {room.shape} in the dims {sizes}, and the tensor {wanted.shape}")
    room.as_box()
    for name, coordinate in coords.items():
        coordinate.check(name, file.get(name), sizes)

    file.make_dims(sizes, growing=set(steps))
    for name, coordinate in coords.items():
        coordinate.write(file, name, sizes, steps)
    piece = iter(wanted.piece)
    chunks = _capped([1 if dim in steps else max(next(piece), 1) for dim in dims], wanted.dtype.itemsize)
    others = " ".join(name for name in coords if name not in dims)
    for name, array in zip(wanted.names, found, strict=True):
        if array is None:
            file.create(name, dims, wanted.dtype, chunks, {"coordinates": others} if others else {})
    file.finish()
    return [file.get(name) for name in wanted.names]


def _dims_of(wanted: Variables, existing: Any) -> tuple[str, ...]:
    stored = () if existing is None else dim_names_of(existing)
    if wanted.dims is not None and stored and tuple(wanted.dims) != stored:
        raise ValueError(f"the variable has the dims {stored} already, and not {tuple(wanted.dims)}")
    if wanted.dims is None and existing is None and (wanted.region is not None or wanted.coords):
        raise ValueError('a new variable needs the names of its dims, as in dims=("time", "lat", "lon")')
    ndim = len(wanted.shape if existing is None else existing.shape)
    return tuple(wanted.dims or stored or (f"{wanted.names[0]}_dim_{dim}" for dim in range(ndim)))


def _sizes(
    file: File, wanted: Variables, indices: dict[str, Any], steps: dict[str, int], coords: dict[str, "_Coordinate"]
) -> dict[str, int]:
    """Of the dims, once the file has room."""
    if len(indices) - len(steps) != len(wanted.shape):
        left = tuple(dim for dim in indices if dim not in steps)
        raise ValueError(f"the region leaves the dims {left}, but the tensor has shape {wanted.shape}")
    known = {dim: n for one in coords.values() if one.values.ndim for dim, n in zip(one.dims, one.values.shape)}
    stored, given, sizes = file.sizes(), iter(wanted.shape), {}
    for name in wanted.names:
        if (array := file.get(name)) is not None:
            stored |= dict(zip(indices, array.shape, strict=True))
    for dim, index in indices.items():
        if dim in steps:
            sizes[dim] = max(stored.get(dim, 0), known.get(dim, 0), steps[dim] + 1)
        else:
            length = next(given)
            sizes[dim] = stored.get(dim, known.get(dim, length + (getattr(index, "start", 0) or 0)))
    return sizes


def _capped(chunks: list[int], itemsize: int) -> tuple[int, ...]:
    """Divided, leading dims first, until a chunk is quick to read."""
    for dim, length in enumerate(chunks):
        for parts in range(2, length + 1):
            if np.prod(chunks, dtype=float) * itemsize <= CHUNK_BYTES:
                return tuple(chunks)
            if length % parts == 0:
                chunks[dim] = length // parts
    return tuple(chunks)


class _Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: np.ndarray
    """Encoded. Without dims if they are one step's."""
    attributes: dict[str, Any]

    def check(self, name: str, stored: Any, sizes: dict[str, int]) -> None:
        """Before anything is written."""
        shape = tuple(sizes[dim] for dim in self.dims)
        if self.values.ndim and self.values.shape != shape:
            raise ValueError(f"the coordinate {name!r} has shape {self.values.shape}, but its dims have {shape}")
        if stored is None:
            return
        units = stored.attrs.get("units") if hasattr(stored, "attrs") else getattr(stored, "units", None)
        if str(self.attributes.get("units")).startswith("seconds") and units != self.attributes["units"]:
            raise ValueError(f"its coordinate {name!r} has the units {units!r}. Give numbers in those units")
        if self.values.ndim:
            before = np.ma.filled(stored[...], np.nan if self.values.dtype.kind == "f" else None)
            now = self.values[tuple(map(slice, before.shape))]
            if ((before != now) & (before == before)).any():
                raise ValueError(f"its coordinate {name!r} has other values. Write to a new file, or remove this one")
        elif not np.can_cast(self.values.dtype, np.dtype(stored.dtype), "same_kind") and self.values.dtype.kind != "U":
            raise ValueError(f"its coordinate {name!r} holds {stored.dtype}, and cannot take {self.values}")

    def write(self, file: File, name: str, sizes: dict[str, int], steps: dict[str, int]) -> None:
        if file.get(name) is None:
            chunks = tuple(1024 if dim in steps else max(sizes[dim], 1) for dim in self.dims)
            file.create(name, self.dims, self.values.dtype, chunks, self.attributes)
        values = self.values.astype(object) if self.values.dtype.kind == "U" else self.values
        if self.values.ndim:
            file.get(name)[...] = values
        else:
            file.get(name)[steps[self.dims[0]] : steps[self.dims[0]] + 1] = values[None]


def _coordinates(coords: Mapping[str, Any], dims: tuple[str, ...], steps: dict[str, int]) -> dict[str, _Coordinate]:
    """A dataset's `coords` may be passed whole, so those of its own that lie along other dims are left out."""
    found = {}
    for name, given in coords.items():
        along = tuple(getattr(given, "dims", ())) or (name,)
        values, units = _encoded(given)
        if hasattr(given, "dims") and not set(along) <= set(dims):
            continue
        if not set(along) <= set(dims) or (not values.ndim and name not in steps):
            raise ValueError(f"the coordinate {name!r} needs a value for each index of one of the dims {dims}")
        attributes = {key: np.asarray(value).tolist() for key, value in getattr(given, "attrs", {}).items()}
        found[name] = _Coordinate(along, values, attributes | units)
    return found


def _encoded(given: Any) -> tuple[np.ndarray, dict[str, str]]:
    """Times become seconds, as the CF conventions have them. Floats let a step that is not yet written be NaN."""
    values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    first = values.flat[0] if values.dtype == object and values.size else None
    if hasattr(first, "calendar"):
        epoch = first.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)  # type: ignore[union-attr]
        seconds = np.vectorize(lambda time: (time - epoch).total_seconds(), [float])(values)
        return seconds, {"units": _EPOCH, "calendar": epoch.calendar}
    if first is not None:
        kind = "timedelta64[us]" if hasattr(first, "days") else "datetime64[us]" if hasattr(first, "year") else str
        values = values.astype(kind)
    if values.dtype.kind == "M":
        seconds = np.asarray((values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        return seconds, {"units": _EPOCH, "calendar": "proleptic_gregorian"}
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s")), {"units": "seconds", "dtype": "timedelta64[ns]"}
    return values, {}
