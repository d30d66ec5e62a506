"""Which scores are seen. A pattern turns a call's extra tensors into a schedule, and into each tile's bias.

A mask that is a matrix is analysed once. Later calls check that its values are still the same, and reuse the result.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shardwise._collectives.move import move
from shardwise._collectives.send_plan import all_gather_rows
from shardwise._comm.observers import is_pretended
from shardwise._layout import Layout, MeshInfo, Shape, StaticLayout
from shardwise._ops.attention.balance import Assignment
from shardwise._ops.attention.blocks import FULL, Chosen, Run, States, readers, states_of
from shardwise._ops.attention.team import Schedule, Team
from shardwise._ops.ring import Place, length_of, place_of
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes

SWAMPING = -1e3
"""Below this, a row's bias rounds away so much of its log-sum-exp that blocks cannot be merged by it."""
NEGLIGIBLE = -1e6
"""Beside a key with a bias of 0, one with a lower bias has no weight. CUDA's kernels may overflow on it."""

ByIndex = Callable[[list[Tensor]], Tensor]
"""From a tile's indices in the whole matrix, dim by dim."""


class Computed(Protocol):
    """A mask that is computed tile by tile. A tile has a place in each dim of the whole matrix of scores."""

    @property
    def dtype(self) -> torch.dtype: ...

    def shape_at(self, places: Sequence[Place]) -> list[int]: ...

    def at(self, places: Sequence[Place]) -> Tensor:
        """The tile's mask, to be read only."""


class Masking(NamedTuple):
    """What a pattern comes to for one call on this rank."""

    schedule: Schedule
    masks: Sequence[Tensor] = ()
    """The mask's rows for this rank's own queries, and for those that it borrows. One row stands for all."""
    swamps: bool = False
    """Whether some row may see only keys whose bias is below `SWAMPING`."""
    seen: ByIndex | None = None
    modify: Callable[[Tensor, list[Tensor], Sequence[Tensor]], Tensor] | None = None
    """From scores, their indices and the call's extra tensors, to new scores."""
    irregular: bool = False
    """Whether the tiles' shapes depend on values."""
    computed: Computed | None = None
    """Takes the place of `masks`."""


class Pattern(Protocol):
    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        """All ranks call this together. With `movable`, a rank may work on another's queries."""


class Unmasked(NamedTuple):
    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        return Masking(team.dense(causal, False, movable))


class Opened(NamedTuple):
    """A pattern that has been opened already. If it has masks, those are its extras, so that autograd saves them."""

    masking: Masking
    has_masks: bool

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        return self.masking._replace(masks=extras) if self.has_masks else self.masking


class MaskInPlace(NamedTuple):
    """The one extra is a mask that lies like the queries, with all the columns that the team has."""

    is_padding: bool
    """Whether it is constant, and has one row for all queries."""

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        (mask,) = extras
        if not (self.is_padding and team.same_batch and can_look_at(mask, team)):
            return Masking(team.dense(causal, True, False), extras, _swamps(mask, causal))
        with disable_current_modes():
            row, swamps = _classified(team, mask, [slice(0, 1)], causal), _swamps(mask, causal)

        def states(chosen: Chosen) -> States:
            return np.minimum(row, team.grid.causal(chosen) if causal else team.grid.filled(FULL, chosen))

        schedule = team.remembered((row.tobytes(), causal, movable), lambda: team.schedule_for(states, movable))
        return Masking(schedule, [mask, mask], swamps, irregular=True)


class Matrix(NamedTuple):
    """The one extra is a piece of a mask with a row for each query. It moves only when it is first seen."""

    lying: StaticLayout
    wanted: StaticLayout
    """The layout of a `MaskInPlace`."""
    dtype: torch.dtype
    """What autocast makes of it."""

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        (piece,) = extras
        if not can_look_at(piece, team):
            rows = move(piece, *self._layouts(team)).to(self.dtype)
            if rows.untyped_storage().nbytes() > rows.nbytes:  # a view would keep the whole mask until backward
                rows = rows.clone()
            return Masking(team.dense(causal, True, False), [rows], _swamps(rows, causal))
        with disable_current_modes(), torch.inference_mode(False):
            known = _ANALYSES.get(piece.untyped_storage(), {}).get((self, team, causal, movable))
            if _still_holds(known, piece, team.mesh, self.axes(team)) and known:
                return known.masking
            del known
            return self.analysed(team, piece, causal, movable)

    def analysed(self, team: Team, piece: Tensor, causal: bool, movable: bool) -> Masking:
        """All ranks along `axes` make a new analysis together."""
        known = _ANALYSES.setdefault(piece.untyped_storage(), {})
        if len(known) > 1:
            known.clear()
        number = next_analysis(team.mesh, self.axes(team))
        copy = piece.detach().clone(memory_format=torch.contiguous_format)
        masking = _analysed(team, move(copy, *self._layouts(team)).to(self.dtype), causal, movable)
        known[self, team, causal, movable] = _Analysis(number, copy, masking)
        return masking

    def axes(self, team: Team) -> tuple[int, ...]:
        """The mesh axes along which ranks must agree on whether to analyse the mask again."""
        _, lying, wanted = self._layouts(team)
        return team.axes if lying.matches(wanted) else tuple(sorted({*team.axes, *lying.split_axes}))

    def places(self, team: Team) -> list[Place]:
        """Where this rank's piece is in the whole mask."""
        shape, lying, _ = self._layouts(team)
        return [place_of(lying, dim, size) for dim, size in enumerate(shape)]

    def _layouts(self, team: Team) -> tuple[Shape, Layout, Layout]:
        """The mask's shape, where it lies, and where it is wanted."""
        rest = iter(team.pattern_numbers)
        shape = tuple(next(rest) for _ in team.shape)
        return shape, self.lying.unflatten(team.mesh, rest), self.wanted.unflatten(team.mesh, rest)


@dataclass
class _Analysis:
    number: int
    """The same on the ranks that made it together."""
    piece: Tensor
    masking: Masking


_ANALYSES: WeakKeyDictionary[UntypedStorage, dict[Hashable, _Analysis]] = WeakKeyDictionary()
"""Each lasts as long as the mask's memory."""
_ANALYSED: Counter[tuple[MeshInfo, tuple[int, ...]]] = Counter()


def can_look_at(x: Tensor, team: Team) -> bool:
    """Not in `shardwise.plan`, and not while a CUDA graph is captured, which allows no wait for the device."""
    return team.is_large and not is_pretended() and not is_capturing(x.device)


def _still_holds(analysis: _Analysis | None, piece: Tensor, mesh: MeshInfo, axes: tuple[int, ...]) -> bool:
    """On all ranks. No version counter would tell: compiled graphs and NumPy write to memory without one."""
    same = analysis is not None and torch.equal(*_as_words(analysis.piece, piece))
    return len(numbers_of_all(analysis.number if analysis and same else 0, piece.device, mesh, axes)) == 1 and same


def next_analysis(mesh: MeshInfo, axes: tuple[int, ...]) -> int:
    """The number, from 1 on, of an analysis that the ranks along `axes` are about to make."""
    _ANALYSED[mesh, axes] += 1
    return _ANALYSED[mesh, axes]


def numbers_of_all(number: int, device: torch.device, mesh: MeshInfo, axes: tuple[int, ...]) -> set[int]:
    """The numbers that the ranks along `axes` pass."""
    if mesh.count(axes) == 1:
        return {number}
    own = torch.full((1, 1), number, dtype=torch.int64, device=device)
    return set(all_gather_rows(own, [1] * mesh.count(axes), mesh, axes, "mask").flatten().tolist())


def _as_words(copy: Tensor, piece: Tensor) -> tuple[Tensor, Tensor]:
    """Booleans are compared eight at a time where they can be."""
    steps = piece.storage_offset(), piece.shape[-1], *piece.stride()[:-1]
    if piece.dtype is not copy.dtype:
        return copy, copy.new_empty(0)
    if piece.itemsize == 1 and piece.numel() and piece.stride(-1) == 1 and not any(step % 8 for step in steps):
        return copy.view(torch.int64), piece.view(torch.int64)
    return copy, piece


def own_run(team: Team) -> Run | None:
    """All of this rank's queries, if it has any."""
    return next(iter(team.grid.queries.runs(np.flatnonzero(team.grid.queries.owner == team.here))), None)


def shared_out(
    team: Team, states_in: Callable[[Run], States], device: torch.device, movable: bool
) -> tuple[Assignment, Callable[[Run], States]]:
    """Each rank classifies its own rows, and learns what all ranks read. Also gives the states of any of its rows."""
    whole = own_run(team)
    own, first = (states_in(whole), whole.blocks.start) if whole else (team.grid.filled(FULL, slice(0)), 0)
    counts = np.bincount(team.grid.queries.owner, minlength=len(team.row_places)).tolist()
    reads = all_gather_rows(torch.from_numpy(readers(own)).to(device), counts, team.mesh, team.axes, "mask")
    assignment = team.assigned(reads.cpu().numpy().__getitem__, movable)
    return assignment, lambda run: own[:, run.blocks.start - first : run.blocks.stop - first]


def _analysed(team: Team, rows: Tensor, causal: bool, movable: bool) -> Masking:
    """A rank is sent the mask's rows for the queries that it takes over."""
    queries = team.grid.queries

    def states_in(run: Run, mask: Tensor, top: int) -> States:
        starts, sizes = (queries.start[run.blocks] - run.rows.start + top).tolist(), queries.size[run.blocks].tolist()
        found = _classified(team, mask, [slice(a, a + n) for a, n in zip(starts, sizes, strict=True)], causal)
        return np.minimum(found, team.grid.causal(run.blocks)) if causal else found

    assignment, own = shared_out(team, lambda run: states_in(run, rows, 0), rows.device, movable)
    loan = team.loan(assignment)
    masks = [rows, loan.start(rows, "mask").wait()] if loan else [rows]
    borrowed = 0

    def states_of_worked(run: Run) -> States:
        nonlocal borrowed
        if run.owner == team.here:
            return own(run)
        borrowed += length_of(run.rows)
        return states_in(run, masks[1], borrowed - length_of(run.rows))

    schedule = team.scheduled(assignment, states_of_worked)
    return Masking(schedule, masks, any(_swamps(mask, causal) for mask in masks), irregular=True)


def _classified(team: Team, mask: Tensor, blocks: Sequence[slice], causal: bool) -> States:
    """The states of these blocks of the mask's rows. Heads count together, and samples apart."""
    keys, samples = team.grid.keys, mask.shape[0] if mask.ndim > 3 else 1
    if not mask.numel() or not len(keys.size):
        return np.zeros((1, len(blocks), len(keys.size)), np.uint8)
    flags = []
    for rows in blocks:
        some, every = (x.view(torch.uint8).reshape(samples, -1, x.shape[-1]) for x in _seen(mask[..., rows, :], causal))
        flags += [some.amax(1), every.amin(1)]
    by_key = torch.stack(flags, 1).cpu().numpy()
    if mask.shape[-1] == team.shape[-1]:
        by_key = np.concatenate([by_key[..., _index(place)] for place in team.key_places], -1)
    starts = keys.size.cumsum() - keys.size
    most, least = np.maximum.reduceat(by_key[:, ::2], starts, -1), np.minimum.reduceat(by_key[:, 1::2], starts, -1)
    return states_of(most > 0, least > 0)


def _index(place: Place) -> slice | np.ndarray:
    return place if isinstance(place, slice) else place.numpy()


def _seen(mask: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Which keys may have a weight, and which need no bias."""
    if mask.dtype is torch.bool:
        return mask, mask
    hidden = mask == -torch.inf
    if not causal:  # or the row's largest bias may be of a key that it does not see
        hidden |= mask < mask.amax(-1, keepdim=True) + max(NEGLIGIBLE, torch.finfo(mask.dtype).min / 2)
    return ~hidden, mask == 0


def _swamps(mask: Tensor, causal: bool) -> bool:
    if not mask.numel() or not mask.is_floating_point():
        return False
    if is_capturing(mask.device):
        return True
    peak = mask if causal else mask.amax(-1)
    return bool(((peak < SWAMPING) & (peak > -torch.inf)).any())
