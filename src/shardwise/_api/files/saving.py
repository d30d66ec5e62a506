"""Writing a split tensor as one array."""

import math
import os
import shutil
import uuid
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from shardwise._api.files.arrays import is_from, name_of
from shardwise._api.files.blocks import write_pieces
from shardwise._api.files.filling import fill
from shardwise._api.files.formats import format_to_write
from shardwise._api.files.npy import NpyFile, header_for
from shardwise._api.files.opening import SUFFIXES, library
from shardwise._api.files.pieces import Pieces, mesh_info_for
from shardwise._api.files.slabs import together
from shardwise._api.files.targets import Target, private_memory
from shardwise._api.files.variables import Variables, prepare
from shardwise._errors import ShardError


def save(
    target: Any,
    x: Tensor,
    *,
    region: Any = None,
    variable: str | Sequence[str] | None = None,
    dims: Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> None:
    """Write `x` to a file, or into an array. All ranks of its mesh call this. bfloat16 is stored as float32.

    Args:
        target: A path, or an array. Without `variable`, a path gets a .npy file, which is replaced whole or not at
            all. An array that only one rank has, while the others pass None, is filled by that rank.
        x: The tensor, split or plain.
        region: The part of the array or file that `x` goes to, such as `{"time": 3}`. By default all of it.
        variable: The name under which to store `x` in a .nc, .h5 or .zarr file, which is made if it does not exist.
            With a list of names, each gets one index of the first dim of `x`.
        dims: The names of a new variable's dims, with those that `region` indexes. A dim indexed by an int grows.
        coords: The values along those dims, by name. For a dim that `region` indexes, this step's value is enough.
    """
    failure = f"save cannot write {'the array' if target is None else name_of(target)}"
    pieces = Pieces(x, mesh_info_for(x, target), failure)
    holders = _holders(target, pieces, region, failure)
    if variable is not None or dims is not None or coords is not None or region is not None:
        _check_options(target, pieces, region, variable, dims is None and coords is None, failure)
    if variable is not None:
        _to_variables(x, pieces, Path(target), variable, (dims, coords or {}, region), failure)
        return
    if isinstance(target, str | os.PathLike) and region is not None:
        arrays: list[Any] = []
        together(pieces.mesh, failure, lambda: arrays.append(np.load(target, mmap_mode="r+")))
        fill(pieces, arrays[0], _holders(arrays[0], pieces, region, failure), failure)
        return
    if isinstance(target, str | os.PathLike):
        _to_file(pieces, Path(target).resolve(), failure)
        if Path(target).suffix.lower() in SUFFIXES:
            warnings.warn(
                f"save wrote {name_of(target)} in the .npy format, whatever its suffix says. For a file that xarray "
                'opens, name the variable: shardwise.save(path, x, variable="t2m", dims=("lat", "lon")).',
                stacklevel=2,
            )
        return
    fill(pieces, target, holders, failure)

    # Warnings come after the last collective, since a filter may turn one into an error on a single rank.
    if (memory := private_memory(target)) is not None:
        from_file = is_from("xarray", target) and "source" in target.encoding
        alive = weakref.ref(memory)
        del memory, target
        if alive() is None:
            warnings.warn(
                "save wrote into a temporary array, so nothing is stored. Indexing a zarr, HDF5 or NetCDF array, as "
                "in z[3], gives a copy. Pass the whole array, and region=3.",
                stacklevel=2,
            )
        elif from_file and len(holders) > 1:
            warnings.warn(
                "save wrote each rank's part into that rank's own copy of an xarray array, and not into its file. "
                "Pass the array on one rank and None on the others, and then store it from there.",
                stacklevel=2,
            )
    elif len(places := {found.stored_in for found in holders.values()}) > 1:
        warnings.warn(
            f"save wrote into {sorted(places)}. Unless those are one array, each has only some ranks' parts. "
            "Open the same array on all ranks.",
            stacklevel=2,
        )


def _check_options(target: Any, pieces: Pieces, region: Any, variable: Any, unnamed: bool, failure: str) -> None:
    def described() -> str:
        is_path = isinstance(target, str | os.PathLike)
        if variable is None and (not unnamed or (is_path and Path(target).suffix.lower() in SUFFIXES)):
            raise ValueError('it needs the name of a variable, as in variable="t2m"')
        if variable is not None and not is_path:
            raise ValueError("variable= goes with a path. Pass that, or the variable's own array")
        if variable is not None and not isinstance(variable, str) and (len(variable),) != pieces.shape[:1]:
            raise ValueError(f"there are {len(variable)} variable(s) for the first dim of the shape {pieces.shape}")
        return f"variable={variable!r} and region={region!r}" if is_path else ""

    if len(found := list(dict.fromkeys(together(pieces.mesh, failure, described)))) > 1:
        raise ShardError(f"{failure}: one rank has {found[0]}, and another {found[1]}. Pass the same on all ranks.")


def _holders(target: Any, pieces: Pieces, region: Any, failure: str) -> dict[int, Target]:
    """The targets of the ranks that have one, by their position in the mesh."""
    targets = together(pieces.mesh, failure, lambda: Target.of(target, pieces.shape, pieces.dtype, region))
    holders = {position: found for position, found in enumerate(targets) if found is not None}
    first = next(iter(holders.values()), None)
    if first is None or not all(map(first.is_like, holders.values())) or 1 < len(holders) < len(targets):
        raise ShardError(f"{failure}: pass the same path or array on all ranks, or an array on one and None elsewhere.")
    if first.path and len(holders) < len(targets):
        raise ShardError(f"save cannot write {first.path}: every rank needs the path, to write its own part.")
    if first.one_opener and len(holders) > 1:
        raise ShardError(
            f"{failure}: several processes would corrupt {first.one_opener}. "
            "Open the file on one rank, and pass None on the others."
        )
    return holders


def _to_file(pieces: Pieces, path: Path, failure: str) -> None:
    """The parts go to a draft beside the file. It gets its header, and then the file's name, once all are on disk."""
    header, leads = header_for(pieces.shape, pieces.dtype), pieces.coordinate == 0
    token = together(pieces.mesh, failure, lambda: uuid.uuid4().hex[:12])[0]
    draft = NpyFile(path.with_name(f".{path.name[:50]}.{token}.partial"), pieces.shape, pieces.dtype, len(header))

    def create() -> None:
        # Renaming the draft would replace these, although writing to them would not.
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError("it is read-only" if path.is_file() else "it exists, and is not a regular file")
        with draft.path.open("xb") as file:
            file.truncate(draft.size)

    def find() -> None:
        if not draft.path.exists():
            raise OSError("it is not on a file system that all ranks share")

    def publish() -> None:
        with draft.path.open("r+b") as file:
            file.write(header)
        draft.flush()
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft.path)
        draft.path.replace(path)

    try:
        together(pieces.mesh, failure, create if leads else _nothing)
        together(pieces.mesh, failure, find)
        write_pieces(draft, pieces, failure)
        together(pieces.mesh, failure, publish if leads else _nothing)
    finally:
        with suppress(OSError):
            draft.path.unlink()
    # An NFS client remembers for up to a minute that the name did not exist. Opening the folder makes it ask again.
    with suppress(OSError):
        os.close(os.open(path.parent, os.O_RDONLY))


def _to_variables(
    x: Tensor, pieces: Pieces, path: Path, variable: str | Sequence[str], options: tuple[Any, Any, Any], failure: str
) -> None:
    """The first rank makes room. It also writes NetCDF and HDF5, which allow one writer. All ranks write Zarr."""
    stacked, leads, region = not isinstance(variable, str), pieces.coordinate == 0, options[2]
    names = [variable] if isinstance(variable, str) else list(variable)
    wanted = Variables(names, *options, pieces.shape[stacked:], _chunks_for(pieces)[stacked:], pieces.dtype)
    arrays: list[Any] = [None] * len(names)

    def make_room() -> None:
        arrays[:] = prepare(path, wanted, files)

    def join() -> None:
        if format_to_write(path) == "zarr":
            arrays[:] = [library("zarr", "zarr").open_array(path, path=name, mode="r+") for name in names]

    files = ExitStack()
    try:
        together(pieces.mesh, failure, make_room if leads else _nothing)
        together(pieces.mesh, failure, join)
        for index, array in enumerate(arrays):
            own = Pieces(x.detach()[index], pieces.mesh, failure) if stacked else pieces
            fill(own, array, _holders(array, own, region, failure), failure)
    finally:  # also after an error, no rank may go on while the file is locked
        together(pieces.mesh, failure, files.close)


def _chunks_for(pieces: Pieces) -> tuple[int, ...]:
    """With the cuts between chunks, all ranks can write at once. That is not worth chunks of a few rows."""
    chunks = []
    for dim, size in enumerate(pieces.shape):
        longest = max(box[dim].stop - box[dim].start for box in pieces.boxes.values())
        common = math.gcd(*(box[dim].start for box in pieces.boxes.values() if box[dim].start < size)) or size
        chunks.append(common if 8 * common >= longest else longest)
    return tuple(chunks)


def _nothing() -> None:
    return None
