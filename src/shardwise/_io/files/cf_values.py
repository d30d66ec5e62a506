"""This module converts between an array's stored numbers and the values that they stand for by the CF conventions.

A packed variable stores small integers, and its attributes `scale_factor` and `add_offset` say what they mean. Xarray
does that arithmetic. `_FillValue` and `missing_value` name the numbers that stand for missing elements.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.libraries import (
    attributes_of,
    dtype_of,
    from_xarray,
    is_from,
    library,
)

PACKING = "scale_factor", "add_offset"
MASKING = "_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"


class Coding(NamedTuple):
    """A coding is a stored dtype, with the attributes that give its numbers another meaning."""

    dtype: np.dtype[Any]
    packing: tuple[tuple[str, Any], ...] = ()
    fills: tuple[Any, ...] = ()
    """These stored numbers mean "missing", as NaN does. A missing value is written as the first."""
    view_dtype: np.dtype[Any] | None = None
    """The bits are read as this dtype of the same size, since NetCDF has no bool, and classic NetCDF no unsigned."""
    reserved: tuple[Any, ...] = ()
    """This has NetCDF's default fill value, which netCDF4 reads as missing and xarray does not. It is never written."""
    valid: tuple[float, float] = (-math.inf, math.inf)
    """netCDF4 reads the numbers outside this range as missing."""

    @staticmethod
    def of(dtype: Any, attributes: Mapping[str, Any], *, netcdf: bool = False) -> "Coding":
        """Read a coding from a variable's attributes. With `netcdf`, add what the netCDF4 library masks by itself."""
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
        view_dtype = None
        if dtype.kind == "i" and text_of(attributes.get("_Unsigned", "")).lower() == "true":
            view_dtype = np.dtype(f"u{dtype.itemsize}")
        elif dtype == np.int8 and text_of(attributes.get("dtype", "")) == "bool":
            view_dtype = np.dtype(bool)
        fills = [*_numbers(attributes, "_FillValue"), *_numbers(attributes, "missing_value")]
        found = Coding(dtype, tuple(packing.items()), (), view_dtype)
        found = found._replace(fills=tuple(stored for fill in fills for stored in found._as_stored(fill)))
        return found._as_netcdf4_reads(attributes) if netcdf else found

    def _as_stored(self, number: Any) -> list[Any]:
        """Return a list with an attribute's number in the stored dtype, or an empty one if that cannot hold it."""
        with np.errstate(all="ignore"):
            if self.dtype.kind == "f":
                return [] if np.isnan(number) else [number.astype(self.dtype)]
            casts = [number.astype(dtype) for dtype in (self.dtype, self.view_dtype or self.dtype)]
        return [cast.view(self.dtype) for cast in casts if cast == number][:1]

    def _as_netcdf4_reads(self, attributes: Mapping[str, Any]) -> "Coding":
        """Return this coding with the valid range and the default fill value that netCDF4 masks."""
        limits = [*_numbers(attributes, "valid_range")]
        if len(limits) != 2:
            limits = [next(iter(_numbers(attributes, name)), np.float64("nan")) for name in ("valid_min", "valid_max")]
        low, high = (
            next(
                (stored.view(self.view_dtype or self.dtype) for stored in self._as_stored(limit) if stored == limit),
                end,
            )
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
        """A missing value is stored as this number. It is None if the array cannot mark one."""
        return self.fills[0] if self.fills else math.nan if self.dtype.kind in "fc" else None

    def holds_all(self, dtype: np.dtype[Any]) -> bool:
        """Return whether every value of `dtype` is stored as it is. Numpy wrongly calls int64 to float64 safe."""
        rounds = dtype.kind in "iu" and dtype.itemsize == 8 and self.dtype.kind in "fc"
        return self.is_plain and np.can_cast(dtype, self.dtype) and not rounds

    def check_kind(self, dtype: np.dtype[Any]) -> None:
        """Raise if values of this kind are not meant for the array. Missing integers come as floats."""
        own = np.dtype(float) if self.packing or self.fills else self.view_dtype or self.dtype
        if not np.can_cast(dtype, own, "same_kind") and not (dtype.kind in "iu" and own.kind in "iu"):
            raise TypeError(f"it holds {self.view_dtype or self.dtype}, and the tensor {dtype}. Cast the tensor first")

    def decode(self, stored: Any) -> np.ndarray:
        """Return the values of stored numbers, as a masked array if any are missing."""
        stored = np.asarray(stored, self.dtype)
        values = stored.view(self.view_dtype or self.dtype)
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
        """Return the numbers to store.

        Raise unless they decode to `values`, up to the rounding of floats and packing.
        """
        if self.holds_all(values.dtype):
            return values
        missing = np.isnan(values)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what a cast or xarray would warn of is an error below
            numbers = values
            if self.packing:
                encoding = {**dict(self.packing), "dtype": self.view_dtype or self.dtype}
                variable = from_xarray("core.variable").Variable("index", values.astype(float).ravel(), None, encoding)
                numbers = from_xarray("conventions").encode_cf_variable(variable).values.reshape(values.shape)
            stored = numbers.astype(self.view_dtype or self.dtype).view(self.dtype)
            if self.fills:
                stored[missing] = self.fills[0]
            decoded = self.decode(stored)
            back = np.ma.getdata(decoded)
            lost = np.ma.getmaskarray(decoded) | np.isnan(back)
            wrong = np.where(missing, ~lost, lost | ~self._is_close(back, values))
        if wrong.any():
            found = "missing" if lost[wrong][0] else back[wrong][0]
            raise ValueError(
                f"it {self._describe()}, so {values[wrong][0]} reads back as {found}. "
                "Clamp the values, or store them in an array that can hold them"
            )
        return stored

    def _is_close(self, back: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return for each of `values` whether it has come back from storage within the rounding that is allowed."""
        if self.packing:
            packing, values = dict(self.packing), values.astype(float)
            step = abs(packing.get("scale_factor", 1)) / 2 if self.dtype.kind in "iu" else 0
            eps = max(np.finfo(dtype).eps for dtype in (back.dtype, self.dtype) if dtype.kind == "f")
            rounding = 4 * eps * (abs(values) + abs(packing.get("add_offset", 0)))
            return (back == values) | (np.isfinite(values) & (abs(back - values) <= step + rounding))
        if values.dtype.kind in "fc" and back.dtype.kind in "fc":
            return np.isinf(back) == np.isinf(values)
        return (back == values) & (back.astype(values.dtype) == values)

    def _describe(self) -> str:
        facts = [f"{name} {number}" for name, number in self.packing]
        facts += [f"the fill value {fill}" for fill in self.fills + self.reserved]
        facts += [f"the valid range {self.valid[0]} to {self.valid[1]}"] * bool(np.isfinite(self.valid).any())
        kind = f"{'is packed as' if self.packing else 'holds'} {self.view_dtype or self.dtype}"
        return f"{kind} with {' and '.join(facts)}" if facts else kind


def always_has_fill(dtype: np.dtype[Any]) -> bool:
    """Return whether NetCDF's default fill value means "missing" even in a variable that declares none.

    The default of the other integer types is an ordinary value in real data, such as 65535 in a uint16 image.
    """
    return dtype.kind == "f" or (dtype.kind == "i" and dtype.itemsize >= 4)


def text_of(value: Any) -> str:
    """Return an attribute as a string. h5py and scipy give bytes, and h5py may wrap them in an array."""
    first = value.flat[0] if isinstance(value, np.ndarray) and value.size == 1 else value
    return first.decode(errors="replace") if isinstance(first, bytes) else str(first)


def _numbers(attributes: Mapping[str, Any], name: str) -> np.ndarray:
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def coding_of(array: Any) -> Coding:
    """Return the coding of an open array, without any scaling or masking that the user has turned off in netCDF4."""
    attributes = attributes_of(array)
    if is_from("netCDF4", array):
        ignored = (() if array.scale else (*PACKING, "_Unsigned")) + (() if array.mask else MASKING)
        attributes = {name: value for name, value in attributes.items() if name not in ignored}
        return Coding.of(array.dtype, attributes, netcdf=bool(array.mask))
    return Coding.of(dtype_of(array), attributes)


def decodes_itself(array: Any) -> bool:
    """Return whether this is a variable that netCDF4 is left to unpack or mask.

    netCDF4 also masks its default fill value, such as 65535 in uint16, in integers that declare no missing elements.
    Except in int32 and int64, those are read as stored numbers instead, as xarray reads them.
    """
    if not is_from("netCDF4", array):
        return False
    dtype = np.dtype(array.dtype)
    return dtype.kind not in "iu" or always_has_fill(dtype) or not {*PACKING, *MASKING}.isdisjoint(array.ncattrs())
