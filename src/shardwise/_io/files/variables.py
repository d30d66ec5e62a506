"""Making room for named variables and their coordinates in a NetCDF, HDF5 or Zarr file, which one rank does.

The files follow the conventions that xarray reads. A dim that the region indexes with an int, such as the time of a
forecast, grows as steps are written.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.arrays import undecoded
from shardwise._io.files.coding import MASKING, PACKING, Coding, text_of
from shardwise._io.files.coordinates import Coordinate, Labels, coordinates_in
from shardwise._io.files.formats import Attributes, File, Growth, Stored
from shardwise._io.files.regions import Region, indices_by_dim
from shardwise._io.files.targets import Target, Writers
from shardwise._layout.held import Slices
from shardwise._layout.sizes import ceil_div

CHUNK_BYTES = 1 << 24

_CODING = (*PACKING, *MASKING, "_Unsigned")


class Variables(NamedTuple):
    """What a call of `save` is to write."""

    names: list[str]
    """Without their group."""
    dims: Sequence[str] | None
    coords: Mapping[str, Any]
    region: Any
    attributes: Mapping[str, Attributes]
    """By the name of a variable or a coordinate."""
    global_attributes: Attributes
    compression: int
    shape: tuple[int, ...]
    """Of the values for one variable."""
    piece: tuple[int, ...]
    """A shape of chunks that no cut between two ranks divides, or else the longest piece's."""
    dtype: np.dtype[Any]
    own_dims: Mapping[str, tuple[str, ...]] | None = None
    """Each variable's, if they differ. `dims`, `shape` and `piece` then cover all the dims that any of them has."""


class Change:
    """All that a save changes in a file. Making one checks it against the file, and writes nothing."""

    def __init__(self, file: File, wanted: Variables) -> None:
        self.file, self.wanted = file, wanted
        found = {name: file.stored(name) for name in wanted.names}
        existing = {name: stored for name, stored in found.items() if stored is not None}
        dims = _dims_of(wanted, None if wanted.own_dims else next(iter(existing.values()), None))
        self.dims = dict(wanted.own_dims or dict.fromkeys(wanted.names, dims))
        for name, stored in found.items():
            _dims_of(wanted._replace(dims=self.dims[name]), stored)
        if bad := [
            name for name in (*dims, *wanted.coords) if not isinstance(name, str) or "/" in name or not name.strip(".")
        ]:
            raise ValueError(f"{bad[0]!r} cannot be the name of a dim or a coordinate. Give a word without a slash")
        indices = dict(zip(dims, indices_by_dim(wanted.region, len(dims), dims), strict=True))
        steps = {dim: int(at) for dim, at in indices.items() if not isinstance(at, slice) and np.ndim(at) == 0}
        coords = coordinates_in(wanted.coords, file, dims, steps)
        if unknown := wanted.attributes.keys() - {*wanted.names, *coords}:
            raise ValueError(f"attrs names {sorted(unknown)}, which are neither in variable nor in coords")
        if both := coords.keys() & wanted.names:
            raise ValueError(f"{sorted(both)} would be both a variable and a coordinate")

        before = file.sizes() | _own_sizes(existing, self.dims, steps)
        sizes = _sizes(before, wanted, indices, steps, coords)
        room = Region.of(wanted.region, tuple(sizes.values()), dims)
        if room.shape != wanted.shape:
            raise ValueError(
                f"the region has shape {room.shape} in the dims {sizes}, and the tensor {wanted.shape}. "
                "A dim grows only where the region indexes it with an int, so append one step at a time"
            )
        self.rows = dict(zip(dims, room.as_box(), strict=True))
        steps = {dim: self.rows[dim].start for dim in steps}
        written = {name: one.dims for name, one in coords.items()} | self.dims
        self.growth = Growth(sizes, set(steps), before, written)

        self.new: dict[str, Stored] = {}
        self.attributes: dict[str | None, Attributes] = {}
        """Those to change, of variables that exist, and under None of the file."""
        self.labels: dict[str, Labels] = {}
        self._plan_coordinates(coords, steps)
        others = {name: one.dims for name, one in coords.items() if name not in dims}
        self.variables = {name: self._plan_variable(name, found[name], others) for name in wanted.names}
        self._plan_attributes(None, file.global_attributes(), wanted.global_attributes, ())

    def targets(self, writers: Writers) -> list[Target]:
        found = []
        for name, stored in self.variables.items():
            dropped = tuple(at for at, dim in enumerate(self.dims[name]) if dim in self.growth.growing)
            found.append(Target(stored.coding, self._box_of(name), dropped, stored.chunks, writers))
        return found

    def _box_of(self, name: str) -> Slices:
        return tuple(self.rows[dim] for dim in self.dims[name])

    def boxes(self) -> dict[str, Slices]:
        """What is written of each coordinate and variable."""
        labelled = {name: labels.box for name, labels in self.labels.items()}
        return labelled | {name: self._box_of(name) for name in self.variables}

    def make_room(self) -> dict[str, str]:
        """Make all changes but the variables' values. Returns the mark that each array has been given, if any."""
        file = self.file
        file.begin(self.growth, self.new.values(), bool(self.attributes))
        marks = {} if file.is_atomic else {name: file.marks(name).add(box) for name, box in self.boxes().items()}
        file.make_dims(self.growth)
        for name, stored in self.new.items():
            file.create(name, stored, self.growth.growing, self.wanted.compression if name in self.variables else 0)
        for owner, attributes in self.attributes.items():
            file.set_attributes(owner, attributes)
        for name, labels in self.labels.items():
            undecoded(file.array(name))[labels.box or ...] = labels.numbers
        return marks

    def _plan_coordinates(self, coords: dict[str, Coordinate], steps: dict[str, int]) -> None:
        file, sizes = self.file, dict(self.growth.sizes)
        for name, coordinate in coords.items():
            given = self.wanted.attributes.get(name, {})
            coordinate = coordinate._replace(attributes=coordinate.attributes | dict(given))
            if (stored := file.stored(name)) is None:
                stored = self.new[name] = coordinate.new_in(file, sizes, steps)
            else:
                self._plan_attributes(name, stored.attributes, given, (*_CODING, "units", "calendar"))
            if labels := coordinate.labels(name, file, stored, sizes, steps):
                self.labels[name] = labels
        for dim in steps.keys() - self.growth.written.keys():
            if (stored := file.stored(dim)) is not None and math.prod(stored.shape[:1]) < sizes[dim]:
                raise ValueError(f"its dim {dim!r} has a coordinate, so a new step needs a value for it in coords")

    def _plan_variable(self, name: str, stored: Stored | None, others: Mapping[str, Sequence[str]]) -> Stored:
        """`others` has the dims of each coordinate that is not itself a dim."""
        given, sizes, dims = dict(self.wanted.attributes.get(name, {})), self.growth.sizes, self.dims[name]
        coordinates = [other for other, along in others.items() if set(along) <= set(dims)]
        listed = text_of(stored.attributes.get("coordinates", "")).split() if stored else []
        if not set(coordinates) <= set(listed):
            given["coordinates"] = " ".join(dict.fromkeys([*listed, *coordinates]))
        if stored is None:
            dtype, marker = self.file.storable(self.wanted.dtype)
            attributes = self.file.converted(_typed(dict(marker) | given, dtype))
            coding = Coding.of(dtype, attributes, netcdf=self.file.is_netcdf)
            piece = iter(self.wanted.piece)
            lengths = {
                dim: 1 if dim in self.growth.growing else min(max(next(piece), 1), max(n, 1))
                for dim, n in sizes.items()
            }
            chunks = _capped([lengths[dim] for dim in dims], dtype.itemsize)
            stored = Stored(dims, tuple(sizes[dim] for dim in dims), coding, attributes, chunks)
            self.new[name] = stored
        else:
            box = self._box_of(name)
            is_whole = all(rows.start == 0 and rows.stop >= n for rows, n in zip(box, stored.shape, strict=True))
            self._plan_attributes(
                name,
                stored.attributes,
                _typed(given, stored.coding.dtype),
                _CODING if is_whole else (*_CODING, "units"),
            )
        stored.coding.check_kind(self.wanted.dtype)
        return stored

    def _plan_attributes(self, name: str | None, old: Attributes, given: Attributes, fixed: Sequence[str]) -> None:
        """An attribute in `fixed` would change the meaning of what is stored. Only units can be added to it."""
        new = self.file.converted(given)
        changed = {key: value for key, value in new.items() if key not in old or not _is_same(old[key], value)}
        if clash := [key for key in changed if key in fixed and (key in old or key != "units")]:
            raise ValueError(
                f"{name!r} is stored with {clash[0]}={old.get(clash[0])!r}, and not {given[clash[0]]!r}. "
                "Write to a new variable or file"
            )
        if changed:
            self.attributes[name] = changed


def _typed(attributes: Attributes, dtype: np.dtype[Any]) -> Attributes:
    """Readers ignore a fill value or a valid range that does not have the variable's own dtype."""
    numbers = {name: np.asarray(attributes[name]) for name in MASKING if name in attributes}
    typed = {
        name: Coding(dtype).encode(found.ravel()).astype(dtype).reshape(found.shape) for name, found in numbers.items()
    }
    return {**attributes, **{name: found[()] for name, found in typed.items()}}


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(new, str):
        return text_of(old) == new
    old, new = np.ravel(old), np.ravel(new)
    return np.array_equal(old, new, equal_nan=old.dtype.kind == new.dtype.kind == "f")


def _dims_of(wanted: Variables, existing: Stored | None) -> tuple[str, ...]:
    stored = () if existing is None else existing.dims
    if wanted.dims is not None and stored and tuple(wanted.dims) != stored:
        raise ValueError(f"the variable has the dims {stored} already, and not {tuple(wanted.dims)}")
    if wanted.dims is None and existing is None and wanted.region is not None:
        raise ValueError('a new variable needs the names of its dims, as in dims=("time", "lat", "lon")')
    ndim = len(wanted.shape if existing is None else existing.shape)
    dims = tuple(wanted.dims or stored or (f"{wanted.names[0]}_dim_{dim}" for dim in range(ndim)))
    if len(set(dims)) < len(dims) or (existing is not None and len(dims) != ndim):
        raise ValueError(f"the variable needs a name of its own for each of its dims, and they are {dims}")
    return dims


def _own_sizes(existing: dict[str, Stored], dims: dict[str, tuple[str, ...]], steps: dict[str, int]) -> dict[str, int]:
    """In HDF5 and Zarr, variables may differ in the size of a dim with one name."""
    sizes: dict[str, set[int]] = {}
    for name, stored in existing.items():
        for dim, n in zip(dims[name], stored.shape, strict=True):
            sizes.setdefault(dim, set()).add(n)
    if uneven := [dim for dim, found in sizes.items() if len(found) > 1 and dim not in steps]:
        raise ValueError(f"the variables {[*existing]} differ in the size of {uneven[0]!r}. Save them one at a time")
    return {dim: max(found) for dim, found in sizes.items()}


def _sizes(
    stored: dict[str, int],
    wanted: Variables,
    indices: dict[str, Any],
    steps: dict[str, int],
    coords: dict[str, Coordinate],
) -> dict[str, int]:
    """Of the dims, once the file has room."""
    if len(indices) - len(steps) != len(wanted.shape):
        left = tuple(dim for dim in indices if dim not in steps)
        raise ValueError(f"the region leaves the dims {left}, but the tensor has shape {wanted.shape}")
    known = {dim: n for one in coords.values() if one.values.ndim for dim, n in zip(one.dims, one.values.shape)}
    given, sizes = iter(wanted.shape), {}
    for dim, index in indices.items():
        if dim in steps:
            sizes[dim] = max(stored.get(dim, 0), known.get(dim, 0), steps[dim] + 1)
        else:
            length = next(given)
            sizes[dim] = stored.get(dim, known.get(dim, length + (getattr(index, "start", 0) or 0)))
    return sizes


def _capped(chunks: list[int], itemsize: int) -> tuple[int, ...]:
    """Divided, leading dims first, until a chunk is quick to read. A length is divided evenly if that costs little."""
    for dim, length in enumerate(chunks):
        longest = max(CHUNK_BYTES // (math.prod(chunks[dim + 1 :]) * itemsize), 1)
        fewest = ceil_div(length, longest)
        parts = next((parts for parts in range(fewest, 2 * fewest + 1) if length % parts == 0), fewest)
        chunks[dim] = ceil_div(length, parts)
    return tuple(chunks)
