"""Creating and extending variables in NetCDF-4 and classic NetCDF."""

import math
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._io.files.arrays import attributes_of
from shardwise._io.files.classic import check_length
from shardwise._io.files.drafts import check_room, draft_beside, publish, remove
from shardwise._io.files.formats import (
    Attributes,
    File,
    Growth,
    InTransaction,
    Stored,
    fill_of,
    hdf5_options,
    other_than_fill,
)
from shardwise._io.files.libraries import library


class _NetCdf(File):
    """What netCDF4 and h5netcdf have in common."""

    is_netcdf = True

    def dims(self) -> dict[str, Any]:
        """The group's own dims, and those of the groups above it that its variables use."""
        found, above = dict(self.group.dimensions), self.group.parent
        used = set() if above is None else {dim for array in self.group.variables.values() for dim in array.dimensions}
        while above is not None:
            found |= {name: dim for name, dim in above.dimensions.items() if name in used and name not in found}
            above = above.parent
        return found

    def group_of(self, name: str) -> Any:
        """A coordinate lies in the group of its dim."""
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

    def check_fixed_dims(self, growth: Growth) -> None:
        for name, dim in self.dims().items():
            if not dim.isunlimited() and growth.sizes.get(name, dim.size) != dim.size:
                raise ValueError(
                    f"its dim {name!r} has the fixed size {dim.size}, and cannot grow to {growth.sizes[name]}"
                )


class NetCdf4File(InTransaction, _NetCdf):
    """The NetCDF library takes no file object, so h5netcdf writes this format."""

    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        library("h5py", "netcdf")
        h5netcdf, mode = library("h5netcdf", "netcdf"), self.start()
        self.root = self.group = files.enter_context(h5netcdf.File(self.transaction, mode))
        self.has_int64 = self.root.data_model == "NETCDF4"
        for name in filter(None, group.split("/")):
            self.group = self.group.groups[name] if name in self.group.groups else self.group.create_group(name)

    def make_dims(self, growth: Growth) -> None:
        self.check_fixed_dims(growth)
        for name, size in growth.sizes.items():
            if name not in self.dims():
                self.group.dimensions[name] = None if name in growth.growing else size
            if (dim := self.dims()[name]).isunlimited():  # its variables may be stored shorter than it is
                dim.group().resize_dimension(name, size)

    def create(self, name: str, wanted: Stored, growing: Collection[str], compression: int) -> None:
        self.group_of(name).create_variable(name, wanted.dims, **hdf5_options(wanted, compression))
        self.set_attributes(name, other_than_fill(wanted.attributes))

    def set_attributes(self, name: str | None, attributes: Attributes) -> None:
        """Bytes give the type `char`, which the NetCDF library uses for text, and which all tools read."""
        texts = {key: text for key, text in attributes.items() if isinstance(text, str) and text.isascii()}
        super().set_attributes(name, {**attributes, **{key: np.bytes_(text) for key, text in texts.items() if text}})


class ClassicFile(_NetCdf):
    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        if group:
            raise ValueError("it is a classic NetCDF file, which has no groups")
        check_length(path)
        self.draft: Path | None = None
        self.undo: tuple[bytes, int] | None = None
        """The start of the header, which counts the records, and the file's size, while it is changed in place."""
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

    def begin(self, growth: Growth, new: Collection[Stored], changes_attributes: bool) -> None:
        """A longer header moves all the values behind it, which the library does in place."""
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
        check_room(self.draft or self.path, more)
        with self.path.open("rb") as file:
            self.undo = file.read(12), self.path.stat().st_size
        self.open(self.draft or self.path, "r+")

    def make_dims(self, growth: Growth) -> None:
        """The unlimited dim grows only when something is written beyond its end."""
        for name, size in growth.sizes.items():
            if name not in self.group.dimensions:
                self.group.createDimension(name, None if name in growth.growing else size)

    def create(self, name: str, wanted: Stored, growing: Collection[str], compression: int) -> None:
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
    """At most, since each record is padded."""
    return math.prod(shape[:1]) * (math.prod(shape[1:]) * dtype.itemsize + 3)
