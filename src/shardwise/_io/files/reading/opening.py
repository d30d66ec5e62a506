"""This module opens the arrays that a `Lazy` names, and refuses those that are truncated or incomplete."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwise._io.files.cf_values import Coding, coding_of, decodes_itself, text_of
from shardwise._io.files.crash_safety import Marks, backup_path, finish_journal, has_journal
from shardwise._io.files.formats.netcdf import check_length, is_classic
from shardwise._io.files.formats.npy import NpyFile
from shardwise._io.files.libraries import (
    attributes_of,
    dim_names_of,
    file_of,
    identity_of,
    is_from,
    library,
    origin_of,
    underlying_arrays,
)
from shardwise._io.files.regions import Region, as_builtins, indices_by_dim

SUFFIXES = {".nc": "netcdf", ".nc4": "netcdf", ".h5": "hdf5", ".hdf5": "hdf5", ".zarr": "zarr"}
"""This has the format for each suffix. The formats are named as the extras that install their libraries."""

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Lazy:
    """A Dataset returns this in place of a tensor, so that `shardwise.DataLoader` reads only each rank's rows.

    It describes a stored array, or a part of one, that has not been read. So it cannot be transformed before the loader
    has made it a ShardTensor.

    Args:
        source: A path or an array, as for `load`.
        dtype: The dtype of the result, by default the one that the array's library decodes to. Integers with missing
            elements need a float dtype, since a worker cannot know what the other ranks have found.
        region: The part to read, as for `load`.
        variable: A name, or a list of names, as for `load`.
    """

    __module__ = "shardwise"

    def __init__(
        self,
        source: Any,
        *,
        dtype: torch.dtype | None = None,
        region: Any = None,
        variable: str | Sequence[str] | None = None,
    ) -> None:
        self._source, self._dtype, self._region, self._variable = source, dtype, region, variable

    def __repr__(self) -> str:
        """Names the source, the region and the variable, in words that do not depend on the process.

        An array in memory, or a memmap, has no name here, so a checksum of some of its values stands for it.
        """
        variable = self._variable if self._variable is None or isinstance(self._variable, str) else [*self._variable]
        if isinstance(self._source, str | os.PathLike):
            source = repr(os.path.realpath(self._source))
        else:
            try:
                names = variable if isinstance(variable, list) else [variable]
                source = ", ".join(f"<{identity_of(_variable_of(self._source, name))}>" for name in names)
            except Exception:  # reading it will say what is wrong
                source = f"<{type(self._source).__name__}>"
        return f"Lazy({source}, dtype={self._dtype}, region={as_builtins(self._region)!r}, variable={variable!r})"


class OpenedArray(NamedTuple):
    """This is an open array, with the region of it that is to be read."""

    array: Any
    transposed: bool
    """If this is true, `array` has the dims in reverse, as that of a .npy file in Fortran order does."""
    region: Region
    names: tuple[str, ...]
    """These are the names of the dims that the region keeps, if they have any."""
    origin: str | None
    """This is the result of `origin_of`, followed by the region."""
    coding: Coding | None
    """This turns the stored numbers into values. It is None if slices of `array` are values already."""


def open_all(lazy: Lazy, files: ExitStack) -> tuple[list[OpenedArray], bool]:
    """Return the arrays of a `Lazy`, and whether they are variables to stack. They stay open until `files` closes."""
    source, variable, transposed, origin = lazy._source, lazy._variable, False, None
    if hasattr(source, "placements"):
        raise TypeError("it is split already. Use shardwise.shard, or redistribute it")
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        origin = f"{path.resolve()} {variable}"
        if not path.exists() and backup_path(path.resolve()).exists():  # a save was killed between its two renames
            path = backup_path(path.resolve())
        kind = format_in(path)
        source, transposed = NpyFile.open(path) if kind == "npy" else (open_dataset(path, kind, files), False)
    stacked = variable is not None and not isinstance(variable, str)
    if stacked and not variable:
        raise ValueError("the list of variables is empty")
    listed: Any = variable if stacked else [variable]
    arrays, found = [_variable_of(source, name) for name in listed], []
    dims = list(map(dim_names_of, arrays))
    for array, names in zip(arrays, dims, strict=True):
        region = Region.of(
            _region_in(lazy._region, names, dims), tuple(map(int, array.shape))[:: -1 if transposed else 1], names
        )
        kept = tuple(name for dim, name in enumerate(names) if dim not in region.dropped)
        where = origin or origin_of(array)
        if origin is None:
            _check_opened(array, region)
        if marks := array.marks(transposed) if isinstance(array, NpyFile) else Marks.of(array):
            marks.check(region)
        found.append(
            OpenedArray(array, transposed, region, kept, where and f"{where} {region.picks}", _coding_for(array))
        )
    if len({len(part.names) for part in found}) > 1:
        _check_positions(lazy._region, dims)
    return found, stacked


def _region_in(region: Any, names: Sequence[str], dims: Sequence[Sequence[str]]) -> Any:
    """Return the region without the dims that only other variables have. An array without dim names gets all of it."""
    if not isinstance(region, Mapping) or not names:
        return region
    others = {name for theirs in dims for name in theirs} - set(names)
    return {key: index for key, index in region.items() if key not in others}


def _check_positions(region: Any, dims: Sequence[Sequence[str]]) -> None:
    """Raise unless each position in the region stands for the same dim in all variables, which have these `dims`."""
    by_position = {k: v for k, v in region.items() if not isinstance(k, str)} if isinstance(region, Mapping) else region
    indexed = set()
    for names in filter(None, dims):
        pairs = zip(names, indices_by_dim(by_position, len(names), names), strict=True)
        indexed.add(tuple(name for name, index in pairs if not (isinstance(index, slice) and index == slice(None))))
    if len(indexed) > 1:
        raise ValueError(
            f"the region indexes other dims in each variable: {sorted(indexed)}. "
            'Name the dims, as in region={"time": 0}'
        )


def _coding_for(array: Any) -> Coding | None:
    if is_from("netCDF4", array):
        return None if decodes_itself(array) else coding_of(array)
    return coding_of(array) if attributes_of(array) else None


def _check_opened(array: Any, region: Region) -> None:
    """Raise if the file of an array that the user has opened is not whole."""
    for stored in underlying_arrays(array, region):
        whole = Region.of(None, stored.shape)  # which part of it is read is not known
        _check_opened(stored, whole)
        if marks := Marks.of(stored):
            marks.check(whole)
    if (file := file_of(array)) is None:
        return
    if is_classic(file):
        if is_from("netCDF4", array):
            array.group().sync()
        check_length(file)
    elif has_journal(file):
        raise OSError(f"it is incomplete, since a save was killed. Close {file}, and load it by its path to finish it")


def format_in(path: Path) -> str:
    """Return the format of an existing file by its contents, since earlier releases saved .npy under any name."""
    if path.is_dir():
        return "zarr"
    with path.open("rb") as file:
        start = file.read(len(_HDF5_SIGNATURE))
    named = SUFFIXES.get(path.suffix.lower())
    if start.startswith(b"CDF") or (start == _HDF5_SIGNATURE and named != "hdf5"):
        return "netcdf" if named == "netcdf" or start.startswith(b"CDF") else "hdf5"
    return "npy" if start.startswith(b"\x93NUMPY") or named in (None, "zarr") else named  # HDF5 may start later


def open_dataset(path: Path, kind: str, files: ExitStack) -> Any:
    """Open a file to read it. A Zarr store's summary of its arrays may be out of date, so it is not used."""
    if kind == "zarr":
        zarr = library("zarr", kind)
        try:
            return zarr.open_group(path, mode="r", use_consolidated=False)
        except (zarr.errors.ContainsArrayError, FileNotFoundError):
            return zarr.open_array(path, mode="r")
    if is_classic(path):
        check_length(path)
    else:
        finish_journal(path)
    return files.enter_context(
        library("netCDF4", kind).Dataset(path) if kind == "netcdf" else library("h5py", kind).File(path)
    )


def _variable_of(source: Any, name: str | None) -> Any:
    """Return a dataset's array of this name, or its only one. A name may be a group's, or a path such as "air/t"."""
    if not _is_dataset(source):
        if name is not None:
            raise TypeError(f"it is a single array, so it has no variable {name!r}")
        return source
    if name is None and len(names := variables_in(source)) != 1:
        raise ValueError(f"it has the variables {names}. Choose with variable=")
    try:
        array = (source.variables if is_from("scipy", source) else source)[names[0] if name is None else name]
    except (KeyError, IndexError):
        raise ValueError(f"it has no variable {name!r}, only {variables_in(source)}") from None
    return _variable_of(array, None)


def _is_dataset(source: Any) -> bool:
    if is_from("xarray", source):
        return hasattr(source, "data_vars")
    if not any(hasattr(source, name) for name in ("shape", "variables", "keys")):
        raise TypeError("it is neither a path, an array nor a dataset")
    return not hasattr(source, "shape")


def variables_in(source: Any) -> list[str]:
    """Return the names of a dataset's arrays, also within groups, other than coordinates and their bounds."""
    if is_from("xarray", source):
        below = getattr(source, "children", {}) if type(source).__name__ == "DataTree" else {}
        return [*source.data_vars, *(f"{name}/{inner}" for name in below for inner in variables_in(below[name]))]
    members = getattr(source, "variables", source)
    found = dict(members.members()) if is_from("zarr", source) else {name: members.get(name) for name in members}
    found |= source.groups if is_from("netCDF4", source) or is_from("h5netcdf", source) else {}
    arrays = {name: member for name, member in found.items() if hasattr(member, "shape")}
    labels = {name for name, array in arrays.items() if dim_names_of(array) == (name,) or _is_scale(array)}
    for attributes in map(attributes_of, arrays.values()):
        labels.update(*(text_of(attributes.get(key, "")).split() for key in ("coordinates", "bounds")))
    groups = [
        name for name in found if name not in arrays and any(hasattr(found[name], key) for key in ("keys", "variables"))
    ]
    inner = [f"{name}/{inner}" for name in groups for inner in variables_in(found[name])]
    return [name for name in arrays if name not in labels] + inner


def _is_scale(array: Any) -> bool:
    return is_from("h5py", array) and array.is_scale
