"""Which rows of the whole tensor a rank's piece holds."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise._layout.formulas import cut_of
from shardwise._layout.layout import Layout

Slices = tuple[slice, ...]
"""A box of a tensor, as an index with a slice for each dim."""


class HeldRange(NamedTuple):
    """The `length` rows from `start` on that a rank holds, of a factor of a dim that has `total` rows."""

    start: int
    length: int
    total: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.length)


def factors_held(layout: Layout, dim: int, size: int, at: Sequence[int] | None = None) -> list[HeldRange]:
    """What the rank at coordinate `at`, by default this rank, holds of each factor of `dim`, outermost first."""
    factors = []
    for split in layout.on(dim):
        index = layout.mesh.index(split.axes, at)
        factors += [
            HeldRange(0, split.outer, split.outer),
            HeldRange(cut_of(split.sizes, index), split.sizes[index], split.total),
        ]
    return factors or [HeldRange(0, size, size)]


def runs_held(layout: Layout, dim: int, size: int) -> dict[int, slice]:
    """This rank's runs of consecutive rows: where each starts in the whole tensor, and its place in the piece."""
    *outer, last = factors_held(layout, dim, size)
    blocks = [0]
    for start, length, total in outer:
        blocks = [block * total + row for block in blocks for row in range(start, start + length)]
    start, length, total = last
    return {block * total + start: slice(i * length, (i + 1) * length) for i, block in enumerate(blocks) if length}


def box_held(layout: Layout, shape: Sequence[int], at: Sequence[int] | None = None) -> Slices:
    """The box that the rank at coordinate `at` holds. The layout must give each rank one range of each dim."""
    box = [slice(0, n) for n in shape]
    for split in layout.splits:
        box[split.dim] = split.rows(layout.mesh.index(split.axes, at))
    return tuple(box)
