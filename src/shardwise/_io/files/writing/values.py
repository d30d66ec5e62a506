"""These functions write the values of the ranks' pieces into an array or a file that exists already.

`write_in_parallel` has each rank write the chunks that lie within its piece. `write_via_one_rank` sends all values to
one rank, for formats that allow a single writer. Both work a slab at a time, so no rank holds the whole tensor.

`write_npy` has all ranks write one plain file, so that no page of it has two writers. Linux's NFS client sends a cached
page back whole, and so undoes what another machine has written to the rest of that page. Locks would prevent it, but
some cluster file systems are mounted without them. So the file is cut into aligned blocks, and each block is written by
one rank. A block that lies within one piece is written from there. The others are dealt out in rounds, in which every
rank collects one block from the ranks that hold its parts.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.backend import all_to_all
from shardwise._comm.groups import communicator_of, transport_device
from shardwise._comm.transfer import Transfer
from shardwise._io.files.cf_values import Coding
from shardwise._io.files.errors import PendingError, on_all_ranks
from shardwise._io.files.formats.npy import NpyFile
from shardwise._io.files.libraries import bases_of, is_from, undecoded
from shardwise._io.files.regions import extent_of, overlap, slabs, within
from shardwise._io.files.writing.operands import PiecesToSave, WriteTarget
from shardwise._layout.held import Slices

BLOCK_BYTES = 1 << 20
"""A block's size is a multiple of the page sizes in use, which go up to 64 KiB."""


def check_values(values: Tensor, coding: Coding, dtype: np.dtype[Any]) -> None:
    """Raise if the coding cannot hold one of this rank's values, so that a refused save has written nothing."""
    if not coding.holds_all(dtype):
        for slab in slabs(values.shape, None, 8, tuple(slice(0, n) for n in values.shape)):
            coding.encode(np.atleast_1d(values[slab].numpy(force=True)))


def write_via_one_rank(writer: int, pieces: PiecesToSave, array: Any, target: WriteTarget, failure: str) -> None:
    """Have the rank at position `writer` in the mesh gather and write all of the tensor, a slab at a time."""
    errors, array = PendingError(), array if pieces.coordinate == writer else None
    for slab in _slabs(pieces, target, tuple(slice(0, n) for n in pieces.shape)):
        _write(array, target, gather_boxes(pieces, [[]] * writer + [[slab]]), errors)
    errors.report(pieces.mesh, failure, lambda: _flush(array))


def write_in_parallel(pieces: PiecesToSave, array: Any, target: WriteTarget, failure: str) -> None:
    """Have each rank write the chunks within its piece. Those that a cut divides are dealt out to the ranks."""
    errors, own, divided = PendingError(), pieces.boxes.get(pieces.coordinate), []
    for cell in product(*(_chunk_ranges(pieces, target, dim) for dim in range(len(pieces.shape)))):
        box = tuple(rows for rows, _ in cell)
        if any(is_divided for _, is_divided in cell):
            divided.append(box)
        elif own is not None and all(j.start <= i.start < j.stop for i, j in zip(box, own, strict=True)):
            parts = ((slab, pieces.local[within(slab, own)].numpy(force=True)) for slab in _slabs(pieces, target, box))
            _write(array, target, parts, errors)
    left = (slab for box in divided for slab in _slabs(pieces, target, box))
    while dealt := [[slab] for slab in islice(left, len(pieces.mesh.ranks) if pieces.mesh else 1)]:
        _write(array, target, gather_boxes(pieces, dealt), errors)
    errors.report(pieces.mesh, failure, lambda: _flush(array))


def _chunk_ranges(pieces: PiecesToSave, target: WriteTarget, dim: int) -> list[tuple[slice, bool]]:
    """Divide a dim of the tensor into ranges of whole chunks, each with whether a cut divides it.

    With chunks of 4 rows and a cut at row 10 of 16, they are rows 0 to 8, the divided rows 8 to 12, and rows 12 to 16.
    """
    size, stored = pieces.shape[dim], target.kept[dim]
    chunk, offset = target.chunking[stored] if target.chunking else 1, target.box[stored].start
    cuts = {box[dim].start for box in pieces.boxes.values()} - {0, size}
    starts = {cut - (cut + offset) % chunk for cut in cuts if (cut + offset) % chunk}
    edges = {cut for cut in cuts if not (cut + offset) % chunk} | starts | {start + chunk for start in starts}
    divided = {max(start, 0) for start in starts}
    inner = sorted(edge for edge in edges if 0 < edge < size)
    return [(slice(start, stop), start in divided) for start, stop in pairwise([0, *inner, size])]


def _slabs(pieces: PiecesToSave, target: WriteTarget, box: Slices) -> Iterator[Slices]:
    """Divide a box of the tensor into slabs that cut no chunk of the array."""
    shape: Sequence[int] = [rows.stop for rows in target.box]
    for slab in slabs(shape, target.chunking, pieces.local.itemsize, target.in_array(box)):
        relative = within(slab, target.box)
        yield tuple(relative[dim] for dim in target.kept)


def _write(array: Any, target: WriteTarget, parts: Iterable[tuple[Slices, np.ndarray]], errors: PendingError) -> None:
    """Encode and store boxes of the tensor, unless this rank has met an error already."""
    if errors.found:
        return
    with errors:
        for box, values in parts:
            slab = target.in_array(box)
            numbers = target.coding.encode(np.atleast_1d(values)).reshape(extent_of(slab))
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


def write_npy(file: NpyFile, pieces: PiecesToSave, failure: str) -> None:
    """Fill `file`, which has its full size already. The first rank writes the first block, which has the header."""
    blocks = range(math.ceil(file.size / BLOCK_BYTES))

    def write_own_blocks() -> list[int]:
        if pieces.coordinate not in pieces.boxes:
            return []
        own, written = pieces.boxes[pieces.coordinate], []
        with file.path.open("r+b", buffering=0) as opened:
            for block in blocks:
                boxes = _boxes_in(file, block)
                if (block > 0 or pieces.coordinate == 0) and all(overlap(box, own) == box for box in boxes):
                    for box in boxes:
                        file.write(opened, box, pieces.local[within(box, own)].numpy(force=True))
                    written.append(block)
        return written

    shared = sorted(set(blocks).difference(*on_all_ranks(pieces.mesh, failure, write_own_blocks)))
    errors = PendingError()
    ranks = len(pieces.mesh.ranks) if pieces.mesh else 1
    for first in range(0, len(shared), ranks):
        collected = gather_boxes(pieces, [_boxes_in(file, block) for block in shared[first : first + ranks]])
        if collected and not errors.found:
            with errors, file.path.open("r+b", buffering=0) as opened:
                for box, values in collected:
                    file.write(opened, box, values)
    errors.report(pieces.mesh, failure, file.flush)


def gather_boxes(pieces: PiecesToSave, wanted: list[list[Slices]]) -> list[tuple[Slices, np.ndarray]]:
    """Run one all-to-all, in which rank `i` of the mesh gets the values of the boxes `wanted[i]`."""
    mesh, boxes = pieces.mesh, wanted[pieces.coordinate] if pieces.coordinate < len(wanted) else []
    if mesh is None or not pieces.layout.splits:
        return [(box, pieces.local[box].numpy(force=True)) for box in boxes]
    device = transport_device(mesh, torch.device("cpu"))
    comm = communicator_of(mesh, mesh.axes, device)
    position = {rank: index for index, rank in enumerate(mesh.ranks)}
    peers = [position[rank] for rank in comm.ranks]

    def parts(sender: int, receiver: int) -> list[tuple[int, Slices]]:
        """Return the boxes that one rank sends to another, each with the number of the wanted box that it is in."""
        if sender not in pieces.boxes or receiver >= len(wanted):
            return []
        overlaps = (overlap(box, pieces.boxes[sender]) for box in wanted[receiver])
        return [(number, part) for number, part in enumerate(overlaps) if part is not None]

    leaving, coming = (
        [parts(pieces.coordinate, peer) for peer in peers],
        [parts(peer, pieces.coordinate) for peer in peers],
    )
    counts_sent, counts_got = (
        [sum(math.prod(extent_of(part)) for _, part in message) for message in side] for side in (leaving, coming)
    )
    sent, got = (pieces.local.new_empty(sum(counts), device=device) for counts in (counts_sent, counts_got))
    for _, part, place in _places(leaving, sent):
        place.copy_(pieces.local[within(part, pieces.boxes[pieces.coordinate])])
    Transfer([all_to_all(got, sent, counts_got, counts_sent, comm)], lambda: got).wait()

    values = [got.new_empty(extent_of(box), device="cpu") for box in boxes]
    for number, part, place in _places(coming, got):
        values[number][within(part, boxes[number])].copy_(place)
    return [(box, filled.numpy()) for box, filled in zip(boxes, values, strict=True)]


def _places(messages: Iterable[list[tuple[int, Slices]]], buffer: Tensor) -> Iterator[tuple[int, Slices, Tensor]]:
    """Yield each part of each message, with its place in the buffer that holds them one after another."""
    start = 0
    for message in messages:
        for number, part in message:
            stop = start + math.prod(extent_of(part))
            yield number, part, buffer[start:stop].view(extent_of(part))
            start = stop


def _boxes_in(file: NpyFile, block: int) -> list[Slices]:
    """Return the boxes that make up a block. No element straddles two, as the header is a multiple of 64 bytes."""
    start, stop = (min(max(n * BLOCK_BYTES, file.start), file.size) - file.start for n in (block, block + 1))
    return _boxes_between(file.shape, start // file.dtype.itemsize, stop // file.dtype.itemsize)


def _boxes_between(shape: Sequence[int], start: int, stop: int) -> list[Slices]:
    """Return the elements from `start` to `stop` in C order as boxes: part of a row, whole rows, part of a row."""
    if start >= stop:
        return []
    if not shape:
        return [()]
    width = math.prod(shape[1:])
    (first, head), (last, tail) = divmod(start, width), divmod(stop, width)

    def in_row(row: int, start: int, stop: int) -> list[Slices]:
        return [(slice(row, row + 1), *box) for box in _boxes_between(shape[1:], start, stop)]

    if first == last:
        return in_row(first, head, tail)
    before, first = (in_row(first, head, width), first + 1) if head else ([], first)
    whole = [(slice(first, last), *(slice(0, n) for n in shape[1:]))] if first < last else []
    return before + whole + in_row(last, 0, tail)
