"""`DatasetFile` puts NetCDF, HDF5 and Zarr behind one interface, for creating and extending variables.

Each format has its own way to survive a save that is cut short. HDF5 and NetCDF-4 change in one `Transaction`. Zarr
replaces each of its small files in one step, and classic NetCDF has a fixed place for each value, so in those two only
the part that is being written is at risk, and it is marked. A classic file whose header changes is copied first.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.cf_values import Coding
from shardwise._io.files.crash_safety import Marks, Transaction
from shardwise._io.files.libraries import attributes_of, chunks_of, dim_names_of, library

Attributes = Mapping[str, Any]


class StoredVariable(NamedTuple):
    """This describes a variable as the file has it, or will have it."""

    dims: tuple[str, ...]
    """These are the names of the dims, or an empty tuple if they have none."""
    shape: tuple[int, ...]
    coding: Coding
    attributes: Attributes
    chunks: tuple[int, ...] | None


class DimChanges(NamedTuple):
    """This describes the dims that a save needs in the file."""

    sizes: Mapping[str, int]
    growing: Collection[str]
    """These dims may grow, now and later."""
    before: Mapping[str, int]
    """These are the dims' sizes before the save."""
    written: Mapping[str, tuple[str, ...]]
    """This has the dims of the coordinates, and then of the variables, that are written, by their names."""


class DatasetFile:
    """This is one group of a file that is open for writing.

    A save calls `begin`, `make_dims`, `create` and `set_attributes`, writes the values, and calls `commit`. The stack
    `files` closes the file, and drops what has not been committed.
    """

    is_netcdf = False
    is_atomic = False
    """If this is true, readers see no change before `commit`, so no marks are needed."""
    has_int64 = True

    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        self.path, self.group_name, self.files = path, group, files
        self.root: Any
        self.group: Any

    def array(self, name: str) -> Any:
        """Return the library's array of this name, or None if there is none."""
        found = self.group.get(name)
        if found is not None and not hasattr(found, "shape"):
            raise ValueError(f"{name!r} is the name of a group in it")
        return found

    def stored(self, name: str) -> StoredVariable | None:
        if (array := self.array(name)) is None:
            return None
        attributes = dict(attributes_of(array))
        coding = Coding.of(array.dtype, attributes, netcdf=self.is_netcdf)
        return StoredVariable(dim_names_of(array), tuple(array.shape), coding, attributes, chunks_of(array))

    def marks(self, name: str) -> Marks:
        return Marks.beside(self.path, f"{self.group_name}/{name}".lstrip("/"))

    def storable(self, dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Attributes]:
        """Return the dtype in which the format stores `dtype`, and the attributes that go with it by default."""
        return dtype, {}

    def converted(self, attributes: Attributes) -> dict[str, Any]:
        """Convert attributes to the types that the format's library takes."""
        found = {name: np.asarray(value) for name, value in attributes.items()}
        if other := [name for name, value in found.items() if value.dtype.kind not in "biufSU"]:
            raise TypeError(f"the attribute {other[0]!r} is {attributes[other[0]]!r}. Give text or numbers")
        return {name: value.tolist() if value.dtype.kind in "SU" else value[()] for name, value in found.items()}

    def global_attributes(self) -> Attributes:
        return self.root.attrs

    def set_attributes(self, name: str | None, attributes: Attributes) -> None:
        """Set attributes of the variable `name`, or with None of the file."""
        (self.root if name is None else self.array(name)).attrs.update(attributes)

    def sizes(self) -> dict[str, int]:
        """Return the size of each dim that the group has."""
        raise NotImplementedError

    def begin(self, growth: DimChanges, new: Collection[StoredVariable], changes_attributes: bool) -> None:
        """Prepare for the first change, given all that the save will change."""

    def make_dims(self, growth: DimChanges) -> None:
        """Create the dims that are missing, and extend those that grow."""
        raise NotImplementedError

    def create(self, name: str, wanted: StoredVariable, growing: Collection[str], compression: int) -> None:
        """Create a variable, with no values yet."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise the error of a write that the library has not been told of."""

    def commit(self) -> None:
        """Finish the save, once all values have been written."""
        raise NotImplementedError


def fill_of(wanted: StoredVariable) -> Any:
    """Return the number that a part of the variable reads as until it has been written."""
    return wanted.attributes.get("_FillValue", np.nan if wanted.coding.dtype.kind == "f" else None)


def other_than_fill(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != "_FillValue"}


class JournaledFile(DatasetFile):
    """This is an HDF5 or NetCDF-4 file, which its library writes through a `Transaction`."""

    is_atomic = True

    def start(self) -> str:
        """Open the transaction, and return the mode in which the library is to open it."""
        if not self.path.exists():
            self.path.touch()
        self.transaction = self.files.enter_context(Transaction(self.path))
        return "r+" if self.path.stat().st_size else "w"

    def check(self) -> None:
        self.transaction.check()

    def commit(self) -> None:
        self.root.close()
        self.transaction.commit()


def hdf5_options(wanted: StoredVariable, compression: int) -> dict[str, Any]:
    """Return the keyword arguments with which h5py or h5netcdf creates this variable."""
    is_chunked = bool(wanted.shape) and all(wanted.shape)
    filters = {"compression": "gzip", "compression_opts": compression, "shuffle": True}
    return {
        "dtype": library("h5py", "hdf5").string_dtype() if wanted.coding.dtype.kind == "U" else wanted.coding.dtype,
        "chunks": wanted.chunks if is_chunked else None,
        "fillvalue": fill_of(wanted),
    } | (filters if is_chunked and compression else {})
