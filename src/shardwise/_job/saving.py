"""Writing a split tensor as one array, each rank its own part."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.groups import grid_of, world_grid
from shardwise._errors import ShardError
from shardwise._job.batches import gather
from shardwise._job.dims import from_piece
from shardwise._job.npy import NpyFile, header_for
from shardwise._job.slabs import name_of, slabs, together, unit_of
from shardwise._job.start import default_mesh
from shardwise._layout import Grid
from shardwise._layout.arranging import in_ranges
from shardwise._layout.held import Box, box_held
from shardwise._layout.sizes import cuts_of
from shardwise._tensor.bridge import piece
from shardwise._tensor.core import ShardTensor


class _Pieces:
    """`x` in boxes, each with one rank to write it. A plain tensor is one box."""

    def __init__(self, x: Tensor) -> None:
        self.shape = tuple(x.shape)
        self.grid: Grid | None = x._spec.layout.grid if type(x) is ShardTensor else _job_grid()
        self.local, self.here, self.boxes = x.detach(), 0, {0: tuple(slice(0, n) for n in self.shape)}
        if self.grid is not None:
            grid, layout = self.grid, x._spec.layout if type(x) is ShardTensor else self.grid.whole
            self.layout = in_ranges(layout, self.shape, range(x.ndim))
            self.local, self.here = piece(x, self.layout).detach(), grid.index(grid.axes)
            copies = set(grid.axes) - self.layout.split_axes
            writers = (at for at in grid.along(grid.axes) if not any(at[axis] for axis in copies))
            self.boxes = {grid.index(grid.axes, at): box_held(self.layout, self.shape, at) for at in writers}

    def write(self, array: Any, failure: str, in_turns: bool) -> None:
        def own_part(turn: int) -> None:
            if turn == self.here and turn in self.boxes:
                for slab, place in slabs(self.shape, unit_of(array), self.local.itemsize, self.boxes[turn]):
                    array[slab] = _like(array, self.local[place])
                getattr(array, "flush", _nothing)()

        for turn in self.boxes if in_turns else [self.here]:
            together(self.grid, failure, lambda turn=turn: own_part(turn))  # type: ignore[misc]


def _job_grid() -> Grid | None:
    if (mesh := default_mesh()) is not None:
        return grid_of(mesh)
    return world_grid() if dist.is_initialized() else None


def _like(array: Any, values: Tensor) -> Any:
    return values if isinstance(array, Tensor) else values.numpy(force=True)


def save(target: Any, x: Tensor) -> None:
    """Write `x` to a .npy file, or into an array of its shape. All ranks of its mesh call this.

    A file is replaced whole or not at all. An array that only one rank has, while the others pass None, is
    filled by that rank a slab at a time.
    """
    if not isinstance(x, Tensor) or (hasattr(x, "placements") and type(x) is not ShardTensor):
        raise ShardError(f"save takes a path or an array, and then a tensor, but got a {type(x).__name__}.")
    try:
        dtype = torch.empty(0, dtype=x.dtype, device="cpu").numpy().dtype
    except TypeError:
        raise ShardError(f"save cannot store {x.dtype}, which numpy lacks. Save x.float() instead.") from None
    pieces = _Pieces(x)
    failure = f"save cannot write {'the array' if target is None else name_of(target)}"
    targets = together(pieces.grid, failure, lambda: _Target.of(target, pieces.shape, dtype))
    holders = [rank for rank, found in enumerate(targets) if found is not None]
    if not holders or len({found[:2] for found in targets if found}) > 1 or 1 < len(holders) < len(targets):
        raise ShardError(f"{failure}: pass the same path or array on all ranks, or an array on one and None elsewhere.")
    first = targets[holders[0]]
    assert first is not None
    if first.path and len(holders) < len(targets):
        raise ShardError(f"save cannot write {first.path}: every rank needs the path, to write its own part.")
    if first.path:
        _to_file(pieces, Path(target).resolve(), dtype, failure)
    elif len(holders) > 1 and first.grows:
        raise ShardError(
            f"{failure}: several processes would corrupt an HDF5 dataset that is chunked or not yet allocated. "
            "Open the file on one rank, and pass None on the others."
        )
    elif len(targets) > 1 and (len(holders) == 1 or first.one_writer):
        _through_one_rank(pieces, target if pieces.here == holders[0] else None, holders[0], first.unit, failure)
    else:
        pieces.write(target, failure, in_turns=not _cut_between_blocks(pieces, first))


class _Target(NamedTuple):
    path: str
    unit: tuple[int, ...] | None = None
    one_writer: bool = False
    """HDF5 writes back the bytes round its own from a cache, which would undo another process's."""
    grows: bool = False
    """Whether writing changes the file's structure, which the other processes would then overwrite."""

    @staticmethod
    def of(target: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "_Target | None":
        if target is None:
            return None
        if isinstance(target, str | os.PathLike):
            return _Target(os.fspath(target) or ".")
        if hasattr(target, "placements"):
            raise TypeError("it is split itself. Use its copy_ method")
        if tuple(target.shape) != shape:
            raise ValueError(f"it has shape {tuple(target.shape)}, and the tensor {shape}")
        if isinstance(target, Tensor):
            fits = torch.can_cast(torch.from_numpy(np.empty(0, dtype)).dtype, target.dtype)
        else:
            fits = np.can_cast(dtype, target.dtype, "same_kind")
        if not fits:
            raise TypeError(f"it holds {target.dtype}, and the tensor {dtype}. Cast the tensor first")
        is_hdf5 = hasattr(getattr(target, "id", None), "get_offset") and target.file.driver != "mpio"
        return _Target("", unit_of(target), is_hdf5, is_hdf5 and target.id.get_offset() is None)


def _cut_between_blocks(pieces: _Pieces, target: _Target) -> bool:
    """Whether no two ranks write to one stored block."""
    splits = pieces.layout.splits if pieces.grid else ()
    unit = target.unit
    return unit is not None and all(cut % unit[s.dim] == 0 for s in splits for cut in cuts_of(s.sizes)[1:-1])


def _to_file(pieces: _Pieces, path: Path, dtype: np.dtype[Any], failure: str) -> None:
    """The parts go to a draft beside the file. It gets its header, and then the file's name, once all are on disk."""
    header, leads = header_for(pieces.shape, dtype), pieces.here == 0
    token = together(pieces.grid, failure, lambda: uuid.uuid4().hex[:12])[0]
    draft = NpyFile(path.with_name(f".{path.name[:50]}.{token}.partial"), pieces.shape, dtype, len(header))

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
        together(pieces.grid, failure, create if leads else _nothing)
        together(pieces.grid, failure, find)
        pieces.write(draft, failure, in_turns=not all(map(draft.is_in_runs, pieces.boxes.values())))
        together(pieces.grid, failure, publish if leads else _nothing)
    finally:
        with suppress(OSError):
            draft.path.unlink()


def _nothing() -> None:
    return None


def _through_one_rank(pieces: _Pieces, array: Any, holder: int, unit: Any, failure: str) -> None:
    x = from_piece(pieces.local, pieces.shape, pieces.layout)
    errors: list[Exception] = []
    whole: Box = tuple(slice(0, n) for n in pieces.shape)
    for slab, _ in slabs(pieces.shape, unit, x.itemsize, whole):
        values = gather(x[slab], dst=holder) if pieces.layout.splits else x[slab]
        if array is not None and not errors:
            try:
                array[slab] = _like(array, values)
            except Exception as error:  # the peers go on sending, and hear of it at the end
                errors.append(error)

    def finish() -> None:
        if errors:
            raise errors[0]
        getattr(array, "flush", _nothing)()

    together(pieces.grid, failure, finish)
