"""This module sends windows of a split tensor whole to one rank each, and adds their results back in place.

Sliding-window inference uses it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._collectives.rows import send_rows
from shardwise._layout import Layout, Shape
from shardwise._torch.dispatcher import DisableAutocast

Box = tuple[slice, ...]
"""A box is a range along each dim, with both bounds given."""
_LABEL = "windows", ""


class WindowExchange:
    """This plans one round, in which the i-th rank along the split axes takes the windows `taken[i]`.

    `layout` gives each rank one range of each dim, and a window has one row of dim 0.
    """

    def __init__(self, shape: Shape, layout: Layout, taken: Sequence[Sequence[Box]]) -> None:
        self.mesh, self.axes = layout.mesh, tuple(sorted(layout.split_axes))
        here, pieces = self.mesh.index(self.axes), [box_of(shape, layout, at) for at in self.mesh.along(self.axes)]
        self.in_piece = [[part for window in windows if (part := overlap(pieces[here], window))] for windows in taken]
        """For each rank, these are the boxes of this rank's piece that lie in that rank's windows."""
        self.in_batch = [
            [(slice(i, i + 1), *part[1:]) for i, window in enumerate(taken[here]) if (part := overlap(window, piece))]
            for piece in pieces
        ]
        """For each rank, these are the boxes of this rank's batch of windows that lie in that rank's piece."""

    def fetch(self, piece: Tensor, batch: Tensor) -> None:
        """Fill this rank's `batch` of windows from all ranks' pieces."""
        for box, values in self._exchanged(piece, self.in_piece, self.in_batch):
            batch[box] = values

    def add(self, batch: Tensor, piece: Tensor) -> None:
        """Add all ranks' batches of windows to the pieces that they overlap."""
        for box, values in self._exchanged(batch, self.in_batch, self.in_piece):
            piece[box] += values

    def _exchanged(self, x: Tensor, sent: list[list[Box]], got: list[list[Box]]) -> list[tuple[Box, Tensor]]:
        counts = ([sum(math.prod(_shape_of(box)) for box in boxes) for boxes in side] for side in (sent, got))
        with DisableAutocast():
            flat = torch.cat([x.new_empty(0), *(x[box].flatten() for boxes in sent for box in boxes)])
        flat = send_rows(flat, self.mesh, self.axes, next(counts), next(counts), label=_LABEL)
        arrived = [box for boxes in got for box in boxes]
        parts = flat.split_with_sizes([math.prod(_shape_of(box)) for box in arrived])
        return [(box, part.view(_shape_of(box))) for box, part in zip(arrived, parts, strict=True)]


def box_of(shape: Shape, layout: Layout, at: Sequence[int] | None = None) -> Box:
    """Return the box of the piece of the rank at the coordinate `at`, by default this rank."""
    splits = [layout.plain_split(dim) for dim in range(len(shape))]
    return tuple(
        s.rows(layout.mesh.index(s.axes, at)) if s else slice(0, n) for s, n in zip(splits, shape, strict=True)
    )


def overlap(box: Box, other: Box) -> Box:
    """Return the part of `box` that lies in `other`, counted from the corner of `box`, or () if there is none."""
    pairs = zip(box, other, strict=True)
    part = tuple(slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start) for a, b in pairs)
    return part if all(rows.start < rows.stop for rows in part) else ()


def _shape_of(box: Box) -> Shape:
    return tuple(rows.stop - rows.start for rows in box)
