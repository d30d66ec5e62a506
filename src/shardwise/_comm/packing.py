"""Lay the blocks of a small piece out in one buffer, rank by rank, and put those received in their places."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.exchange import Exchange, ranks_along
from shardwise._layout import MeshInfo, Shape
from shardwise._layout.route import Block, Route, offset_of
from shardwise._layout.sizes import dense_strides
from shardwise._torch.device_cache import device_cache

INDEXED_ROWS = 1024
"""Up to this many rows, packing is one `index_select`, whatever the number of ranks."""
ROWS_PER_COPY = 64
"""Or up to this many for each block, since copying a block costs as much."""


Step = Callable[[Tensor], Tensor] | None
"""From rows to rows. None if they are in order already."""


class Packing(NamedTuple):
    """Both buffers have rows of `width` elements. This rank's own blocks go along."""

    pack: Step
    unpack: Step
    exchange: Exchange
    width: int


@device_cache(maxsize=1024)
def packing_for(route: Route, mesh: MeshInfo, device: torch.device) -> Packing:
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
    return Packing(pack, unpack, exchange, width)


class _Box(NamedTuple):
    """A block's place in a contiguous piece."""

    block: Block
    stride: Shape
    offset: int

    @property
    def steps(self) -> list[int]:
        """The numbers that a row's length must divide."""
        size, run = self.block.size, self.block.run
        return [self.offset, math.prod(size[-run:]), *self.stride[:-run]]

    def rows(self, width: int) -> list[int]:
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


def _selection(rows: list[int], count: int, device: torch.device) -> Step:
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
