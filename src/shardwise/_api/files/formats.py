"""NetCDF, HDF5 and Zarr behind one interface, for creating and extending variables that have named dims."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._api.files.arrays import dim_names_of
from shardwise._api.files.opening import SUFFIXES, format_in, library


class File:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.wanted: Mapping[str, int] = {}
        self.growing: set[str] = set()

    def get(self, name: str) -> Any:
        return self.group.get(name)

    def arrays(self) -> list[Any]:
        return [found for found in map(self.get, self.group.keys()) if hasattr(found, "shape")]

    def sizes(self) -> dict[str, int]:
        return {dim: n for array in self.arrays() for dim, n in zip(dim_names_of(array), array.shape)}

    def make_dims(self, sizes: Mapping[str, int], growing: set[str]) -> None:
        """All arrays along a dim grow together, or xarray would not open the file."""
        self.wanted, self.growing = sizes, growing
        for array in self.arrays():
            shape = tuple(sizes[dim] if dim in growing else n for dim, n in zip(dim_names_of(array), array.shape))
            if shape and shape != array.shape:
                array.resize(shape)

    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        dtype: np.dtype[Any],
        chunks: tuple[int, ...],
        attributes: dict[str, Any],
    ) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """After the last change to the variables' shapes."""


def _missing(dtype: np.dtype[Any]) -> float | None:
    """What a part that is not yet written reads as."""
    return np.nan if dtype.kind == "f" else None


class _NetCdf(File):
    def get(self, name: str) -> Any:
        return self.group.variables.get(name)

    def sizes(self) -> dict[str, int]:
        return {name: len(dim) for name, dim in self.group.dimensions.items()}

    def make_dims(self, sizes: Mapping[str, int], growing: set[str]) -> None:
        self.wanted, self.growing = sizes, growing
        for name, size in sizes.items():
            if name not in self.group.dimensions:
                self.group.createDimension(name, None if name in growing else size)
            elif not (dim := self.group.dimensions[name]).isunlimited() and len(dim) != size:
                raise ValueError(f"its dim {name!r} has the fixed size {len(dim)}, and cannot grow to {size}")

    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        dtype: np.dtype[Any],
        chunks: tuple[int, ...],
        attributes: dict[str, Any],
    ) -> None:
        kind = (
            str if dtype.kind == "U" else np.float32 if dtype == np.float16 else np.int8 if dtype.kind == "b" else dtype
        )
        variable = self.group.createVariable(name, kind, dims, chunksizes=chunks or None, fill_value=_missing(dtype))
        variable.setncatts(attributes | ({"dtype": "bool"} if dtype.kind == "b" else {}))

    def finish(self) -> None:
        """An unlimited dim grows only when something is written beyond its end."""
        for name in self.growing:
            if len(self.group.dimensions[name]) < self.wanted[name]:
                array = [found for found in self.group.variables.values() if name in found.dimensions][-1]
                array[tuple(self.wanted[name] - 1 if dim == name else 0 for dim in array.dimensions)] = np.ma.masked


class _Hdf5(File):
    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        dtype: np.dtype[Any],
        chunks: tuple[int, ...],
        attributes: dict[str, Any],
    ) -> None:
        shape = tuple(self.wanted[dim] for dim in dims)
        array = self.group.create_dataset(
            name,
            shape,
            library("h5py", "hdf5").string_dtype() if dtype.kind == "U" else dtype,
            chunks=chunks if shape and all(shape) else None,
            maxshape=tuple(None if dim in self.growing else n for dim, n in zip(dims, shape)) or None,
            fillvalue=_missing(dtype),
        )
        array.attrs.update(attributes)
        for dim, label in zip(array.dims, dims, strict=True):
            dim.label = label

    def finish(self) -> None:
        """NetCDF's readers know dims by their scales."""
        for array in self.arrays():
            for dim, label in zip(array.dims, dim_names_of(array)):
                scale = self.get(label)
                if scale is not None and dim_names_of(scale) == (label,) and not len(dim):
                    if not scale.is_scale:
                        scale.make_scale(label)
                    if scale != array:
                        dim.attach_scale(scale)


class _Zarr(File):
    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        dtype: np.dtype[Any],
        chunks: tuple[int, ...],
        attributes: dict[str, Any],
    ) -> None:
        is_old = self.group.metadata.zarr_format == 2
        self.group.create_array(
            name,
            shape=tuple(self.wanted[dim] for dim in dims),
            dtype=str if dtype.kind == "U" else dtype,
            chunks=chunks,
            fill_value=_missing(dtype),
            dimension_names=None if is_old else dims,
            attributes=attributes | ({"_ARRAY_DIMENSIONS": list(dims)} if is_old else {}),
        )

    def finish(self) -> None:
        """Xarray reads the summary of the arrays' shapes first, and warns if there is none."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")
            library("zarr", "zarr").consolidate_metadata(self.group.store)


def format_to_write(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"a file with named variables needs one of the suffixes {', '.join(SUFFIXES)}")
    return SUFFIXES[path.suffix.lower()]


def open_to_write(path: Path, files: ExitStack) -> File:
    """What the file has already is kept."""
    kind = format_to_write(path)
    if path.is_file() and format_in(path) == "npy":
        raise ValueError("it exists, and holds a .npy array. Remove it first")
    if kind == "netcdf":
        return _NetCdf(files.enter_context(library("netCDF4", kind).Dataset(path, "a" if path.exists() else "w")))
    if kind == "hdf5":
        return _Hdf5(files.enter_context(library("h5py", kind).File(path, "a")))
    return _Zarr(library("zarr", kind).open_group(path, mode="a", use_consolidated=False))
