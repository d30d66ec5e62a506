"""Which indices of a whole dim a rank holds, as a *place*: a slice, or a vector where its rows are not one range.

Sizes must be plain ints, so a graph calls these functions at run time only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._layout import Layout
from shardwise._layout.held import factors_held

Place = slice | Tensor
"""Some indices of a whole dim, in rising order. A tensor of them is on the CPU."""


def place_of(layout: Layout, dim: int, size: int, at: Sequence[int] | None = None) -> Place:
    """Return the part of `dim` that the rank at coordinate `at` holds. By default that is this rank."""
    if not layout.on(dim):
        return slice(0, size)
    if split := layout.plain_split(dim):
        return split.rows(layout.mesh.index(split.axes, at))
    found = torch.zeros(1, dtype=torch.int64, device="cpu")
    for factor in factors_held(layout, dim, size, at):
        found = (found[:, None] * factor.total + indices_of(factor.rows)).flatten()
    return found


def indices_of(place: Place, device: torch.device | str = "cpu") -> Tensor:
    """Return `place` as a vector on `device`, without a blocking copy, which would wait for all queued work."""
    if isinstance(place, slice):
        return torch.arange(place.start, place.stop, device=device)
    return place.to(device, non_blocking=True)


def length_of(place: Place) -> int:
    return place.stop - place.start if isinstance(place, slice) else len(place)


def within(place: Place, part: slice) -> Place:
    """Return the indices at the positions `part` of `place`."""
    return slice(place.start + part.start, place.start + part.stop) if isinstance(place, slice) else place[part]
