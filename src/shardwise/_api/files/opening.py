"""From a path or a dataset, and the names of variables, to arrays. Libraries are imported when a file needs them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from shardwise._api.files.arrays import dim_names_of, identity_of, is_from, origin_of
from shardwise._api.files.npy import NpyFile
from shardwise._api.files.regions import Region, as_builtins

SUFFIXES = {".nc": "netcdf", ".nc4": "netcdf", ".h5": "hdf5", ".hdf5": "hdf5", ".zarr": "zarr"}
"""The formats are named as the extras that install their libraries."""

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Lazy:
    """A stored array, or a part of one, that has not been read. `shardwise.DataLoader` reads each rank's rows of it.

    Args:
        source: A path or an array, as for `load`.
        dtype: By default the one that the array's library decodes to. Masked integers need a float dtype here.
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

        No stored values are read. An array in memory has no name, so a checksum of some of its values stands for it.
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


class Opened(NamedTuple):
    array: Any
    transposed: bool
    """Whether `array` has the dims in reverse, as that of a .npy file in Fortran order does."""
    region: Region
    names: tuple[str, ...]
    """Of the dims that the region keeps, if they have names."""
    origin: str | None
    """As `origin_of` gives it, with the region."""


def open_all(lazy: Lazy, files: ExitStack) -> tuple[list[Opened], bool]:
    """The arrays, and whether they are variables to stack. Files stay open until `files` closes."""
    source, variable, transposed, origin = lazy._source, lazy._variable, False, None
    if hasattr(source, "placements"):
        raise TypeError("it is split already. Use shardwise.shard, or redistribute it")
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        kind = format_in(path)
        source, transposed = NpyFile.open(path) if kind == "npy" else (_open_dataset(path, kind, files), False)
        origin = f"{path.resolve()} {variable}"
    stacked = variable is not None and not isinstance(variable, str)
    if stacked and not variable:
        raise ValueError("the list of variables is empty")
    found = []
    for name in variable if variable is not None and stacked else [variable]:
        array = _variable_of(source, name)  # type: ignore[arg-type]
        names = dim_names_of(array)
        region = Region.of(lazy._region, tuple(map(int, array.shape))[:: -1 if transposed else 1], names)
        kept = tuple(name for dim, name in enumerate(names) if dim not in region.dropped)
        where = origin or origin_of(array)
        found.append(Opened(array, transposed, region, kept, where and f"{where} {region.picks}"))
    return found, stacked


def format_in(path: Path) -> str:
    """By its contents, since `save` writes .npy under any name unless it is given a variable."""
    if path.is_dir():
        return "zarr"
    with path.open("rb") as file:
        start = file.read(len(_HDF5_SIGNATURE))
    named = SUFFIXES.get(path.suffix.lower())
    if start.startswith(b"CDF") or (start == _HDF5_SIGNATURE and named != "hdf5"):
        return "netcdf" if named == "netcdf" or start.startswith(b"CDF") else "hdf5"
    return "npy" if start.startswith(b"\x93NUMPY") or named in (None, "zarr") else named  # HDF5 may start later


def library(name: str, extra: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f'this format needs {name}. Install it with: pip install "shardwise[{extra}]"') from error


def _open_dataset(path: Path, kind: str, files: ExitStack) -> Any:
    if kind == "netcdf":
        return files.enter_context(library("netCDF4", kind).Dataset(path))
    if kind == "hdf5":
        return files.enter_context(library("h5py", kind).File(path))
    found = library("zarr", kind).open(path, mode="r")
    if hasattr(found, "shape") or not all(dim_names_of(array) or not array.ndim for array in found.array_values()):
        return found
    # Zarr itself knows nothing of packing and fill values.
    options = {"decode_times": False, "decode_timedelta": False, "create_default_indexes": False}
    return library("xarray", kind).open_zarr(path, chunks=None, consolidated=False, **options)


def _variable_of(source: Any, name: str | None) -> Any:
    names = _variables_in(source)
    if names is None:
        if name is not None:
            raise TypeError(f"it is a single array, so it has no variable {name!r}")
        return source
    if name is None and len(names) != 1:
        raise ValueError(f"it has the variables {names}. Choose with variable=")
    try:
        array = (source.variables if is_from("scipy", source) else source)[names[0] if name is None else name]
    except (KeyError, IndexError):
        raise ValueError(f"it has no variable {name!r}, only {names}") from None
    return _variable_of(array, None)  # a name may be that of a group


def _variables_in(source: Any) -> list[str] | None:
    """Those that are not coordinates. None if `source` is an array."""
    if is_from("xarray", source):
        return list(source.data_vars) if hasattr(source, "data_vars") else None
    if hasattr(source, "shape"):
        return None
    if not hasattr(source, "variables") and not hasattr(source, "keys"):
        raise TypeError("it is neither a path, an array nor a dataset")
    arrays = getattr(source, "variables", source)
    return [name for name in arrays.keys() if dim_names_of(arrays[name]) != (name,)]  # noqa: SIM118
