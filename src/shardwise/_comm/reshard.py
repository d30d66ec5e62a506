"""Running a route: blocks of a piece go to peers, and blocks from peers make the new piece.

Small pieces are packed into one `Exchange`, because each message costs a fixed time. Large ones travel as
contiguous runs straight from the input into the output, because there the temporaries are the cost.
"""

import math
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.backend import announce_post, post
from shardwise._comm.buffers import in_huge_pages
from shardwise._comm.call_log import Entry, Label
from shardwise._comm.groups import Communicator, communicator_of
from shardwise._comm.packing import packing_for
from shardwise._comm.transfer import Transfer, finished
from shardwise._layout import MeshInfo, Shape
from shardwise._layout.route import Block, Route, offset_of

PACKED_BYTES = 1 << 19
"""Pieces up to this size are packed."""
RUN_BYTES = 1 << 17
"""The shortest run that is worth a message of its own."""
DEVICE_RUNS = 128
"""So many times longer on a GPU, which stages 16 MiB in about the time that Python takes to post a message."""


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
    pack, unpack, exchange, width = packing_for(route, mesh, x.device)
    rows = x.reshape(-1, width)
    transfer = exchange.start(pack(rows.contiguous()) if pack else rows, label, snapshot and not pack)
    return transfer.then(lambda got: (unpack(got) if unpack else got).view(shape))


def _pairwise(x: Tensor, route: Route, comm: Communicator, entry: Entry, shape: Shape, snapshot: bool) -> Transfer:
    incoming = [(peer, block) for peer, blocks in route.received.items() for block in blocks]
    direct = all(_in_runs(block, x) or _fills(block, route.target_shape) for _, block in incoming)
    # If blocks must be staged, the result is made only once the outgoing ones are freed, to bound the peak.
    result = _large(x, shape) if direct else None
    if result is None:
        landing = [_large(x, block.size) for _, block in incoming]
    else:
        landing = [_box(result.view(route.target_shape), block.target, block.size) for _, block in incoming]

    calls: list[tuple[Any, Tensor, int]] = [
        (dist.irecv, run, peer)
        for (peer, block), box in zip(incoming, landing, strict=True)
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
    boxes = [*(box.clone() if snapshot else box for box in kept), *landing]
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
    return math.prod(block.size[-block.run :]) * like.itemsize >= RUN_BYTES * (1 if like.is_cpu else DEVICE_RUNS)


def _fills(block: Block, shape: Shape) -> bool:
    """Whether the block is one contiguous run in a piece of this shape."""
    first = next((dim for dim, n in enumerate(block.size) if n > 1), len(shape))
    return block.size[first + 1 :] == shape[first + 1 :]


def _runs(box: Tensor, block: Block) -> list[Tensor]:
    """The messages that carry a block. Sender and receiver cut it alike."""
    if not _in_runs(block, box):
        return [box]
    return [box[index] for index in product(*map(range, block.size[: -block.run]))]
