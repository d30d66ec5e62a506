"""Writing a split tensor as one array."""

import os
import shutil
import uuid
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from shardwise._api.files.arrays import is_from, name_of
from shardwise._api.batches import gather
from shardwise._api.files.blocks import write_pieces
from shardwise._api.dims import from_piece
from shardwise._api.files.npy import NpyFile, header_for
from shardwise._api.files.pieces import Pieces, mesh_info_for
from shardwise._api.files.slabs import DeferredError, slabs, together
from shardwise._api.files.targets import Target, private_memory, writer_for
from shardwise._errors import ShardError
from shardwise._sharding.held import Box
from shardwise._sharding.sizes import cuts_of


def save(target: Any, x: Tensor) -> None:
    """Write `x` to a .npy file, or into an array of its shape. All ranks of its mesh call this.

    A file is replaced whole or not at all. An array that only one rank has, while the others pass None, is
    filled by that rank a slab at a time.
    """
    failure = f"save cannot write {'the array' if target is None else name_of(target)}"
    pieces = Pieces(x, mesh_info_for(x, target), failure)
    holders = _holders(target, pieces, failure)
    if isinstance(target, str | os.PathLike):
        _to_file(pieces, Path(target).resolve(), failure)
        return
    _to_array(pieces, target, holders, failure)

    # Warnings come after the last collective, since a filter may turn one into an error on a single rank.
    if (memory := private_memory(target)) is not None:
        from_file = is_from("xarray", target) and "source" in target.encoding
        alive = weakref.ref(memory)
        del memory, target
        if alive() is None:
            warnings.warn(
                "save wrote into a temporary array, so nothing is stored. Indexing a zarr, HDF5 or NetCDF array, as "
                "in z[3], gives a copy. Pass a whole array. Or save into a named buffer on one rank, with None on the "
                "others, and then assign z[3] = buffer there.",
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


def _holders(target: Any, pieces: Pieces, failure: str) -> dict[int, Target]:
    """The targets of the ranks that have one, by their position in the mesh."""
    targets = together(pieces.mesh, failure, lambda: Target.of(target, pieces.shape, pieces.dtype))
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


def _to_array(pieces: Pieces, array: Any, holders: dict[int, Target], failure: str) -> None:
    holder, first = next(iter(holders.items()))
    at_once = _cut_between_chunks(pieces, first.unit)
    # Turns are not enough between machines: each may hold a stale copy of a page or chunk that they share.
    far_apart = first.stored_in and not at_once and len({found.host for found in holders.values()}) > 1
    if pieces.mesh and len(pieces.mesh.ranks) > 1 and (len(holders) == 1 or first.one_writer or far_apart):
        _through_one_rank(pieces, array if pieces.coordinate == holder else None, holder, first.unit, failure)
        return

    def own_part(turn: int) -> None:
        if turn == pieces.coordinate and turn in pieces.boxes:
            writer = writer_for(array)
            for slab, place in slabs(pieces.shape, first.unit, pieces.local.itemsize, pieces.boxes[turn]):
                writer[slab] = _like(array, pieces.local[place])
            _flush(array)

    for turn in [pieces.coordinate] if at_once else pieces.boxes:
        together(pieces.mesh, failure, lambda turn=turn: own_part(turn))  # type: ignore[misc]


def _cut_between_chunks(pieces: Pieces, unit: tuple[int, ...] | None) -> bool:
    """Whether no two ranks write to one stored chunk."""
    splits = pieces.layout.splits if pieces.mesh else ()
    return unit is not None and all(cut % unit[s.dim] == 0 for s in splits for cut in cuts_of(s.sizes)[1:-1])


def _through_one_rank(pieces: Pieces, array: Any, holder: int, unit: Any, failure: str) -> None:
    x = from_piece(pieces.local, pieces.shape, pieces.layout)
    errors = DeferredError()
    whole: Box = tuple(slice(0, n) for n in pieces.shape)
    for slab, _ in slabs(pieces.shape, unit, x.itemsize, whole):
        values = gather(x[slab], dst=holder) if pieces.layout.splits else x[slab]
        if array is not None and not errors.found:
            with errors:
                writer_for(array)[slab] = _like(array, values)
    errors.report(pieces.mesh, failure, lambda: _flush(array))


def _like(array: Any, values: Tensor) -> Any:
    return values if isinstance(array, Tensor) else values.numpy(force=True)


def _flush(array: Any) -> None:
    getattr(array, "flush", _nothing)()


def _nothing() -> None:
    return None
