"""This module works out, and makes, the changes that a NetCDF, HDF5 or Zarr file needs before values go into it.

Those are new dims, variables, coordinates and attributes, and one rank makes them. The files follow the conventions
that xarray reads. A dim that the region indexes with an int, such as the time of a forecast, grows as steps are
written. Throughout, `steps` has those dims, each with its index.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.cf_coordinates import Coordinate, Labels, coordinates_in
from shardwise._io.files.cf_values import MASKING, PACKING, Coding, text_of
from shardwise._io.files.formats.base import Attributes, DatasetFile, DimChanges, StoredVariable
from shardwise._io.files.libraries import undecoded
from shardwise._io.files.regions import Channels, Region, channels_of, indices_by_dim, level_dims, without_level
from shardwise._io.files.writing.operands import Writers, WriteTarget
from shardwise._layout.held import Slices
from shardwise._layout.sizes import ceil_div

CHUNK_BYTES = 1 << 24
"""A chunk of a new variable has at most this many bytes, so that it is quick to read."""

_CODING = (*PACKING, *MASKING, "_Unsigned")

Dims = Mapping[str, tuple[str, ...]]


class SaveRequest(NamedTuple):
    """This describes the variables that a call of `save` is to write."""

    names: list[str]
    """These are the variables' names, without their group."""
    dims: Sequence[str] | None
    coords: Mapping[str, Any]
    region: Any
    attributes: Mapping[str, Attributes]
    """This has the attributes to set, by the name of a variable or a coordinate."""
    global_attributes: Attributes
    compression: int
    shape: tuple[int, ...]
    """The values for one variable have this shape."""
    piece: tuple[int, ...]
    """This is a shape of chunks that no cut between two ranks divides, or else that of the longest piece."""
    dtype: np.dtype[Any]
    own_dims: Mapping[str, tuple[str, ...]] | None = None
    """This has each variable's dims if they differ. `dims`, `shape` and `piece` then cover those of all."""


class FileChange:
    """This is all that a save changes in a file. Making one checks it against the file, and writes nothing."""

    def __init__(self, file: DatasetFile, wanted: SaveRequest) -> None:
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
        region = Region.of(wanted.region, tuple(sizes.values()), dims)
        if region.shape != wanted.shape:
            raise ValueError(
                f"the region has shape {region.shape} in the dims {sizes}, and the tensor {wanted.shape}. "
                "A dim grows only where the region indexes it with an int, so append one step at a time"
            )
        self.rows = dict(zip(dims, region.as_box(), strict=True))
        steps = {dim: self.rows[dim].start for dim in steps}
        written = {name: one.dims for name, one in coords.items()} | self.dims
        self.growth = DimChanges(sizes, set(steps), before, written)

        self.new: dict[str, StoredVariable] = {}
        self.attributes: dict[str | None, Attributes] = {}
        """These attributes change, by the name of an existing variable, or under None for the file."""
        self.labels: dict[str, Labels] = {}
        self._plan_coordinates(coords, steps)
        others = {name: one.dims for name, one in coords.items() if name not in dims}
        self.variables = {name: self._plan_variable(name, found[name], others) for name in wanted.names}
        self._plan_attributes(None, file.global_attributes(), wanted.global_attributes, ())

    def targets(self, writers: Writers) -> list[WriteTarget]:
        found = []
        for name, stored in self.variables.items():
            dropped = tuple(at for at, dim in enumerate(self.dims[name]) if dim in self.growth.growing)
            found.append(WriteTarget(stored.coding, self._box_of(name), dropped, stored.chunks, writers))
        return found

    def _box_of(self, name: str) -> Slices:
        return tuple(self.rows[dim] for dim in self.dims[name])

    def boxes(self) -> dict[str, Slices]:
        """Return the box that is written of each coordinate and variable."""
        labelled = {name: labels.box for name, labels in self.labels.items()}
        return labelled | {name: self._box_of(name) for name in self.variables}

    def prepare(self) -> dict[str, str]:
        """Make all changes but the variables' values, and return the name of each array's new mark, if any."""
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

    def _plan_variable(
        self, name: str, stored: StoredVariable | None, others: Mapping[str, Sequence[str]]
    ) -> StoredVariable:
        """Check an existing variable, or describe a new one. `others` has the dims of coordinates that are no dim."""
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
            stored = StoredVariable(dims, tuple(sizes[dim] for dim in dims), coding, attributes, chunks)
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
        """Record the attributes that change, and refuse a change to one in `fixed`.

        Those would change the meaning of what is stored. Of them, only units can be added later.
        """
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
    """Cast fill values and valid ranges to the variable's dtype, since readers ignore them otherwise."""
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


def _dims_of(wanted: SaveRequest, existing: StoredVariable | None) -> tuple[str, ...]:
    """Return the names of a variable's dims: those that are given, those that are stored, or made-up ones."""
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


def _own_sizes(
    existing: dict[str, StoredVariable], dims: dict[str, tuple[str, ...]], steps: dict[str, int]
) -> dict[str, int]:
    """Return the sizes of the existing variables' dims. In HDF5 and Zarr, dims of one name may differ in size."""
    sizes: dict[str, set[int]] = {}
    for name, stored in existing.items():
        for dim, n in zip(dims[name], stored.shape, strict=True):
            sizes.setdefault(dim, set()).add(n)
    if uneven := [dim for dim, found in sizes.items() if len(found) > 1 and dim not in steps]:
        raise ValueError(f"the variables {[*existing]} differ in the size of {uneven[0]!r}. Save them one at a time")
    return {dim: max(found) for dim, found in sizes.items()}


def _sizes(
    stored: dict[str, int],
    wanted: SaveRequest,
    indices: dict[str, Any],
    steps: dict[str, int],
    coords: dict[str, Coordinate],
) -> dict[str, int]:
    """Return the size that each dim will have after the save."""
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
    """Divide a chunk, leading dims first, down to `CHUNK_BYTES`. A length is divided evenly if that costs little."""
    for dim, length in enumerate(chunks):
        longest = max(CHUNK_BYTES // (math.prod(chunks[dim + 1 :]) * itemsize), 1)
        fewest = ceil_div(length, longest)
        parts = next((parts for parts in range(fewest, 2 * fewest + 1) if length % parts == 0), fewest)
        chunks[dim] = ceil_div(length, parts)
    return tuple(chunks)


def assign_channels(
    file: DatasetFile, wanted: SaveRequest, given: Dims, shape: tuple[int, ...]
) -> tuple[SaveRequest, list[Channels]]:
    """Work out which channels of a stacked tensor of `shape` go to which variable.

    The result has `wanted` with each variable's own dims, which are `given` or stored, and each one's channels.
    """
    stored = {name: found.dims for name in wanted.names if (found := file.stored(name)) is not None and found.dims}
    own, count = stored | dict(given), len(wanted.names)
    if given or (wanted.dims is None and len(set(stored.values())) > 1):
        if missing := [name for name in wanted.names if name not in own]:
            raise ValueError(f"the variable {missing[0]!r} needs the names of its dims, in a dict of dims by variable")
        wanted, channels = _with_own_dims(file, wanted, {name: own[name] for name in wanted.names})
    else:
        channels = channels_of([1] * count, [None] * count)
    if shape[:1] != (channels[-1].stop,):
        counts = {name: found.stop - found.start for name, found in zip(wanted.names, channels, strict=True)}
        advice = "If some have levels, give each one's dims in a dict"
        advice = f"Their numbers of levels are {counts}" if wanted.own_dims else advice
        raise ValueError(f"there are {count} variable(s) for the first dim of {shape}. {advice}")
    return wanted, channels


def _with_own_dims(file: DatasetFile, wanted: SaveRequest, own: Dims) -> tuple[SaveRequest, list[Channels]]:
    """Assign the channels of variables whose dims may differ by a dim of levels."""
    dims, region = tuple(dict.fromkeys(dim for names in own.values() for dim in names)), wanted.region
    by_name = region is None or (isinstance(region, Mapping) and all(isinstance(key, str) for key in region))
    if not by_name and len(set(own.values())) > 1:
        raise ValueError('the variables have different dims, so the region must name them, as in region={"time": 0}')
    indices = dict(zip(dims, indices_by_dim(region, len(dims), dims), strict=True))
    steps = {dim: int(at) for dim, at in indices.items() if not isinstance(at, slice) and np.ndim(at) == 0}
    kept = [[dim for dim in names if dim not in steps] for names in own.values()]
    levels = level_dims(kept)
    shared, *others = set(map(without_level, kept, levels))
    if others or len(shared) != len(wanted.shape):
        examples = {names: name for name, names in own.items()}
        found = ", and ".join(f"{name!r} has the dims {names}" for names, name in examples.items())
        raise ValueError(
            f"the variables cannot share channels of the shape {wanted.shape}: {found}. Beyond the dims of a "
            "channel and those that the region indexes with an int, some may have one dim of levels"
        )

    coords = coordinates_in(wanted.coords, file, dims, steps)
    totals = {dim: len(coords[dim].values) for dim in dims if dim in coords and dim not in steps} | file.sizes()
    sizes = dict(zip(shared, wanted.shape, strict=True))
    for dim in (dim for dim in dims if dim not in steps and dim not in shared):
        if dim not in totals:
            raise ValueError(f"the number of levels along {dim!r} is not known. Give their values in coords")
        (sizes[dim],) = Region.of({0: indices[dim]}, [totals[dim]]).shape
    counts = [1 if level is None else sizes[names[level]] for names, level in zip(kept, levels, strict=True)]
    piece, left = dict(zip(shared, wanted.piece, strict=True)), [dim for dim in dims if dim not in steps]
    shape, chunks = tuple(sizes[dim] for dim in left), tuple(piece.get(dim, 1) for dim in left)
    return wanted._replace(dims=dims, shape=shape, piece=chunks, own_dims=own), channels_of(counts, levels)
