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
from shardwise._api.files.coordinates import Coordinate, coordinates_in
from shardwise._api.files.formats import File, open_to_write
from shardwise._api.files.regions import Region, indices_by_dim
from shardwise._api.files.targets import check_dtype

CHUNK_BYTES = 1 << 24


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
    if nested := [name for name in wanted.names if "/" in name]:
        raise ValueError(f"the name {nested[0]!r} is of a variable in a group. Open the file, and pass that array")
    file = open_to_write(path, files)
    found = [file.get(name) for name in wanted.names]
    existing = [array for array in found if array is not None]
    dims = _dims_of(wanted, next(iter(existing), None))
    for array in existing:
        _dims_of(wanted._replace(dims=dims), array)
        check_dtype(array, wanted.dtype)
    indices = dict(zip(dims, indices_by_dim(wanted.region, len(dims), dims), strict=True))
    steps = {dim: int(index) for dim, index in indices.items() if not isinstance(index, slice) and np.ndim(index) == 0}
    coords = coordinates_in(wanted.coords, dims, steps)
    sizes = _sizes(file, wanted, indices, steps, coords)
    shape = tuple(sizes.values())
    if (room := Region.of(wanted.region, shape, dims)).shape != wanted.shape:
        raise ValueError(
            f"the region has shape {room.shape} in the dims {sizes}, and the tensor {wanted.shape}. "
            "A dim grows only where the region indexes it with an int, so append one step at a time"
        )
    room.as_box()
    coords = {name: coordinate.fitted(name, file.get(name), sizes, steps) for name, coordinate in coords.items()}
    for dim in steps:
        if dim not in coords and file.get(dim) is not None and file.get(dim).shape[0] < sizes[dim]:
            raise ValueError(f"its dim {dim!r} has a coordinate, so a new step needs a value for it in coords")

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
    file: File, wanted: Variables, indices: dict[str, Any], steps: dict[str, int], coords: dict[str, Coordinate]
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
