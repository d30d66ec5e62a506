"""Writing the ranks' pieces into one file, so that no page of it has two writers.

Linux's NFS client sends a cached page back whole, and so undoes what another machine has written to the rest of that
page. Locks would prevent it, but some cluster file systems are mounted without them. So the file is cut into aligned
blocks, and each block is written by one rank. A block that lies within one piece is written from there. The others are
dealt out in rounds, in which every rank collects one block from the ranks that hold its parts.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.backend import all_to_all
from shardwise._comm.groups import communicator_of, transport_device
from shardwise._comm.transfer import Transfer
from shardwise._io.files.npy import NpyFile, extent_of
from shardwise._io.files.pieces import Pieces
from shardwise._io.files.slabs import DeferredError, together
from shardwise._layout.held import Slices

BLOCK_BYTES = 1 << 20
"""A multiple of the page sizes in use, which go up to 64 KiB."""


def write_pieces(file: NpyFile, pieces: Pieces, failure: str) -> None:
    """Fill `file`, which has its full size already. The first block, with the header's room, is the first rank's."""
    blocks = range(math.ceil(file.size / BLOCK_BYTES))

    def write_own_blocks() -> list[int]:
        if pieces.coordinate not in pieces.boxes:
            return []
        own, written = pieces.boxes[pieces.coordinate], []
        with file.path.open("r+b", buffering=0) as opened:
            for block in blocks:
                boxes = _boxes_in(file, block)
                if (block > 0 or pieces.coordinate == 0) and all(_overlap(box, own) == box for box in boxes):
                    for box in boxes:
                        file.write(opened, box, pieces.local[within(box, own)].numpy(force=True))
                    written.append(block)
        return written

    shared = sorted(set(blocks).difference(*together(pieces.mesh, failure, write_own_blocks)))
    errors = DeferredError()
    ranks = len(pieces.mesh.ranks) if pieces.mesh else 1
    for first in range(0, len(shared), ranks):
        collected = collect(pieces, [_boxes_in(file, block) for block in shared[first : first + ranks]])
        if collected and not errors.found:
            with errors, file.path.open("r+b", buffering=0) as opened:
                for box, values in collected:
                    file.write(opened, box, values)
    errors.report(pieces.mesh, failure, file.flush)


def collect(pieces: Pieces, wanted: list[list[Slices]]) -> list[tuple[Slices, np.ndarray]]:
    """One round: the mesh's rank `i` gets the values of the boxes `wanted[i]`."""
    mesh, boxes = pieces.mesh, wanted[pieces.coordinate] if pieces.coordinate < len(wanted) else []
    if mesh is None or not pieces.layout.splits:
        return [(box, pieces.local[box].numpy(force=True)) for box in boxes]
    device = transport_device(mesh, torch.device("cpu"))
    comm = communicator_of(mesh, mesh.axes, device)
    position = {rank: index for index, rank in enumerate(mesh.ranks)}
    peers = [position[rank] for rank in comm.ranks]

    def parts(sender: int, receiver: int) -> list[tuple[int, Slices]]:
        """What one rank sends to another, each with the number of the wanted box that it belongs to."""
        if sender not in pieces.boxes or receiver >= len(wanted):
            return []
        overlaps = (_overlap(box, pieces.boxes[sender]) for box in wanted[receiver])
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
    """Each part of each message, with its place in the buffer that holds them one after another."""
    start = 0
    for message in messages:
        for number, part in message:
            stop = start + math.prod(extent_of(part))
            yield number, part, buffer[start:stop].view(extent_of(part))
            start = stop


def _boxes_in(file: NpyFile, block: int) -> list[Slices]:
    """No element straddles two blocks, since the header is padded to a multiple of 64 bytes."""
    start, stop = (min(max(n * BLOCK_BYTES, file.start), file.size) - file.start for n in (block, block + 1))
    return _boxes_between(file.shape, start // file.dtype.itemsize, stop // file.dtype.itemsize)


def _boxes_between(shape: Sequence[int], start: int, stop: int) -> list[Slices]:
    """The elements from `start` to `stop` in C order, as contiguous boxes: part of a row, whole rows, part of a row."""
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


def _overlap(a: Slices, b: Slices) -> Slices | None:
    box = tuple(slice(max(i.start, j.start), min(i.stop, j.stop)) for i, j in zip(a, b, strict=True))
    return box if all(rows.start < rows.stop for rows in box) else None


def within(box: Slices, outer: Slices) -> Slices:
    """The same elements, counted from the start of `outer`."""
    return tuple(slice(i.start - j.start, i.stop - j.start) for i, j in zip(box, outer, strict=True))
