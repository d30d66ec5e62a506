"""This module encodes coordinates by the CF conventions, and checks them against those that a file has already.

A coordinate holds the labels along a variable's dims, such as latitudes or dates. Dates and durations are stored as
numbers with a unit such as "seconds since 1970-01-01"; xarray, with cftime, does all arithmetic on calendars.

Throughout, `steps` has the dims that the region indexes with an int, each with that index. Those dims may grow.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.cf_values import Coding, text_of
from shardwise._io.files.formats.base import DatasetFile, StoredVariable
from shardwise._io.files.libraries import from_xarray, library, undecoded
from shardwise._io.files.regions import extent_of
from shardwise._layout.held import Slices

STEPS_IN_CHUNK = 1024
"""The coordinate of a growing dim is stored in chunks of this many steps."""

_TIME_UNITS = {"seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
_REAL_CALENDARS = "standard", "gregorian", "proleptic_gregorian"
_EPOCH = "since 1970-01-01"


class Labels(NamedTuple):
    """These stored numbers or strings go into a box of a coordinate."""

    box: Slices
    numbers: np.ndarray


class Coordinate(NamedTuple):
    """This is a coordinate as the user has given it, before it is encoded."""

    dims: tuple[str, ...]
    values: np.ndarray
    """The values have no dims if the coordinate is a scalar, or if they are those of a single step."""
    attributes: dict[str, Any]

    def new_in(self, file: DatasetFile, sizes: dict[str, int], steps: dict[str, int]) -> StoredVariable:
        """Describe the variable to create for this coordinate in a file that lacks it."""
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
        return StoredVariable(self.dims, shape, Coding.of(dtype, attributes, netcdf=file.is_netcdf), attributes, chunks)

    def labels(
        self, name: str, file: DatasetFile, stored: StoredVariable, sizes: dict[str, int], steps: dict[str, int]
    ) -> Labels | None:
        """Return what to write, or None if the file has it already. Raise if stored data would get other labels."""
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
        numbers, is_exact = (found.reshape(extent_of(box)) for found in (numbers, is_exact))

        is_known, length = np.zeros(numbers.shape, bool), 0
        if (array := file.array(name)) is not None:
            before, is_set = _read_labels(array, stored, file.marks(name).boxes(), box)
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

    def _encoded(self, stored: StoredVariable) -> tuple[np.ndarray, np.ndarray]:
        """Return the values as a vector of stored numbers, and whether each stands for its value exactly."""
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
        """Compare stored labels with new ones. Two writers may round a time in floats differently."""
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


def _read_labels(
    array: Any, stored: StoredVariable, unfinished: list[Slices], box: Slices
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stored numbers in as much of the box as the array has, and a mask of those that have been set."""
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
    coords: Mapping[str, Any], file: DatasetFile, dims: tuple[str, ...], steps: dict[str, int]
) -> dict[str, Coordinate]:
    """Convert the user's `coords` to the coordinates of a variable that has these dims.

    A dataset's `coords` may be passed whole, so those of its own that lie along other dims are left out.
    """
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
    """Return the dims, values and attributes of an array, an array of xarray, or a tuple of those three."""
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


def as_times(values: np.ndarray) -> np.ndarray | None:
    """Return the values as datetime64, timedelta64 or cftime's objects, or None if they are not times."""
    if values.dtype.kind in "Mm":
        unit, _ = np.datetime_data(values.dtype)
        return values.astype(f"{values.dtype.kind}8[{'ns' if unit in ('ns', 'ps', 'fs', 'as') else 'us'}]")
    first = values.flat[0] if values.dtype == object and values.size else None
    if hasattr(first, "calendar"):
        return values
    if not hasattr(first, "days") and not hasattr(first, "year"):
        return None
    kind = np.timedelta64 if hasattr(first, "days") else np.datetime64
    found = [time.to_numpy() if hasattr(time, "to_numpy") else kind(time) for time in values.flat]  # pandas has ns
    return as_times(np.array(found).reshape(values.shape))


def units_for(times: np.ndarray, grows: bool, has_int64: bool) -> tuple[np.dtype[Any], dict[str, Any]]:
    """Choose the dtype and attributes of a new time coordinate. One that grows must hold times not yet known."""
    if times.dtype == object:  # cftime cannot decode a missing integer
        return np.dtype(float), {"units": f"seconds {_EPOCH}", "calendar": times.flat[0].calendar}
    known, kind = times[~np.isnat(times)], times.dtype.kind
    choices = [*_TIME_UNITS][2 if grows else 0 :]
    unit = next(name for name in choices if (known.astype(f"{kind}8[{_TIME_UNITS[name]}]") == known).all())
    unit = unit if has_int64 else "seconds"
    attributes: dict[str, Any] = {"units": f"{unit} {_EPOCH}", "calendar": "proleptic_gregorian"}
    if kind == "m":
        attributes = {"units": unit, "dtype": "timedelta64[ns]"}
    if not has_int64:
        return np.dtype(float), attributes
    if grows or known.size < times.size:
        attributes["_FillValue"] = np.iinfo(np.int64).min
    return np.dtype(np.int64), attributes


def encode_times(times: np.ndarray, units: str, calendar: str, dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Encode a vector of times as numbers of `dtype`, and say for each whether it decodes to the same time.

    Floats in days cannot hold most hours exactly. So a whole second may come back a millisecond off, as it would from
    any writer. A time within a second must come back as it is.
    """
    is_duration, calendar = times.dtype.kind == "m", calendar.lower()
    own = times.flat[0].calendar if times.dtype == object else "proleptic_gregorian"
    if own in _REAL_CALENDARS and calendar in _REAL_CALENDARS:
        times = np.array([time.change_calendar(calendar) for time in times]) if times.dtype == object else times
    elif not is_duration and (times.dtype != object or not _is_same_calendar(own, calendar)):
        raise ValueError(f"it is in {units!r}, with the calendar {calendar!r}, and not {own!r}. Give its own times")
    if is_duration == (" since " in units):
        raise ValueError(f"it is in {units!r}, so it takes no {'durations' if is_duration else 'dates'}. Give numbers")
    coders, variable = from_xarray("coders"), from_xarray("core.variable").Variable
    attributes = {"units": units} | ({} if is_duration else {"calendar": calendar})
    if is_duration:
        coder = coders.CFTimedeltaCoder("ns", decode_via_units=True)
    else:
        coder = coders.CFDatetimeCoder(use_cftime=True if times.dtype == object else None, time_unit="ns")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # xarray changes units that are too coarse, which the comparison below finds
        encoding = attributes | {"dtype": np.dtype(float if dtype.kind == "f" else np.int64)}
        numbers = coder.encode(variable("time", times, None, encoding)).values.astype(dtype)
        try:
            back = coder.decode(variable("time", numbers.copy(), attributes)).values  # it scales durations in place
        except (ValueError, OverflowError):
            return numbers, np.zeros(times.shape, bool)
    if times.dtype == object:
        error, is_whole = (back - times).astype("m8[us]"), np.array([not time.microsecond for time in times])
    else:
        error, is_whole = _as_datetime64(back) - times, times.astype(f"{times.dtype.kind}8[s]") == times
    return numbers, abs(error) <= np.where(is_whole & (dtype.kind == "f"), 1, 0).astype("m8[ms]")


def _is_same_calendar(own: str, calendar: str) -> bool:
    """Return whether `own` is cftime's name for `calendar`. It knows `365_day` as `noleap`, for example."""
    return library("cftime", "netcdf").datetime(2000, 1, 1, calendar=calendar).calendar == own


def _as_datetime64(times: np.ndarray) -> np.ndarray:
    if times.dtype != object:
        return times
    return np.array([time.change_calendar("proleptic_gregorian").isoformat() for time in times], "M8[us]")
