"""This module creates and extends variables in NetCDF-4 and classic NetCDF, and finds truncated classic files."""

import math
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardwise._io.files.crash_safety import check_disk_space, draft_beside, publish, remove
from shardwise._io.files.formats.base import (
    Attributes,
    DatasetFile,
    DimChanges,
    JournaledFile,
    StoredVariable,
    fill_of,
    hdf5_options,
    other_than_fill,
)
from shardwise._io.files.libraries import attributes_of, library

_ITEMSIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}
"""This has the bytes in an element of each type of classic NetCDF, by the type's number."""


class _NetCdf(DatasetFile):
    """This base class has what the libraries netCDF4 and h5netcdf have in common."""

    is_netcdf = True

    def dims(self) -> dict[str, Any]:
        """Return the group's own dims, and those of the groups above it that its variables use."""
        found, above = dict(self.group.dimensions), self.group.parent
        used = set() if above is None else {dim for array in self.group.variables.values() for dim in array.dimensions}
        while above is not None:
            found |= {name: dim for name, dim in above.dimensions.items() if name in used and name not in found}
            above = above.parent
        return found

    def group_of(self, name: str) -> Any:
        """Return the group that has or will get the variable `name`. A coordinate lies in the group of its dim."""
        dim = None if name in self.group.variables else self.dims().get(name)
        return self.group if dim is None else dim.group()

    def array(self, name: str) -> Any:
        if name in self.group.groups:
            raise ValueError(f"{name!r} is the name of a group in it")
        variables = self.group_of(name).variables
        return variables[name] if name in variables else None  # noqa: SIM401

    def sizes(self) -> dict[str, int]:
        return {name: dim.size for name, dim in self.dims().items()}

    def storable(self, dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Attributes]:
        if dtype.kind == "c":
            raise TypeError(f"NetCDF has no {dtype}. Save torch.view_as_real(x), or use HDF5 or Zarr")
        if dtype.kind == "b":
            return np.dtype(np.int8), {"dtype": "bool"}
        if not self.has_int64 and (dtype.kind == "u" or dtype == np.int64):
            return np.dtype(np.int16 if dtype.itemsize == 1 else np.int32), {}
        if dtype.kind == "f":
            return np.promote_types(dtype, np.float32), {"_FillValue": np.nan}
        return dtype, {}

    def converted(self, attributes: Attributes) -> dict[str, Any]:
        found = super().converted(attributes)
        for name, value in found.items():
            if isinstance(value, np.ndarray | np.generic):
                found[name] = value.astype(self.storable(value.dtype)[0])
                if not np.array_equal(found[name], value, equal_nan=True):
                    found[name] = value.astype(float)
        return found

    def check_fixed_dims(self, growth: DimChanges) -> None:
        for name, dim in self.dims().items():
            if not dim.isunlimited() and growth.sizes.get(name, dim.size) != dim.size:
                raise ValueError(
                    f"its dim {name!r} has the fixed size {dim.size}, and cannot grow to {growth.sizes[name]}"
                )


class NetCdf4File(JournaledFile, _NetCdf):
    """This is a NetCDF-4 file. h5netcdf writes it, since the NetCDF library takes no file object as a journal needs."""

    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        library("h5py", "netcdf")
        h5netcdf, mode = library("h5netcdf", "netcdf"), self.start()
        self.root = self.group = files.enter_context(h5netcdf.File(self.transaction, mode))
        self.has_int64 = self.root.data_model == "NETCDF4"
        for name in filter(None, group.split("/")):
            self.group = self.group.groups[name] if name in self.group.groups else self.group.create_group(name)

    def make_dims(self, growth: DimChanges) -> None:
        self.check_fixed_dims(growth)
        for name, size in growth.sizes.items():
            if name not in self.dims():
                self.group.dimensions[name] = None if name in growth.growing else size
            if (dim := self.dims()[name]).isunlimited():  # its variables may be stored shorter than it is
                dim.group().resize_dimension(name, size)

    def create(self, name: str, wanted: StoredVariable, growing: Collection[str], compression: int) -> None:
        self.group_of(name).create_variable(name, wanted.dims, **hdf5_options(wanted, compression))
        self.set_attributes(name, other_than_fill(wanted.attributes))

    def set_attributes(self, name: str | None, attributes: Attributes) -> None:
        """Pass ASCII text as bytes, which gives the type `char` that the NetCDF library and all tools read."""
        texts = {key: text for key, text in attributes.items() if isinstance(text, str) and text.isascii()}
        super().set_attributes(name, {**attributes, **{key: np.bytes_(text) for key, text in texts.items() if text}})


class ClassicFile(_NetCdf):
    """This is a classic NetCDF file, which netCDF4 changes in place unless its header must change."""

    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        if group:
            raise ValueError("it is a classic NetCDF file, which has no groups")
        check_length(path)
        self.draft: Path | None = None
        self.undo: tuple[bytes, int] | None = None
        """While the file changes in place, this has its old size and the start of its header, which counts records."""
        self.open(path, "r")
        self.has_int64 = self.root.data_model == "NETCDF3_64BIT_DATA"
        files.callback(self.close)

    def open(self, path: Path, mode: str) -> None:
        self.root = self.group = library("netCDF4", "netcdf").Dataset(path, mode)

    def close(self) -> None:
        try:
            if self.root.isopen():
                self.root.close()
        finally:
            if self.draft:
                remove(self.draft)
            elif self.undo:  # a record that did not fit would leave the file shorter than its header says
                with self.path.open("r+b", buffering=0) as file:
                    file.write(self.undo[0])
                    file.truncate(self.undo[1])

    def global_attributes(self) -> Attributes:
        return attributes_of(self.root)

    def set_attributes(self, name: str | None, attributes: Attributes) -> None:
        (self.root if name is None else self.array(name)).setncatts(attributes)

    def begin(self, growth: DimChanges, new: Collection[StoredVariable], changes_attributes: bool) -> None:
        """Open the file for writing, or a copy of it if the header changes.

        A longer header moves all the values behind it, which the library would do in place.
        """
        self.check_fixed_dims(growth)
        sizes, arrays = self.sizes() | dict(growth.sizes), self.group.variables.values()
        more = sum(_classic_bytes(one.shape, one.coding.dtype) for one in new)
        more += sum(_classic_bytes([sizes[dim] for dim in array.dimensions], array.dtype) for array in arrays)
        more -= sum(_classic_bytes(array.shape, array.dtype) for array in arrays)
        self.root.close()
        if new or changes_attributes:
            self.draft, self.is_atomic = draft_beside(self.path), True
            shutil.copyfile(self.path, self.draft)
            more += 1 << 16
        check_disk_space(self.draft or self.path, more)
        with self.path.open("rb") as file:
            self.undo = file.read(12), self.path.stat().st_size
        self.open(self.draft or self.path, "r+")

    def make_dims(self, growth: DimChanges) -> None:
        """Create the missing dims. The unlimited dim grows only when something is written beyond its end."""
        for name, size in growth.sizes.items():
            if name not in self.group.dimensions:
                self.group.createDimension(name, None if name in growth.growing else size)

    def create(self, name: str, wanted: StoredVariable, growing: Collection[str], compression: int) -> None:
        if compression:
            raise ValueError("it is a classic NetCDF file, which has no compression")
        self.group.createVariable(name, wanted.coding.dtype, wanted.dims, fill_value=fill_of(wanted))
        self.set_attributes(name, other_than_fill(wanted.attributes))

    def commit(self) -> None:
        self.root.close()
        with (self.draft or self.path).open("rb") as file:
            os.fsync(file.fileno())
        self.undo = None
        if self.draft:
            publish(self.draft, self.path)


def _classic_bytes(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    """Return an upper bound on the bytes of a variable in a classic file, where each record is padded."""
    return math.prod(shape[:1]) * (math.prod(shape[1:]) * dtype.itemsize + 3)


def is_classic(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"CDF"


def check_length(path: str | Path) -> None:
    """Raise if a classic file ends before its last value. The NetCDF library would read zeros beyond its end."""
    with open(path, "rb") as file:
        needed, size = _Header(file).end_of_data(), os.fstat(file.fileno()).st_size
    if size < needed:
        raise EOFError(f"it is truncated: it has {size:,} of the {needed:,} bytes that its header describes")


class _Header:
    """This parses the header of a classic file in version 1, 2 or 5, since no library tells where the data start."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        version = self.number(4) & 255
        self.count_bytes, self.offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def number(self, length: int = 0) -> int:
        length = length or self.count_bytes
        if len(found := self.file.read(length)) < length:
            raise EOFError("it is truncated within its header")
        return int.from_bytes(found, "big", signed=True)

    def skip_values(self, itemsize: int = 1) -> None:
        self.file.seek(_padded(self.number() * itemsize), os.SEEK_CUR)

    def entries(self) -> range:
        self.number(4)  # the kind of the list
        return range(self.number())

    def skip_attributes(self) -> None:
        for _ in self.entries():
            self.skip_values()  # the name
            self.skip_values(_ITEMSIZES[self.number(4)])

    def end_of_data(self) -> int:
        """Return the offset at which the file's last value ends.

        The dim of length 0 is the unlimited one. A record holds one index of it, for all variables along it.
        """
        records, lengths = self.number(), []
        for _ in self.entries():
            self.skip_values()
            lengths.append(self.number())
        self.skip_attributes()
        ends, in_record = [0], []
        for _ in self.entries():
            self.skip_values()
            shape = [lengths[self.number()] for _ in range(self.number())]
            self.skip_attributes()
            size = math.prod(filter(None, shape)) * _ITEMSIZES[self.number(4)]
            self.number()  # that size again, unless it is too large for the field
            end = self.number(self.offset_bytes) + size
            if 0 in shape:
                in_record.append((end, size))
            else:
                ends.append(end)
        record = sum(_padded(size) if len(in_record) > 1 else size for _, size in in_record)
        return max(ends + [end + (records - 1) * record for end, _ in in_record if records > 0])


def _padded(size: int) -> int:
    return size + -size % 4
