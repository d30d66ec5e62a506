"""NetCDF, HDF5 and Zarr behind one interface, for creating and extending variables that have named dims.

Each format has its own way to survive a save that is cut short. HDF5 and NetCDF-4 change in one `Transaction`. Zarr
replaces each of its small files in one step, and classic NetCDF has a fixed place for each value, so in those two only
the part that is being written is at risk, and it is marked. A classic file whose header changes is copied first.
"""

import base64
import json
import math
import os
import shutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise._api.files.arrays import attributes_of, dim_names_of, unit_of
from shardwise._api.files.classic import check_length, is_classic
from shardwise._api.files.coding import Coding, text_of
from shardwise._api.files.drafts import check_room, draft_beside, publish, remove
from shardwise._api.files.journal import Transaction
from shardwise._api.files.libraries import library
from shardwise._api.files.marks import Marks

Attributes = Mapping[str, Any]


class Stored(NamedTuple):
    """A variable, as the file has it or will have it."""

    dims: tuple[str, ...]
    """Empty if they have no names."""
    shape: tuple[int, ...]
    coding: Coding
    attributes: Attributes
    chunks: tuple[int, ...] | None


class Growth(NamedTuple):
    """The dims that a save needs."""

    sizes: Mapping[str, int]
    growing: Collection[str]
    """The dims that may grow, now and later."""
    before: Mapping[str, int]
    """Their sizes so far."""
    written: Mapping[str, tuple[str, ...]]
    """The dims of the coordinates and then of the variables that are written, by name."""


class File:
    """One group of a file that is open for writing. `files` closes it, and drops what has not been committed."""

    is_netcdf = False
    is_atomic = False
    """Whether nothing shows before `commit`, so that no marks are needed."""
    has_int64 = True

    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        self.path, self.group_name, self.files = path, group, files
        self.root: Any
        self.group: Any

    def array(self, name: str) -> Any:
        """None if there is none."""
        found = self.group.get(name)
        if found is not None and not hasattr(found, "shape"):
            raise ValueError(f"{name!r} is the name of a group in it")
        return found

    def stored(self, name: str) -> Stored | None:
        if (array := self.array(name)) is None:
            return None
        attributes = dict(attributes_of(array))
        coding = Coding.of(array.dtype, attributes, netcdf=self.is_netcdf)
        return Stored(dim_names_of(array), tuple(array.shape), coding, attributes, unit_of(array))

    def marks(self, name: str) -> Marks:
        return Marks.beside(self.path, f"{self.group_name}/{name}".lstrip("/"))

    def storable(self, dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Attributes]:
        """The dtype in which the format stores this one, and the attributes that go with it by default."""
        return dtype, {}

    def converted(self, attributes: Attributes) -> dict[str, Any]:
        """Attributes as the format's library takes them."""
        found = {name: np.asarray(value) for name, value in attributes.items()}
        if other := [name for name, value in found.items() if value.dtype.kind not in "biufSU"]:
            raise TypeError(f"the attribute {other[0]!r} is {attributes[other[0]]!r}. Give text or numbers")
        return {name: value.tolist() if value.dtype.kind in "SU" else value[()] for name, value in found.items()}

    def global_attributes(self) -> Attributes:
        return self.root.attrs

    def set_attributes(self, name: str | None, attributes: Attributes) -> None:
        """Those of a variable, or of the file."""
        (self.root if name is None else self.array(name)).attrs.update(attributes)

    def sizes(self) -> dict[str, int]:
        """Of the dims that the group has."""
        raise NotImplementedError

    def begin(self, growth: Growth, new: Collection[Stored], changes_attributes: bool) -> None:
        """Called before the first change."""

    def make_dims(self, growth: Growth) -> None:
        raise NotImplementedError

    def create(self, name: str, wanted: Stored, growing: Collection[str], compression: int) -> None:
        raise NotImplementedError

    def check(self) -> None:
        """Raise the error of a write that the library has not been told of."""

    def commit(self) -> None:
        raise NotImplementedError


def _fill_of(wanted: Stored) -> Any:
    """What a part that is not yet written reads as."""
    return wanted.attributes.get("_FillValue", np.nan if wanted.coding.dtype.kind == "f" else None)


def _other_than_fill(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != "_FillValue"}


class _Labelled(File):
    """HDF5 and Zarr have no dims of their own: each array has a shape, and labels for its dims."""

    def arrays(self) -> dict[str, Any]:
        raise NotImplementedError

    def sizes(self) -> dict[str, int]:
        found = [(n, dim) for array in self.arrays().values() for dim, n in zip(dim_names_of(array), array.shape)]
        return {dim: n for n, dim in sorted(found)}

    def make_dims(self, growth: Growth) -> None:
        """Arrays of one length along a dim grow together, or xarray would not open the file. No array shrinks."""
        arrays = self.arrays() if growth.growing else {}
        # The written ones come last, so that a save that follows a killed one still finds which grow with them.
        for name in [*(arrays.keys() - growth.written.keys()), *filter(arrays.__contains__, growth.written)]:
            array, shape = arrays[name], list(arrays[name].shape)
            for at, dim in enumerate(growth.written.get(name) or dim_names_of(array)):
                limit = getattr(array, "maxshape", [None] * len(shape))[at] or math.inf
                follows = shape[at] == growth.before.get(dim) and growth.sizes.get(dim, 0) <= limit
                if dim in growth.growing and (name in growth.written or follows) and shape[at] < growth.sizes[dim]:
                    if limit < growth.sizes[dim]:
                        raise ValueError(f"{name!r} has at most {limit} steps along {dim!r}, and cannot grow")
                    shape[at] = growth.sizes[dim]
            if tuple(shape) != array.shape:
                array.resize(tuple(shape))


class _InTransaction(File):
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


def _hdf5_options(wanted: Stored, compression: int) -> dict[str, Any]:
    is_chunked = bool(wanted.shape) and all(wanted.shape)
    filters = {"compression": "gzip", "compression_opts": compression, "shuffle": True}
    return {
        "dtype": library("h5py", "hdf5").string_dtype() if wanted.coding.dtype.kind == "U" else wanted.coding.dtype,
        "chunks": wanted.chunks if is_chunked else None,
        "fillvalue": _fill_of(wanted),
    } | (filters if is_chunked and compression else {})


class _Hdf5(_InTransaction, _Labelled):
    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        h5py, mode = library("h5py", "hdf5"), self.start()
        self.root = files.enter_context(h5py.File(self.transaction, mode))
        self.group = self.root
        for name in filter(None, group.split("/")):
            self.check_link(name)
            self.group = self.group.require_group(name)

    def check_link(self, name: str) -> None:
        if isinstance(self.group.get(name, getlink=True), library("h5py", "hdf5").ExternalLink):
            raise ValueError(f"{name!r} is a link to another file. Save to that file")

    def array(self, name: str) -> Any:
        self.check_link(name)
        if (found := super().array(name)) is not None and (found.is_virtual or found.external):
            raise ValueError(f"its variable {name!r} has its values in other files. Save to those")
        is_only_a_dim = found is not None and text_of(found.attrs.get("NAME", "")).startswith("This is a netCDF dim")
        return None if is_only_a_dim else found

    def arrays(self) -> dict[str, Any]:
        hard = library("h5py", "hdf5").HardLink
        names = [name for name in self.group if isinstance(self.group.get(name, getlink=True), hard)]
        return {name: found for name in names if getattr(found := self.group[name], "shape", None) is not None}

    def create(self, name: str, wanted: Stored, growing: Collection[str], compression: int) -> None:
        if name in self.group:
            raise ValueError(f"{name!r} is a dim of NetCDF in it. To add its coordinate, give the file the suffix .nc")
        maxshape = tuple(None if dim in growing else n for dim, n in zip(wanted.dims, wanted.shape, strict=True))
        options = _hdf5_options(wanted, compression)
        array = self.group.create_dataset(name, wanted.shape, maxshape=maxshape or None, **options)
        array.attrs.update(wanted.attributes)
        for dim, label in zip(array.dims, wanted.dims, strict=True):
            dim.label = label

    def commit(self) -> None:
        """NetCDF's readers know dims by their scales, and fail on a variable that has scales for only some dims."""
        arrays = self.arrays()
        lengths = {name: len(array) for name, array in arrays.items() if dim_names_of(array) == (name,)}
        for array in arrays.values():
            labels = dim_names_of(array)
            if all(lengths.get(label) == n for label, n in zip(labels, array.shape)):
                for dim, label in zip(array.dims, labels):
                    if not arrays[label].is_scale:
                        arrays[label].make_scale(label)
                    if not len(dim) and arrays[label] != array:
                        dim.attach_scale(arrays[label])
        super().commit()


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


class _NetCdf4(_InTransaction, _NetCdf):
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
        self.group_of(name).create_variable(name, wanted.dims, **_hdf5_options(wanted, compression))
        self.set_attributes(name, _other_than_fill(wanted.attributes))

    def set_attributes(self, name: str | None, attributes: Attributes) -> None:
        """Bytes give the type `char`, which the NetCDF library uses for text, and which all tools read."""
        texts = {key: text for key, text in attributes.items() if isinstance(text, str) and text.isascii()}
        super().set_attributes(name, {**attributes, **{key: np.bytes_(text) for key, text in texts.items() if text}})


class _Classic(_NetCdf):
    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        if group:
            raise ValueError("it is a classic NetCDF file, which has no groups")
        check_length(path)
        self.draft: Path | None = None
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
        self.open(self.draft or self.path, "r+")

    def make_dims(self, growth: Growth) -> None:
        """The unlimited dim grows only when something is written beyond its end."""
        for name, size in growth.sizes.items():
            if name not in self.group.dimensions:
                self.group.createDimension(name, None if name in growth.growing else size)

    def create(self, name: str, wanted: Stored, growing: Collection[str], compression: int) -> None:
        if compression:
            raise ValueError("it is a classic NetCDF file, which has no compression")
        self.group.createVariable(name, wanted.coding.dtype, wanted.dims, fill_value=_fill_of(wanted))
        self.set_attributes(name, _other_than_fill(wanted.attributes))

    def commit(self) -> None:
        self.root.close()
        if self.draft:
            with self.draft.open("rb") as file:
                os.fsync(file.fileno())
            publish(self.draft, self.path)


def _classic_bytes(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    """At most, since each record is padded."""
    return math.prod(shape[:1]) * (math.prod(shape[1:]) * dtype.itemsize + 3)


class _Zarr(_Labelled):
    def __init__(self, path: Path, group: str, files: ExitStack) -> None:
        super().__init__(path, group, files)
        zarr = library("zarr", "zarr")
        self.root = zarr.open_group(path, mode="a", use_consolidated=False)
        self.is_old = self.root.metadata.zarr_format == 2
        options = {"zarr_format": self.root.metadata.zarr_format, "use_consolidated": False}
        self.group = zarr.open_group(path, path=group, mode="a", **options) if group else self.root
        files.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Consolidated metadata|Object at .* is not recognized")

    def arrays(self) -> dict[str, Any]:
        return dict(self.group.arrays())

    def marks(self, name: str) -> Marks:
        return Marks.within(self.path / self.group_name / name)

    def converted(self, attributes: Attributes) -> dict[str, Any]:
        return json.loads(json.dumps(dict(attributes), default=_as_json))

    def create(self, name: str, wanted: Stored, growing: Collection[str], compression: int) -> None:
        """Xarray reads the fill value and the dims of Zarr 2 and Zarr 3 from different places."""
        dtype, attributes = wanted.coding.dtype, dict(wanted.attributes)
        if self.is_old:
            attributes = _other_than_fill(attributes) | {"_ARRAY_DIMENSIONS": list(wanted.dims)}
        elif dtype.kind == "f" and "_FillValue" in attributes:
            attributes["_FillValue"] = base64.b64encode(np.array(attributes["_FillValue"], "<f8").tobytes()).decode()
        codec = (
            {"id": "gzip", "level": compression}
            if self.is_old
            else library("zarr.codecs", "zarr").GzipCodec(level=compression)
        )
        self.group.create_array(
            name,
            shape=wanted.shape,
            dtype=str if dtype.kind == "U" else dtype,
            chunks=wanted.chunks,
            compressors=codec if compression else "auto",
            fill_value=_fill_of(wanted),
            dimension_names=None if self.is_old else wanted.dims,
            attributes=self.converted(attributes),
        )

    def commit(self) -> None:
        """Xarray reads this summary of the arrays' shapes, so it sees a new step only once that is whole."""
        library("zarr", "zarr").consolidate_metadata(self.root.store)


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if not hasattr(value, "tolist"):
        raise TypeError(f"an attribute is {value!r}. Give text or numbers")
    return value.tolist()


def open_to_write(path: Path, kind: str, group: str, files: ExitStack) -> File:
    """Open a group of a file of this format, and make either if it does not exist."""
    if kind == "netcdf":
        return (_Classic if path.is_file() and is_classic(path) else _NetCdf4)(path, group, files)
    return (_Hdf5 if kind == "hdf5" else _Zarr)(path, group, files)
