"""The labels along a variable's dims, encoded as the CF conventions have them, and checked against a file's own."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.arrays import undecoded
from shardwise._io.files.coding import Coding, text_of
from shardwise._io.files.formats import File, Stored
from shardwise._io.files.libraries import library
from shardwise._io.files.times import as_times, encode_times, units_for
from shardwise._layout.held import Slices

STEPS_IN_CHUNK = 1024


class Labels(NamedTuple):
    """Stored numbers or strings that go into a box of a coordinate."""

    box: Slices
    numbers: np.ndarray


class Coordinate(NamedTuple):
    """A coordinate as the user has given it."""

    dims: tuple[str, ...]
    values: np.ndarray
    """Without dims if the coordinate is a scalar, or if they are one step's."""
    attributes: dict[str, Any]

    def new_in(self, file: File, sizes: dict[str, int], steps: dict[str, int]) -> Stored:
        """The variable to create for it."""
        shape, grows = tuple(sizes[dim] for dim in self.dims), any(dim in steps for dim in self.dims)
        dtype, attributes = self.values.dtype, dict(self.attributes)
        if _is_time(self.values):
            dtype, units = units_for(self.values, grows, file.has_int64)
            attributes |= units
        elif dtype.kind in "iu" and self.values.ndim < len(shape) and shape != (1,):
            dtype = np.dtype(float)  # the other steps are NaN for now
        dtype, marker = file.storable(dtype)
        attributes = file.converted(dict(marker) | attributes)
        chunks = tuple(
            STEPS_IN_CHUNK if self.dims == (dim,) and grows else 1 if dim in steps else max(sizes[dim], 1)
            for dim in self.dims
        )
        return Stored(self.dims, shape, Coding.of(dtype, attributes, netcdf=file.is_netcdf), attributes, chunks)

    def labels(
        self, name: str, file: File, stored: Stored, sizes: dict[str, int], steps: dict[str, int]
    ) -> Labels | None:
        """What to write, or None if the file has it already. Raises if stored data would get other labels."""
        box = tuple(slice(0, sizes[dim]) for dim in self.dims)
        if self.values.ndim < len(self.dims):
            box = (slice(steps[self.dims[0]], steps[self.dims[0]] + 1),)
        elif self.values.shape != (shape := tuple(rows.stop for rows in box)):
            raise ValueError(f"the coordinate {name!r} has shape {self.values.shape}, but its dims have {shape}")
        if len(stored.shape) != len(self.dims) or stored.dims not in ((), self.dims):
            raise ValueError(f"its coordinate {name!r} has the dims {stored.dims}, and not {self.dims}")
        try:
            numbers, is_exact = self._encoded(stored)
        except (TypeError, ValueError) as error:
            raise ValueError(f"its coordinate {name!r} cannot take {self.values}: {error}") from error
        numbers, is_exact = (found.reshape([rows.stop - rows.start for rows in box]) for found in (numbers, is_exact))

        is_known, length = np.zeros(numbers.shape, bool), 0
        if (array := file.array(name)) is not None:
            before, is_set = _read(array, stored, file.marks(name).boxes(), box)
            if file.is_netcdf and before.dtype.kind in "iu":  # the NetCDF library fills steps that are not yet written
                is_set &= before != library("netCDF4", "netcdf").default_fillvals[before.dtype.str[1:]]
            overlap: Any = (*map(slice, before.shape), ...)
            length = math.prod(stored.shape[:1])
            if (is_set & ~self._is_equal(before, numbers[overlap])).any():
                raise ValueError(f"its coordinate {name!r} has other values. {self._remedy(name, steps)}")
            is_known[overlap] = is_set
        if (inexact := self.values.ravel()[~(is_exact | is_known).ravel()]).size:
            raise ValueError(
                f"its coordinate {name!r} holds {stored.coding.dtype} {text_of(stored.attributes['units'])!r}, "
                f"and cannot take {inexact[0]!s} exactly. Write to a new file"
            )
        if is_known.all() and array is not None:
            return None
        if self.values.ndim < len(self.dims) and (gap := box[0].start - length) > 0:
            if (missing := "" if numbers.dtype.kind in "OS" else stored.coding.missing) is None:
                raise ValueError(f"its coordinate {name!r} cannot mark a step as missing. Write step {length} next")
            numbers = np.concatenate([np.full(gap, missing, numbers.dtype), numbers])
            box = (slice(length, box[0].stop),)
        return Labels(box, numbers)

    def _encoded(self, stored: Stored) -> tuple[np.ndarray, np.ndarray]:
        """The values as a vector of stored numbers, and whether each stands for its value exactly."""
        values, coding = self.values.ravel(), stored.coding
        is_exact, units = np.ones(values.shape, bool), text_of(stored.attributes.get("units", ""))
        if (values.dtype.kind == "U") != (coding.dtype.kind in "OSTU"):
            raise TypeError(f"it holds {coding.dtype}")
        if values.dtype.kind == "U":
            if coding.dtype.kind in "SU" and (values.astype(coding.dtype).astype(str) != values).any():
                raise ValueError(f"it holds {coding.dtype}")
            return values.astype(coding.dtype if coding.dtype.kind == "S" else object), is_exact
        if not _is_time(values):
            if " since " in units and text_of(self.attributes.get("units", units)) != units:
                raise ValueError(f"it is in {units!r}, and they are in {self.attributes['units']!r}")
            is_encoded = not Coding.of(values.dtype, self.attributes).is_plain  # as xarray leaves them undecoded
            return (Coding(coding.dtype) if is_encoded else coding).encode(values).astype(coding.dtype), is_exact
        present = np.ones(values.shape, bool) if values.dtype == object else ~np.isnat(values)
        if coding.packing or (coding.missing is None and not present.all()):
            raise ValueError("it is packed" if coding.packing else "it cannot mark a time as missing")
        numbers, calendar = np.full(values.shape, coding.missing or 0, coding.dtype), stored.attributes.get("calendar")
        if present.any():
            found = encode_times(values[present], units, text_of(calendar or "standard"), coding.dtype)
            numbers[present], is_exact[present] = coding.encode(found[0]), found[1]
        return numbers, is_exact

    def _is_equal(self, before: np.ndarray, now: np.ndarray) -> np.ndarray:
        """Two writers may round a time in floats differently."""
        if _is_time(self.values) and now.dtype == np.float64:
            return abs(before - now) <= np.spacing(abs(now))
        return before == (_texts(now) if now.dtype.kind in "OS" else now)

    def _remedy(self, name: str, steps: dict[str, int]) -> str:
        if self.dims or not steps:
            return "Write to a new file, or remove this one"
        return (
            f"If it changes with each step, write a new file with coords={{{name!r}: ({next(iter(steps))!r}, value)}}"
        )


def _is_time(values: np.ndarray) -> bool:
    return values.dtype.kind in "MmO"


def _read(array: Any, stored: Stored, unfinished: list[Slices], box: Slices) -> tuple[np.ndarray, np.ndarray]:
    """The stored numbers in as much of the box as the array has, and which of them are not missing."""
    box = tuple(slice(min(rows.start, n), min(rows.stop, n)) for rows, n in zip(box, stored.shape, strict=True))
    numbers = np.asarray(undecoded(array)[box or ...])
    is_set = np.ones(numbers.shape, bool)
    if numbers.dtype.kind in "iuf":
        is_set[...] = ~np.isnan(numbers) & ~np.ma.getmaskarray(stored.coding.decode(numbers))
    elif numbers.dtype.kind in "OSTU":
        numbers = _texts(numbers)
        is_set[...] = numbers != ""
    for marked in unfinished:
        is_set[tuple(slice(max(i.start - j.start, 0), max(i.stop - j.start, 0)) for i, j in zip(marked, box))] = False
    return numbers, is_set


def _texts(values: np.ndarray) -> np.ndarray:
    return np.array([text_of(text) for text in values.flat], object).reshape(values.shape)


def coordinates_in(
    coords: Mapping[str, Any], file: File, dims: tuple[str, ...], steps: dict[str, int]
) -> dict[str, Coordinate]:
    """A dataset's `coords` may be passed whole, so those of its own that lie along other dims are left out."""
    found = {}
    for name, given in coords.items():
        along, values, attributes = _parts_of(name, given, dims)
        fits = set(along) <= set(dims) and (values.ndim == len(along) or (len(along) == 1 and along[0] in steps))
        if not along and (stored := file.stored(name)) is not None and stored.shape:
            along, fits = stored.dims, len(stored.dims) == 1 and stored.dims[0] in steps
        elif not along:
            fits = name not in file.sizes()
        if fits:
            found[name] = Coordinate(along, values, attributes)
        elif name in dims or not hasattr(given, "dims"):
            raise ValueError(f"the coordinate {name!r} needs a value for each index of one of the dims {dims}")
    return found


def _parts_of(name: str, given: Any, dims: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray, dict[str, Any]]:
    """The dims, values and attributes of an array, an array of xarray, or a tuple of the three as xarray takes it."""
    along, attributes = tuple(getattr(given, "dims", ())), dict(getattr(given, "attrs", {}))
    if isinstance(given, tuple) and len(given) in (2, 3) and isinstance(given[0], str | tuple):
        named = (given[0],) if isinstance(given[0], str) else given[0]
        if name not in dims or named == (name,):
            along, given, attributes = named, given[1], dict(*given[2:])
    values = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    if (times := as_times(values)) is not None:
        values = times
    elif values.dtype.kind in "OST":
        values = _texts(values).astype(str)
    values = values.astype(values.dtype.newbyteorder("="))
    return along or ((name,) if values.ndim or name in dims else ()), values, attributes
