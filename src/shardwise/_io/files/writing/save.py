"""This module has `save`, and its routes into an open array and into a new .npy file."""

import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from shardwise._errors import ShardError
from shardwise._io.files.crash_safety import Marks, check_replaceable, draft_beside, publish, refresh_nfs_cache, remove
from shardwise._io.files.errors import on_all_ranks
from shardwise._io.files.formats.npy import NpyFile, header_for
from shardwise._io.files.libraries import name_of
from shardwise._io.files.reading.opening import SUFFIXES
from shardwise._io.files.regions import as_builtins
from shardwise._io.files.writing.datasets import SaveOptions, save_variables
from shardwise._io.files.writing.operands import (
    PassedTarget,
    PiecesToSave,
    Writers,
    check_netcdf4_writable,
    mesh_info_for,
    private_memory,
)
from shardwise._io.files.writing.values import check_values, write_in_parallel, write_npy, write_via_one_rank


def save(
    target: Any,
    x: Tensor,
    *,
    region: Any = None,
    variable: str | Sequence[str] | None = None,
    dims: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    global_attrs: Mapping[str, Any] | None = None,
    compression: int | None = None,
) -> None:
    """Write `x` to a file, or into an array. All ranks of its mesh call this. bfloat16 is stored as float32.

    A save that is cut short leaves the old values, or a part that `load` refuses as incomplete.

    Args:
        target: A path, or an array. A path that ends in .nc, .nc4, .h5, .hdf5 or .zarr gets that format, and any other
            a .npy file. A link is followed. If one rank passes an array and the others None, that rank fills it.
        x: The tensor to write. For a plain one, all ranks of the default mesh call this.
        region: The part of the array or file that `x` goes to, such as `{"time": 3}`. By default all of it.
        variable: The name under which to store `x`, such as "t" or "air/t", beside the file's other variables. With a
            list of names, each gets one index of the first dim of `x`. Without a name, `x` replaces the file.
        dims: The names of a new variable's dims, with those that `region` indexes. A dim indexed by an int grows.
            A dict gives each variable its own. If only some have a dim of levels, the first dim of `x` has a channel
            for each of their levels, as `load` gives it. The numbers of levels come from `coords` or from the file.
        coords: The values along those dims, and scalar coordinates, by name. For a dim that `region` indexes, this
            step's value is enough.
        attrs: The variables' attributes, such as `{"units": "K"}`. A dict under the name of a variable or a coordinate
            is for that one alone.
        global_attrs: The file's attributes, such as `{"title": "A forecast"}`.
        compression: The level of gzip for a new variable, from 1 to 9.
    """
    is_temporary = _is_callers_temporary(sys.getrefcount(target), target)
    failure = f"save cannot write {'the array' if target is None else name_of(target)}"
    pieces = PiecesToSave(x, mesh_info_for(x, target), failure)
    options = SaveOptions(variable, dims, coords, attrs, global_attrs, compression)
    holders = _holders(target, pieces, region, options, failure)
    if not isinstance(target, str | os.PathLike):
        _to_array(pieces, target, holders, failure)
        # Memory that nothing else refers to ends here, and the values with it.
        memory = private_memory(target)
        alive = None if memory is None else weakref.ref(memory)
        del memory, target
        on_all_ranks(pieces.mesh, failure, lambda: _check_alive(alive, is_temporary))
    elif Path(target).suffix.lower() in SUFFIXES:
        save_variables(x, pieces, Path(target), options, region, failure)
    elif region is None:
        _to_npy(pieces, Path(target).resolve(), failure)
    else:
        maps: list[Any] = []
        on_all_ranks(pieces.mesh, failure, lambda: maps.append(np.load(target, mmap_mode="r+")))
        _to_array(pieces, maps[0], _holders(maps[0], pieces, region, options, failure), failure)


def _is_callers_temporary(references: int, target: Any) -> bool:
    """Return whether a NumPy array, to which `save` has found so many references, ends when that call does.

    Usually `save` can drop such an argument and see it end. But a failed compilation leaves Dynamo's frame hook on for
    good, and callers then hold their arguments until the call returns. Two trial calls tell what the count means.
    """

    def count(argument: object) -> int:
        return sys.getrefcount(argument)

    named = object()
    if not isinstance(target, np.ndarray) or not references == count(object()) < count(named):
        return False
    while isinstance(target.base, np.ndarray):
        holder = SimpleNamespace(base=object())
        if sys.getrefcount(target.base) != sys.getrefcount(holder.base):  # something other than this view has it
            return False
        target = target.base
    return target.base is None


def _check_alive(memory: weakref.ref[Any] | None, is_temporary: bool) -> None:
    if memory is not None and (is_temporary or memory() is None):
        raise ValueError(
            "it is a temporary array, so nothing is stored. Indexing a zarr, HDF5 or NetCDF array, as in z[3], gives "
            "a copy. Pass the array that owns the values, and region=3"
        )


def _holders(
    target: Any, pieces: PiecesToSave, region: Any, options: SaveOptions, failure: str
) -> dict[int, PassedTarget]:
    """Check that the ranks' targets fit together, and return those that are not None by position in the mesh."""

    def described() -> tuple[PassedTarget, str]:
        held = PassedTarget.of(target, pieces.shape, pieces.dtype, region)
        _check_options(held.path, options)
        names = options.names() if options.variable is not None else None
        return held, f"variable={names} and region={as_builtins(region)!r}" if held.path else ""

    found = on_all_ranks(pieces.mesh, failure, described)
    holders = {position: held for position, (held, _) in enumerate(found) if held != PassedTarget()}
    first = next(iter(holders.values()), None)
    if (
        first is None
        or any((held.path, held.target) != (first.path, first.target) for held in holders.values())
        or 1 < len(holders) < len(found)
    ):
        raise ShardError(f"{failure}: pass the same path or array on all ranks, or an array on one and None elsewhere.")
    if first.path and len(holders) < len(found):
        raise ShardError(f"save cannot write {first.path}: every rank needs the path, to write its own part.")
    if len(calls := list(dict.fromkeys(call for _, call in found))) > 1:
        raise ShardError(f"{failure}: one rank has {calls[0]}, and another {calls[1]}. Pass the same on all ranks.")
    if first.target and first.target.writers is Writers.ONE_OPENER and len(holders) > 1:
        raise ShardError(
            f"{failure}: several processes would corrupt a NetCDF file, a zip file, or an HDF5 dataset that is chunked "
            "or not yet allocated. Open the file on one rank, and pass None on the others."
        )
    return holders


def _check_options(path: str, options: SaveOptions) -> None:
    given = [name for name, value in options._asdict().items() if value is not None]
    if given and not path:
        raise ValueError(f"{given[0]}= goes with a path. Pass that, or only the variable's own array")
    if given and Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"{given[0]}= needs a path with one of the suffixes {', '.join(SUFFIXES)}")
    if options.compression not in (None, *range(10)):
        raise ValueError(f"compression is {options.compression!r}. Give a level of gzip, from 1 to 9")


def _to_array(pieces: PiecesToSave, array: Any, holders: dict[int, PassedTarget], failure: str) -> None:
    """Write into an open array. Ranks that share it write it together, and a rank with its own gets all values.

    The ranks share the array if all of them see the mark that the first has put on it.
    """
    mesh, (leader, first) = pieces.mesh, next(iter(holders.items()))
    target, marks = first.target, None
    assert target is not None

    def check() -> None:
        nonlocal marks
        marks = None if array is None else Marks.of(array)
        if pieces.coordinate in pieces.boxes:
            check_values(pieces.local, target.coding, pieces.dtype)
        check_netcdf4_writable(array, target.box)

    def mark(writer: int) -> tuple[str, str] | None:
        return (marks.array, marks.add(target.box)) if marks and pieces.coordinate == writer else None

    def sees_mark() -> bool:
        return bool(marks and added and marks.array == added[0] and marks.has(added[1]))

    def clear(writer: int) -> None:
        if marks and pieces.coordinate == writer:
            marks.clear(target.box)

    on_all_ranks(mesh, failure, check)
    for writer in holders:
        added = on_all_ranks(mesh, failure, lambda: mark(writer))[writer]  # noqa: B023
        is_shared = writer == leader and all(on_all_ranks(mesh, failure, sees_mark))
        is_near = len({held.host for held in holders.values()}) == 1
        if is_shared and (target.writers is Writers.BY_CHUNK or (target.writers is Writers.ON_ONE_MACHINE and is_near)):
            write_in_parallel(pieces, array, target, failure)
        else:
            write_via_one_rank(writer, pieces, array, target, failure)
        on_all_ranks(mesh, failure, lambda: clear(writer))  # noqa: B023
        if is_shared:
            break


def _to_npy(pieces: PiecesToSave, path: Path, failure: str) -> None:
    """Write a .npy file as a draft, which gets its header, and then the file's name, once all values are on disk."""
    header, leads = header_for(pieces.shape, pieces.dtype), pieces.coordinate == 0
    name = on_all_ranks(pieces.mesh, failure, lambda: draft_beside(path).name)[0]
    draft = NpyFile(path.with_name(name), pieces.shape, pieces.dtype, len(header))

    def create() -> None:
        if leads:
            check_replaceable(path)
            with draft.path.open("xb") as file:
                file.truncate(draft.size)

    def find() -> None:
        if not draft.path.exists():
            raise OSError("it is not on a file system that all ranks share")

    def finish() -> None:
        if leads:
            with draft.path.open("r+b") as file:
                file.write(header)
            draft.flush()
            publish(draft.path, path)
            Marks.beside(path).clear_file()

    try:
        on_all_ranks(pieces.mesh, failure, create)
        on_all_ranks(pieces.mesh, failure, find)
        write_npy(draft, pieces, failure)
        on_all_ranks(pieces.mesh, failure, finish)
    finally:
        remove(draft.path)
    refresh_nfs_cache(path.parent)
