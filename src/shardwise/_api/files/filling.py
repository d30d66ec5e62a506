"""Writing the ranks' pieces into an array that exists: all at once, in turns, or through one rank."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shardwise._api.batches import gather
from shardwise._api.dims import from_piece
from shardwise._api.files.pieces import Pieces
from shardwise._api.files.slabs import DeferredError, slabs, together
from shardwise._api.files.targets import Target, writer_for
from shardwise._sharding.held import Box
from shardwise._sharding.sizes import cuts_of


def fill(pieces: Pieces, array: Any, holders: dict[int, Target], failure: str) -> None:
    """`holders` are the targets of the ranks that have the array, by their position in the mesh."""
    holder, first = next(iter(holders.items()))
    at_once = _cut_between_chunks(pieces, first)
    # Turns are not enough between machines: each may hold a stale copy of a page or chunk that they share.
    far_apart = first.stored_in and not at_once and len({found.host for found in holders.values()}) > 1
    if pieces.mesh and len(pieces.mesh.ranks) > 1 and (len(holders) == 1 or first.one_writer or far_apart):
        _through_one_rank(pieces, array if pieces.coordinate == holder else None, holder, first, failure)
        return

    def own_part(turn: int) -> None:
        if turn == pieces.coordinate and turn in pieces.boxes:
            for slab, place in _slabs(first, pieces.local.itemsize, pieces.boxes[turn]):
                _write(array, slab, pieces.local[place])
            _flush(array)

    for turn in [pieces.coordinate] if at_once else pieces.boxes:
        together(pieces.mesh, failure, lambda turn=turn: own_part(turn))  # type: ignore[misc]


def _kept(target: Target) -> list[int]:
    """The array's dim for each of the tensor's."""
    return [dim for dim in range(len(target.box)) if dim not in target.dropped]


def _slabs(target: Target, itemsize: int, box: Box) -> Iterator[tuple[Box, Box]]:
    """A box of the tensor in parts: each as it lies in the array, and in the box."""
    stored, kept = list(target.box), _kept(target)
    for dim, rows in zip(kept, box, strict=True):
        stored[dim] = slice(stored[dim].start + rows.start, stored[dim].start + rows.stop)
    for slab, place in slabs([rows.stop for rows in target.box], target.unit, itemsize, tuple(stored)):
        yield slab, tuple(place[dim] for dim in kept)


def _cut_between_chunks(pieces: Pieces, target: Target) -> bool:
    """Whether no two ranks write to one stored chunk."""
    unit, kept = target.unit, _kept(target)
    return unit is not None and all(
        (target.box[kept[split.dim]].start + cut) % unit[kept[split.dim]] == 0
        for split in (pieces.layout.splits if pieces.mesh else ())
        for cut in cuts_of(split.sizes)[1:-1]
    )


def _through_one_rank(pieces: Pieces, array: Any, holder: int, target: Target, failure: str) -> None:
    x = from_piece(pieces.local, pieces.shape, pieces.layout)
    errors = DeferredError()
    for slab, place in _slabs(target, x.itemsize, tuple(slice(0, n) for n in pieces.shape)):
        values = gather(x[place], dst=holder) if pieces.layout.splits else x[place]
        if array is not None and not errors.found:
            with errors:
                _write(array, slab, values)
    errors.report(pieces.mesh, failure, lambda: _flush(array))


def _write(array: Any, slab: Box, values: Tensor) -> None:
    values = values.reshape([rows.stop - rows.start for rows in slab])
    writer_for(array)[slab] = values if isinstance(array, Tensor) else values.numpy(force=True)


def _flush(array: Any) -> None:
    if hasattr(array, "flush"):
        array.flush()
