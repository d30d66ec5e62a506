"""The values along a variable's dims, encoded as the CF conventions have them, and checked against a file's own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwise._api.files.formats import File

_EPOCH = "seconds since 1970-01-01"
_SECONDS_IN = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_USUAL_CALENDARS = None, "standard", "gregorian", "proleptic_gregorian"


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: np.ndarray
    """Encoded. Without dims if they are one step's."""
    attributes: dict[str, Any]
    is_time: bool

    def fitted(self, name: str, stored: Any, sizes: dict[str, int], steps: dict[str, int]) -> "Coordinate":
        """In the units of the `stored` one, if there is one. Raises if it would give stored data other labels."""
        shape = tuple(sizes[dim] for dim in self.dims)
        if self.values.ndim and self.values.shape != shape:
            raise ValueError(f"the coordinate {name!r} has shape {self.values.shape}, but its dims have {shape}")
        if stored is None:
            has_gaps = not self.values.ndim and shape != (1,) and self.values.dtype.kind in "iu"
            return self._replace(values=self.values.astype(float)) if has_gaps else self  # which can be NaN
        values, before = self._in_units_of(name, stored) if self.is_time else self.values, _values_of(stored)
        if before.dtype.kind in "iu" and (values.dtype.kind not in "iuf" or (values % 1).any()):
            raise ValueError(f"its coordinate {name!r} holds {before.dtype}, and cannot take {values}")
        values = values.astype(before.dtype) if before.dtype.kind in "iuf" else values
        if values.ndim:
            now = values[tuple(map(slice, before.shape))]
        elif (step := steps[self.dims[0]]) > len(before) and before.dtype.kind != "f":
            raise ValueError(f"its coordinate {name!r} cannot mark a step as missing. Write step {len(before)} next")
        else:
            before, now = before[step:][:1], values
        if ((before != now) & (before == before)).any():
            raise ValueError(f"its coordinate {name!r} has other values. Write to a new file, or remove this one")
        return self._replace(values=values)

    def _in_units_of(self, name: str, stored: Any) -> np.ndarray:
        attributes = stored.attrs if hasattr(stored, "attrs") else stored.__dict__
        units, calendar = str(attributes.get("units")), attributes.get("calendar")
        (unit, _, start), own = units.partition(" since "), self.attributes.get("calendar")
        is_usual = calendar in _USUAL_CALENDARS and own in _USUAL_CALENDARS
        if units == self.attributes["units"] and (is_usual or calendar == own):
            return self.values
        if not is_usual or unit not in _SECONDS_IN or bool(start) != bool(own) or len(start.split()) > 2:
            raise ValueError(f"its coordinate {name!r} is in {units!r}, with the calendar {calendar!r}. Give numbers")
        day, *time = start.split() or ["1970-01-01"]
        day = "-".join(part.zfill(2) for part in day.split("-"))
        offset = (np.datetime64("T".join([day, *time])) - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return np.asarray((self.values - offset) / _SECONDS_IN[unit])

    def write(self, file: File, name: str, sizes: dict[str, int], steps: dict[str, int]) -> None:
        if file.get(name) is None:
            chunks = tuple(1024 if dim in steps else max(sizes[dim], 1) for dim in self.dims)
            file.create(name, self.dims, self.values.dtype, chunks, self.attributes)
        values = self.values.astype(object) if self.values.dtype.kind == "U" else self.values
        if self.values.ndim:
            file.get(name)[...] = values
        else:
            file.get(name)[steps[self.dims[0]] : steps[self.dims[0]] + 1] = values[None]


def _values_of(stored: Any) -> np.ndarray:
    values = stored[...]
    if values.dtype.kind in "iuf":
        return np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    texts = [text.decode() if isinstance(text, bytes) else text for text in values.ravel()]
    return np.array(texts, object).reshape(values.shape)


def coordinates_in(coords: Mapping[str, Any], dims: tuple[str, ...], steps: dict[str, int]) -> dict[str, Coordinate]:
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
        found[name] = Coordinate(along, values, attributes | units, bool(units))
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
