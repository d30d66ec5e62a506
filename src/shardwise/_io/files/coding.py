"""How a stored array's numbers stand for values, by the CF conventions.

A packed variable stores small integers, and its attributes `scale_factor` and `add_offset` say what they mean. Xarray
does that arithmetic. `_FillValue` and `missing_value` name the numbers that stand for missing elements.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.libraries import from_xarray, library

PACKING = "scale_factor", "add_offset"
MASKING = "_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"


class Coding(NamedTuple):
    """The stored dtype, and the attributes that give its numbers another meaning."""

    dtype: np.dtype[Any]
    packing: tuple[tuple[str, Any], ...] = ()
    fills: tuple[Any, ...] = ()
    """The stored numbers that mean "missing", other than NaN. A missing value is written as the first."""
    meant: np.dtype[Any] | None = None
    """The dtype of the same size that the bits are read as: NetCDF has no bool, and classic NetCDF no unsigned."""
    reserved: tuple[Any, ...] = ()
    """NetCDF's default fill value, which netCDF4 reads as missing and xarray does not. It is never written."""
    valid: tuple[float, float] = (-math.inf, math.inf)
    """netCDF4 reads the numbers outside this range as missing."""

    @staticmethod
    def of(dtype: Any, attributes: Mapping[str, Any], *, netcdf: bool = False) -> "Coding":
        dtype = np.dtype(dtype) if np.dtype(dtype).isnative else np.dtype(dtype).newbyteorder("=")
        if dtype.kind not in "iuf":
            return Coding(dtype)
        packing = {
            name: number if number.dtype.kind == "f" else np.float64(number)
            for name in PACKING
            for number in _numbers(attributes, name)[:1]
        }
        if (packing.get("scale_factor", 1), packing.get("add_offset", 0)) == (1, 0):
            packing = {}
        meant = None
        if dtype.kind == "i" and text_of(attributes.get("_Unsigned", "")).lower() == "true":
            meant = np.dtype(f"u{dtype.itemsize}")
        elif dtype == np.int8 and text_of(attributes.get("dtype", "")) == "bool":
            meant = np.dtype(bool)
        fills = [*_numbers(attributes, "_FillValue"), *_numbers(attributes, "missing_value")]
        found = Coding(dtype, tuple(packing.items()), (), meant)
        found = found._replace(fills=tuple(stored for fill in fills for stored in found._as_stored(fill)))
        return found._as_netcdf4_reads(attributes) if netcdf else found

    def _as_stored(self, number: Any) -> list[Any]:
        """An attribute's number in the stored dtype, or nothing if that cannot hold it."""
        with np.errstate(all="ignore"):
            if self.dtype.kind == "f":
                return [] if np.isnan(number) else [number.astype(self.dtype)]
            casts = [number.astype(dtype) for dtype in (self.dtype, self.meant or self.dtype)]
        return [cast.view(self.dtype) for cast in casts if cast == number][:1]

    def _as_netcdf4_reads(self, attributes: Mapping[str, Any]) -> "Coding":
        limits = [*_numbers(attributes, "valid_range")]
        if len(limits) != 2:
            limits = [next(iter(_numbers(attributes, name)), np.float64("nan")) for name in ("valid_min", "valid_max")]
        low, high = (
            next((stored.view(self.meant or self.dtype) for stored in self._as_stored(limit) if stored == limit), end)
            for limit, end in zip(limits, self.valid, strict=True)
        )
        is_masked = always_has_fill(self.dtype) or self.packing or any(name in attributes for name in MASKING)
        default = library("netCDF4", "netcdf").default_fillvals.get(self.dtype.str[1:])
        has_default = is_masked and default is not None and "_FillValue" not in attributes
        return self._replace(reserved=(self.dtype.type(default),) if has_default else (), valid=(low, high))

    @property
    def is_plain(self) -> bool:
        return self == Coding(self.dtype)

    @property
    def missing(self) -> Any:
        """The number that a missing value is stored as, or None if there is none."""
        return self.fills[0] if self.fills else math.nan if self.dtype.kind in "fc" else None

    def holds_all(self, dtype: np.dtype[Any]) -> bool:
        """Whether every value of `dtype` is stored as it is. Numpy calls the cast of int64 to float64 safe."""
        rounds = dtype.kind in "iu" and dtype.itemsize == 8 and self.dtype.kind in "fc"
        return self.is_plain and np.can_cast(dtype, self.dtype) and not rounds

    def check_kind(self, dtype: np.dtype[Any]) -> None:
        """Raise if values of this kind are not meant for the array. Missing integers come as floats."""
        own = np.dtype(float) if self.packing or self.fills else self.meant or self.dtype
        if not np.can_cast(dtype, own, "same_kind") and not (dtype.kind in "iu" and own.kind in "iu"):
            raise TypeError(f"it holds {self.meant or self.dtype}, and the tensor {dtype}. Cast the tensor first")

    def decode(self, stored: Any) -> np.ndarray:
        """The values of stored numbers, as a masked array if any are missing."""
        stored = np.asarray(stored, self.dtype)
        values = stored.view(self.meant or self.dtype)
        mask = np.zeros(stored.shape, bool)
        for fill in self.fills + self.reserved:
            mask |= stored == fill
        if self.valid != Coding._field_defaults["valid"]:
            mask |= (values < self.valid[0]) | (values > self.valid[1])
        if self.packing:
            variable = from_xarray("core.variable").Variable("index", values.ravel(), dict(self.packing))
            values = from_xarray("conventions").decode_cf_variable("", variable).values.reshape(stored.shape)
        return np.ma.array(values, mask=mask) if mask.any() else values

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The numbers to store. Raises unless they decode to `values`, up to the rounding of floats and of packing."""
        if self.holds_all(values.dtype):
            return values
        missing = np.isnan(values)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what a cast or xarray would warn of is an error below
            numbers = values
            if self.packing:
                encoding = {**dict(self.packing), "dtype": self.meant or self.dtype}
                variable = from_xarray("core.variable").Variable("index", values.astype(float).ravel(), None, encoding)
                numbers = from_xarray("conventions").encode_cf_variable(variable).values.reshape(values.shape)
            stored = numbers.astype(self.meant or self.dtype).view(self.dtype)
            if self.fills:
                stored[missing] = self.fills[0]
            decoded = self.decode(stored)
            back = np.ma.getdata(decoded)
            lost = np.ma.getmaskarray(decoded) | np.isnan(back)
            wrong = np.where(missing, ~lost, lost | ~self._is_close(back, values))
        if wrong.any():
            found = "missing" if lost[wrong][0] else back[wrong][0]
            raise ValueError(
                f"it {self._described()}, so {values[wrong][0]} reads back as {found}. "
                "Clamp the values, or store them in an array that can hold them"
            )
        return stored

    def _is_close(self, back: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.packing:
            packing, values = dict(self.packing), values.astype(float)
            step = abs(packing.get("scale_factor", 1)) / 2 if self.dtype.kind in "iu" else 0
            eps = max(np.finfo(dtype).eps for dtype in (back.dtype, self.dtype) if dtype.kind == "f")
            rounding = 4 * eps * (abs(values) + abs(packing.get("add_offset", 0)))
            return (back == values) | (np.isfinite(values) & (abs(back - values) <= step + rounding))
        if values.dtype.kind in "fc" and back.dtype.kind in "fc":
            return np.isinf(back) == np.isinf(values)
        return (back == values) & (back.astype(values.dtype) == values)

    def _described(self) -> str:
        facts = [f"{name} {number}" for name, number in self.packing]
        facts += [f"the fill value {fill}" for fill in self.fills + self.reserved]
        facts += [f"the valid range {self.valid[0]} to {self.valid[1]}"] * bool(np.isfinite(self.valid).any())
        kind = f"{'is packed as' if self.packing else 'holds'} {self.meant or self.dtype}"
        return f"{kind} with {' and '.join(facts)}" if facts else kind


def always_has_fill(dtype: np.dtype[Any]) -> bool:
    """Whether NetCDF's default fill value means "missing" in a variable that declares nothing of the kind.

    That of the other integers is an ordinary value in real data, such as 65535 in a uint16 image.
    """
    return dtype.kind == "f" or (dtype.kind == "i" and dtype.itemsize >= 4)


def text_of(value: Any) -> str:
    """An attribute as a string. h5py and scipy give bytes, and h5py may wrap them in an array."""
    first = value.flat[0] if isinstance(value, np.ndarray) and value.size == 1 else value
    return first.decode(errors="replace") if isinstance(first, bytes) else str(first)


def _numbers(attributes: Mapping[str, Any], name: str) -> np.ndarray:
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)
