"""Pieces that go round a ring of ranks, so that each rank sees them all and holds two at a time. Plain ints only."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._collectives.send_plan import start_shift
from shardwise._comm.transfer import Transfer
from shardwise._layout import Layout
from shardwise._layout.held import factors_held

Place = slice | Tensor
"""Some indices of a whole dim, in rising order. A tensor of them is on the CPU."""


def place_of(layout: Layout, dim: int, size: int, at: Sequence[int] | None = None) -> Place:
    """The part of `dim` that the rank at coordinate `at` holds, by default this rank."""
    if not layout.on(dim):
        return slice(0, size)
    if split := layout.plain_split(dim):
        return split.rows(layout.mesh.index(split.axes, at))
    found = torch.zeros(1, dtype=torch.int64, device="cpu")
    for factor in factors_held(layout, dim, size, at):
        found = (found[:, None] * factor.total + indices_of(factor.rows)).flatten()
    return found


def indices_of(place: Place, device: torch.device | str = "cpu") -> Tensor:
    """Made without a blocking copy, which would wait for all the work queued on the device."""
    if isinstance(place, slice):
        return torch.arange(place.start, place.stop, device=device)
    return place.to(device, non_blocking=True)


def length_of(place: Place) -> int:
    return place.stop - place.start if isinstance(place, slice) else len(place)


def within(place: Place, part: slice) -> Place:
    return slice(place.start + part.start, place.start + part.stop) if isinstance(place, slice) else place[part]


class Ring(NamedTuple):
    """The ranks along `axes`, whose pieces differ in their rows only. Rows are the last dim but one."""

    axes: tuple[int, ...]
    layout: Layout
    dim: int
    """The rows' dim in `layout`."""
    size: int
    """How many rows the whole has."""

    def places(self) -> list[Place]:
        """The rows of each visitor in turn. The first is this rank's own piece."""
        mesh = self.layout.mesh
        members, here = list(mesh.along(self.axes)), mesh.index(self.axes)
        return [place_of(self.layout, self.dim, self.size, members[here - step]) for step in range(len(members))]

    def visits(self, *pieces: Tensor) -> Iterator[tuple[Place, Sequence[Tensor]]]:
        """Each rank's `pieces`, with their place. The next ones travel while the caller works."""
        places, widths = self.places(), [piece.shape[-1] for piece in pieces]
        if len(places) == 1:
            yield places[0], pieces
            return
        block = torch.cat(pieces, -1)
        for place, following in pairwise(places):
            coming = self._shifted(block, 1, length_of(following))
            yield place, block.split(widths, -1)
            block = coming.wait()
        yield places[-1], block.split(widths, -1)

    def sums(self, terms: Iterable[Tensor]) -> Tensor:
        """Given a term for each visitor's rows in turn, the sum of all ranks' terms for this rank's rows."""
        rest = iter(terms)
        total, coming = next(rest), None
        for step, term in enumerate(rest, 1):
            if coming is not None:
                total += coming.wait()
            coming = self._shifted(term, -step, total.shape[-2])
        return total if coming is None else total.add_(coming.wait())

    def _shifted(self, x: Tensor, steps: int, rows: int) -> Transfer:
        return start_shift(x, self.layout.mesh, self.axes, steps, rows, snapshot=True, purpose="ring")
