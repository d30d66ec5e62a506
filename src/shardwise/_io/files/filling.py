"""Writing the ranks' pieces into an array that exists: all at once, or through the ranks that have it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._io.files.arrays import bases_of, undecoded
from shardwise._io.files.blocks import collect, within
from shardwise._io.files.coding import Coding
from shardwise._io.files.libraries import is_from
from shardwise._io.files.pieces import Pieces
from shardwise._io.files.slabs import DeferredError, slabs
from shardwise._io.files.targets import Target
from shardwise._layout.held import Slices


def check_values(values: Tensor, coding: Coding, dtype: np.dtype[Any]) -> None:
    """Raise if the coding cannot hold one of this rank's values, so that a refused save has written nothing."""
    if not coding.holds_all(dtype):
        for slab, _ in slabs(values.shape, None, 8, tuple(slice(0, n) for n in values.shape)):
            coding.encode(np.atleast_1d(values[slab].numpy(force=True)))


def fill_through(writer: int, pieces: Pieces, array: Any, target: Target, failure: str) -> None:
    """The rank at this position in the mesh collects and writes all of the tensor, a slab at a time."""
    errors, array = DeferredError(), array if pieces.coordinate == writer else None
    for slab in _slabs(pieces, target, tuple(slice(0, n) for n in pieces.shape)):
        _write(array, target, collect(pieces, [[]] * writer + [[slab]]), errors)
    errors.report(pieces.mesh, failure, lambda: _flush(array))


def fill_at_once(pieces: Pieces, array: Any, target: Target, failure: str) -> None:
    """Each rank writes the chunks that lie within its piece. Those that a cut divides are dealt out to the ranks."""
    errors, own, divided = DeferredError(), pieces.boxes.get(pieces.coordinate), []
    for cell in product(*(_stretches(pieces, target, dim) for dim in range(len(pieces.shape)))):
        box = tuple(rows for rows, _ in cell)
        if any(is_divided for _, is_divided in cell):
            divided.append(box)
        elif own is not None and all(j.start <= i.start < j.stop for i, j in zip(box, own, strict=True)):
            parts = ((slab, pieces.local[within(slab, own)].numpy(force=True)) for slab in _slabs(pieces, target, box))
            _write(array, target, parts, errors)
    left = (slab for box in divided for slab in _slabs(pieces, target, box))
    while dealt := [[slab] for slab in islice(left, len(pieces.mesh.ranks) if pieces.mesh else 1)]:
        _write(array, target, collect(pieces, dealt), errors)
    errors.report(pieces.mesh, failure, lambda: _flush(array))


def _stretches(pieces: Pieces, target: Target, dim: int) -> list[tuple[slice, bool]]:
    """A dim of the tensor in stretches of whole chunks, each with whether a cut divides it.

    With chunks of 4 rows and a cut at row 10 of 16, they are rows 0 to 8, the divided rows 8 to 12, and rows 12 to 16.
    """
    size, stored = pieces.shape[dim], target.kept[dim]
    chunk, offset = target.unit[stored] if target.unit else 1, target.box[stored].start
    cuts = {box[dim].start for box in pieces.boxes.values()} - {0, size}
    starts = {cut - (cut + offset) % chunk for cut in cuts if (cut + offset) % chunk}
    edges = {cut for cut in cuts if not (cut + offset) % chunk} | starts | {start + chunk for start in starts}
    divided = {max(start, 0) for start in starts}
    inner = sorted(edge for edge in edges if 0 < edge < size)
    return [(slice(start, stop), start in divided) for start, stop in pairwise([0, *inner, size])]


def _slabs(pieces: Pieces, target: Target, box: Slices) -> Iterator[Slices]:
    """A box of the tensor in parts that cut no chunk of the array."""
    shape: Sequence[int] = [rows.stop for rows in target.box]
    for slab, _ in slabs(shape, target.unit, pieces.local.itemsize, target.in_array(box)):
        relative = within(slab, target.box)
        yield tuple(relative[dim] for dim in target.kept)


def _write(array: Any, target: Target, parts: Iterable[tuple[Slices, np.ndarray]], errors: DeferredError) -> None:
    if errors.found:
        return
    with errors:
        for box, values in parts:
            slab = target.in_array(box)
            numbers = target.coding.encode(np.atleast_1d(values)).reshape([rows.stop - rows.start for rows in slab])
            undecoded(array)[slab] = torch.from_numpy(numbers) if isinstance(array, Tensor) else numbers


def _flush(array: Any) -> None:
    if is_from("netCDF4", array):
        array.group().sync()
    elif is_from("h5py", array) or is_from("h5netcdf", array):
        file = getattr(array, "_h5ds", array).file
        if file.driver != "mpio":  # whose flush needs all ranks, and only the writer is here
            file.flush()
    elif flushable := [base for base in bases_of(array) if hasattr(base, "flush")]:
        flushable[0].flush()
