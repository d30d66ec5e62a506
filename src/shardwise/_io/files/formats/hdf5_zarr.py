"""This module creates and extends variables in HDF5 and Zarr, whose dims are only labels on each array."""

import base64
import json
import math
import warnings
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._io.files.cf_values import text_of
from shardwise._io.files.crash_safety import Marks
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
from shardwise._io.files.libraries import dim_names_of, library


class _LabelledDimsFile(DatasetFile):
    """This is a file without dims of its own: each array has a shape, and a label for each of its dims."""

    def arrays(self) -> dict[str, Any]:
        raise NotImplementedError

    def sizes(self) -> dict[str, int]:
        found = [(n, dim) for array in self.arrays().values() for dim, n in zip(dim_names_of(array), array.shape)]
        return {dim: n for n, dim in sorted(found)}

    def make_dims(self, growth: DimChanges) -> None:
        """Extend the arrays along the growing dims. No array shrinks.

        Arrays of one length along a dim grow together, or xarray would not open the file.
        """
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


class Hdf5File(JournaledFile, _LabelledDimsFile):
    """This is an HDF5 file, which h5py writes."""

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

    def create(self, name: str, wanted: StoredVariable, growing: Collection[str], compression: int) -> None:
        if name in self.group:
            raise ValueError(f"{name!r} is a dim of NetCDF in it. To add its coordinate, give the file the suffix .nc")
        maxshape = tuple(None if dim in growing else n for dim, n in zip(wanted.dims, wanted.shape, strict=True))
        options = hdf5_options(wanted, compression)
        array = self.group.create_dataset(name, wanted.shape, maxshape=maxshape or None, **options)
        array.attrs.update(wanted.attributes)
        for dim, label in zip(array.dims, wanted.dims, strict=True):
            dim.label = label

    def commit(self) -> None:
        """Attach the coordinates as dimension scales, and commit.

        NetCDF's readers know dims by their scales, and fail on a variable that has scales for only some dims.
        """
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


class ZarrFile(_LabelledDimsFile):
    """This is a Zarr store in a folder, in version 2 or 3 of the format."""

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

    def create(self, name: str, wanted: StoredVariable, growing: Collection[str], compression: int) -> None:
        """Create an array. Xarray reads the fill value and the dims of Zarr 2 and Zarr 3 from different places."""
        dtype, attributes = wanted.coding.dtype, dict(wanted.attributes)
        if self.is_old:
            attributes = other_than_fill(attributes) | {"_ARRAY_DIMENSIONS": list(wanted.dims)}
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
            fill_value=fill_of(wanted),
            dimension_names=None if self.is_old else wanted.dims,
            attributes=self.converted(attributes),
        )

    def commit(self) -> None:
        """Rewrite the summary of the arrays' shapes. Xarray reads that, so it sees a new step only once it is whole."""
        library("zarr", "zarr").consolidate_metadata(self.root.store)


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if not hasattr(value, "tolist"):
        raise TypeError(f"an attribute is {value!r}. Give text or numbers")
    return value.tolist()
