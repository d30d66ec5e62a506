"""Dates and durations as the numbers of a coordinate. Xarray, with cftime, does all arithmetic on calendars."""

import warnings
from typing import Any

import numpy as np

from shardwise._io.files.libraries import from_xarray, library

_UNITS = {"seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
_REAL_CALENDARS = "standard", "gregorian", "proleptic_gregorian"
_EPOCH = "since 1970-01-01"


def as_times(values: np.ndarray) -> np.ndarray | None:
    """As datetime64, timedelta64 or cftime's objects. None if the values are not times."""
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
    """The dtype and the attributes of a new coordinate. One that grows must hold times that are not yet known."""
    if times.dtype == object:  # cftime cannot decode a missing integer
        return np.dtype(float), {"units": f"seconds {_EPOCH}", "calendar": times.flat[0].calendar}
    known, kind = times[~np.isnat(times)], times.dtype.kind
    choices = [*_UNITS][2 if grows else 0 :]
    unit = next(name for name in choices if (known.astype(f"{kind}8[{_UNITS[name]}]") == known).all())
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
    """A vector of times as numbers of `dtype`, and for each whether it decodes to the same time.

    Floats in days cannot hold most hours exactly. So a whole second may come back a millisecond off, as it would from
    any writer. A time within a second must come back as it is.
    """
    is_duration, calendar = times.dtype.kind == "m", calendar.lower()
    own = times.flat[0].calendar if times.dtype == object else "proleptic_gregorian"
    if own in _REAL_CALENDARS and calendar in _REAL_CALENDARS:
        times = np.array([time.change_calendar(calendar) for time in times]) if times.dtype == object else times
    elif not is_duration and (times.dtype != object or not _is(own, calendar)):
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


def _is(own: str, calendar: str) -> bool:
    """Whether a calendar has this name in cftime, which knows `365_day` as `noleap`."""
    return library("cftime", "netcdf").datetime(2000, 1, 1, calendar=calendar).calendar == own


def _as_datetime64(times: np.ndarray) -> np.ndarray:
    if times.dtype != object:
        return times
    return np.array([time.change_calendar("proleptic_gregorian").isoformat() for time in times], "M8[us]")
