"""Runs a `Route`: it sends blocks of this rank's piece to peers, and builds the new piece from theirs.

Small pieces are packed into one `Exchange`, because each message costs a fixed time. Large ones travel as contiguous
runs straight from the input into the output, because for them the temporaries are the cost.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.backend import announce_post, post
from shardwise._comm.buffers import in_huge_pages
from shardwise._comm.call_log import Label, LogEntry
from shardwise._comm.exchange import Exchange, ranks_along
from shardwise._comm.groups import Communicator, communicator_of
from shardwise._comm.transfer import Transfer, finished
from shardwise._layout import MeshInfo, Shape
from shardwise._layout.route import Block, Route, offset_of
from shardwise._layout.sizes import dense_strides
from shardwise._torch.device_cache import device_cache

PACKED_BYTES = 1 << 19
"""Pieces up to this size are packed."""
RUN_BYTES = 1 << 17
"""A contiguous run of at least this many bytes is worth a message of its own."""
DEVICE_RUNS = 128
"""A run must be this many times longer on a GPU, which copies 16 MiB while Python posts one message."""
INDEXED_ROWS = 1024
"""Up to this many rows, packing is one `index_select`, whatever the number of ranks."""
ROWS_PER_COPY = 64
"""`index_select` is also used for up to this many rows for each block, since copying a block costs as much."""

_RowStep = Callable[[Tensor], Tensor] | None
"""A step reorders the rows of a buffer. It is None if they are in order already."""


def start_reshard(x: Tensor, route: Route, mesh: MeshInfo, shape: Shape, snapshot: bool, label: Label) -> Transfer:
    """Start moving `x`. The result has `shape`, and is new. With `snapshot`, `x` may be overwritten at once."""
    if not route.axes:
        result = x.new_empty(shape)
        _copy(route.kept, x.reshape(route.source_shape), result.view(route.target_shape))
        return finished(result)
    # Both tests read only what all ranks know, so all choose alike.
    is_small = route.largest * x.itemsize <= PACKED_BYTES
    if is_small or not (comm := communicator_of(mesh, route.axes, x.device)).pairwise:
        return _packed(x, route, mesh, shape, snapshot, label)
    sent, got = [
        {rank: sum([math.prod(block.size) for block in blocks]) for rank, blocks in side.items()}
        for side in (route.sent, route.received)
    ]
    entry = announce_post(comm, x, sent, got, label)
    return _pairwise(x.reshape(route.source_shape), route, comm, entry, shape, snapshot)


def _box(x: Tensor, corner: Shape, size: Shape) -> Tensor:
    stride = x.stride()
    return x.as_strided(size, stride, x.storage_offset() + offset_of(corner, stride))


def _copy(blocks: list[Block], source: Tensor, target: Tensor) -> None:
    for block in blocks:
        _box(target, block.target, block.size).copy_(_box(source, block.source, block.size))


def _packed(x: Tensor, route: Route, mesh: MeshInfo, shape: Shape, snapshot: bool, label: Label) -> Transfer:
    """Send all blocks in one all-to-all."""
    pack, unpack, exchange, width = packing_for(route, mesh, x.device)
    rows = x.reshape(-1, width)
    transfer = exchange.start(pack(rows.contiguous()) if pack else rows, label, snapshot and not pack)
    return transfer.then(lambda got: (unpack(got) if unpack else got).view(shape))


def _pairwise(x: Tensor, route: Route, comm: Communicator, entry: LogEntry, shape: Shape, snapshot: bool) -> Transfer:
    """Send each block in messages of its own, with no copy where it consists of long contiguous runs."""
    incoming = [(peer, block) for peer, blocks in route.received.items() for block in blocks]
    direct = all(_in_runs(block, x) or _fills(block, route.target_shape) for _, block in incoming)
    # If blocks must be staged, the result is made only once the outgoing ones are freed, to bound the peak.
    result = _large(x, shape) if direct else None
    if result is None:
        destinations = [_large(x, block.size) for _, block in incoming]
    else:
        destinations = [_box(result.view(route.target_shape), block.target, block.size) for _, block in incoming]

    calls: list[tuple[Any, Tensor, int]] = [
        (dist.irecv, run, peer)
        for (peer, block), box in zip(incoming, destinations, strict=True)
        for run in _runs(box, block)
    ]
    leaving: dict[tuple[Shape, Shape], Tensor] = {}  # a gather sends one block to every peer
    for peer, blocks in route.sent.items():
        for block in blocks:
            box = leaving.get((block.source, block.size))
            if box is None:
                box = _box(x, block.source, block.size)
                if snapshot or not all(run.is_contiguous() for run in _runs(box, block)):
                    box = box.clone(memory_format=torch.contiguous_format)
                leaving[block.source, block.size] = box
            calls += [(dist.isend, run, peer) for run in _runs(box, block)]

    if result is not None:

        def release() -> Tensor:
            leaving.clear()
            return result

        transfer = post(calls, comm, entry, release)
        _copy(route.kept, x, result.view(route.target_shape))
        return transfer
    kept = [_box(x, block.source, block.size) for block in route.kept]
    boxes = [*(box.clone() if snapshot else box for box in kept), *destinations]
    blocks, like = [*route.kept, *(block for _, block in incoming)], x.new_empty(0)

    def join_blocks() -> Tensor:
        leaving.clear()
        joined = _large(like, shape)
        for block in reversed(blocks):
            _box(joined.view(route.target_shape), block.target, block.size).copy_(boxes.pop())
        return joined

    return post(calls, comm, entry, join_blocks)


def _large(like: Tensor, shape: Shape) -> Tensor:
    return in_huge_pages(like.new_empty(shape))


def _in_runs(block: Block, like: Tensor) -> bool:
    """Whether the block's contiguous runs are long enough to be sent one by one."""
    return math.prod(block.size[-block.run :]) * like.itemsize >= RUN_BYTES * (1 if like.is_cpu else DEVICE_RUNS)


def _fills(block: Block, shape: Shape) -> bool:
    """Whether the block is one contiguous run in a piece of this shape."""
    first = next((dim for dim, n in enumerate(block.size) if n > 1), len(shape))
    return block.size[first + 1 :] == shape[first + 1 :]


def _runs(box: Tensor, block: Block) -> list[Tensor]:
    """Return the messages that carry a block. The sender and the receiver cut it alike."""
    if not _in_runs(block, box):
        return [box]
    return [box[index] for index in product(*map(range, block.size[: -block.run]))]


class _Packing(NamedTuple):
    """How to lay the blocks of a piece out in one buffer, rank by rank, and put the received ones in their places.

    Both buffers have rows of `width` elements. The blocks that this rank keeps go through them too.
    """

    pack: _RowStep
    unpack: _RowStep
    exchange: Exchange
    width: int


@device_cache(maxsize=1024)
def packing_for(route: Route, mesh: MeshInfo, device: torch.device) -> _Packing:
    """Plan the packing of a route, with the widest rows that divide all of its blocks."""
    own, ranks = mesh.rank_at(mesh.coordinate), ranks_along(mesh, route.axes)
    sent, got = ([route.kept if r == own else by_rank[r] for r in ranks] for by_rank in (route.sent, route.received))
    old, new = dense_strides(route.source_shape), dense_strides(route.target_shape)
    outgoing = [_Box(b, old, offset_of(b.source, old)) for blocks in sent for b in blocks]
    incoming = [_Box(b, new, offset_of(b.target, new)) for blocks in got for b in blocks]
    sizes = math.prod(route.source_shape), math.prod(route.target_shape)
    width = math.gcd(*sizes, *(n for box in (*outgoing, *incoming) for n in box.steps)) or 1
    counts_sent, counts_got = (
        [sum(math.prod(b.size) for b in blocks) // width for blocks in side] for side in (sent, got)
    )

    if max(sum(counts_sent), sum(counts_got)) <= max(INDEXED_ROWS, ROWS_PER_COPY * len(outgoing)):
        leaving, arriving = ([row for box in boxes for row in box.rows(width)] for boxes in (outgoing, incoming))
        places = sorted(range(len(arriving)), key=arriving.__getitem__)
        pack, unpack = _selection(leaving, sizes[0] // width, device), _selection(places, len(places), device)
    else:
        pack, unpack = partial(_pack, outgoing, (sum(counts_sent), width)), partial(_unpack, incoming)
    exchange = Exchange(mesh, route.axes, dict(enumerate(counts_sent)), dict(enumerate(counts_got)))
    return _Packing(pack, unpack, exchange, width)


class _Box(NamedTuple):
    """A block's place in a contiguous piece."""

    block: Block
    stride: Shape
    offset: int

    @property
    def steps(self) -> list[int]:
        """The offset, run length and strides of the block, all of which the width of a row must divide."""
        size, run = self.block.size, self.block.run
        return [self.offset, math.prod(size[-run:]), *self.stride[:-run]]

    def rows(self, width: int) -> list[int]:
        """Return the numbers of the block's rows, when the piece is viewed as rows of `width` elements."""
        size, run = self.block.size, self.block.run
        rows = [self.offset // width]
        for count, stride in zip(
            (*size[:-run], math.prod(size[-run:]) // width), (*self.stride[:-run], width), strict=True
        ):
            offsets = [i * stride // width for i in range(count)]
            rows = [row + offset for row in rows for offset in offsets]
        return rows

    def of(self, piece: Tensor) -> Tensor:
        return piece.as_strided(self.block.size, self.stride, piece.storage_offset() + self.offset)


def _selection(rows: list[int], count: int, device: torch.device) -> _RowStep:
    if rows == list(range(count)):
        return None
    return partial(torch.index_select, dim=0, index=torch.tensor(rows, dtype=torch.int64, device=device))


def _slots(buffer: Tensor, boxes: list[_Box]) -> list[Tensor]:
    parts = buffer.view(-1).split([math.prod(box.block.size) for box in boxes]) if boxes else ()
    return [part.view(box.block.size) for part, box in zip(parts, boxes, strict=True)]


def _pack(boxes: list[_Box], shape: Shape, x: Tensor) -> Tensor:
    buffer = x.new_empty(shape)
    for slot, box in zip(_slots(buffer, boxes), boxes, strict=True):
        slot.copy_(box.of(x))
    return buffer


def _unpack(boxes: list[_Box], buffer: Tensor) -> Tensor:
    piece = torch.empty_like(buffer)
    for slot, box in zip(_slots(buffer, boxes), boxes, strict=True):
        box.of(piece).copy_(slot)
    return piece
