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

from shardwise._comm.device_cache import is_capturing
from shardwise._comm.move import move
from shardwise._comm.observers import is_pretended
from shardwise._comm.parcels import share
from shardwise._comm.ring import Place, length_of
from shardwise._compat.dispatcher import without_modes
from shardwise._ops.attention.blocks import FULL, Chosen, Run, States, readers, states_of
from shardwise._ops.attention.team import Schedule, Team
from shardwise._sharding import MeshInfo, Outline

SWAMPING = -1e3
"""Below this, a row's bias rounds away so much of its log-sum-exp that blocks cannot be merged by it."""
NEGLIGIBLE = -1e6
"""Beside a key with a bias of 0, one with a lower bias has no weight. CUDA's kernels may overflow on it."""

ByIndex = Callable[[list[Tensor]], Tensor]
"""From a tile's indices in the whole matrix, dim by dim."""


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
        with without_modes():
            row, swamps = _classified(team, mask, [slice(0, 1)], causal), _swamps(mask, causal)

        def states(chosen: Chosen) -> States:
            return np.minimum(row, team.grid.causal(chosen) if causal else team.grid.filled(FULL, chosen))

        schedule = team.remembered((row.tobytes(), causal, movable), lambda: team.schedule_for(states, movable))
        return Masking(schedule, [mask, mask], swamps, irregular=True)


class Matrix(NamedTuple):
    """The one extra is a piece of a mask with a row for each query. It moves only when it is first seen."""

    lying: Outline
    wanted: Outline
    """The layout of a `MaskInPlace`."""
    dtype: torch.dtype
    """What autocast makes of it."""

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        (piece,), rest = extras, iter(team.pattern_numbers)
        shape = tuple(next(rest) for _ in team.shape)
        lying, wanted = (outline.filled(team.mesh, rest) for outline in (self.lying, self.wanted))
        if not can_look_at(piece, team):
            rows = move(piece, shape, lying, wanted).to(self.dtype)
            if rows.untyped_storage().nbytes() > rows.nbytes:  # a view would keep the whole mask until backward
                rows = rows.clone()
            return Masking(team.dense(causal, True, False), [rows], _swamps(rows, causal))
        key, axes = (self, team, causal, movable), tuple(sorted({*team.axes, *lying.split_axes}))
        with without_modes(), torch.inference_mode(False):
            known = _ANALYSES.setdefault(piece.untyped_storage(), {})
            if not _still_holds(known.get(key), piece, team.mesh, axes):
                if len(known) > 1:
                    known.clear()
                _ANALYSED[team.mesh, axes] += 1
                copy = piece.detach().clone(memory_format=torch.contiguous_format)
                masking = _analysed(team, move(copy, shape, lying, wanted).to(self.dtype), causal, movable)
                known[key] = _Analysis(_ANALYSED[team.mesh, axes], copy, masking)
        return known[key].masking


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
    number = torch.full((1, 1), analysis.number if analysis and same else 0, dtype=torch.int64, device=piece.device)
    numbers = share(number, [1] * mesh.count(axes), mesh, axes, "mask").flatten().tolist()
    return same and len(set(numbers)) == 1


def _as_words(copy: Tensor, piece: Tensor) -> tuple[Tensor, Tensor]:
    """Booleans are compared eight at a time where they can be."""
    steps = piece.storage_offset(), piece.shape[-1], *piece.stride()[:-1]
    if piece.dtype is not copy.dtype:
        return copy, copy.new_empty(0)
    if piece.itemsize == 1 and piece.numel() and piece.stride(-1) == 1 and not any(step % 8 for step in steps):
        return copy.view(torch.int64), piece.view(torch.int64)
    return copy, piece


def _analysed(team: Team, rows: Tensor, causal: bool, movable: bool) -> Masking:
    """Each rank classifies its own rows. Then it knows what all ranks read, and gets the rows that it borrows."""
    queries, ranks = team.grid.queries, len(team.row_places)

    def states_in(run: Run, mask: Tensor, top: int) -> States:
        starts, sizes = (queries.start[run.blocks] - run.rows.start + top).tolist(), queries.size[run.blocks].tolist()
        found = _classified(team, mask, [slice(a, a + n) for a, n in zip(starts, sizes, strict=True)], causal)
        return np.minimum(found, team.grid.causal(run.blocks)) if causal else found

    whole_piece = queries.runs(np.flatnonzero(queries.owner == team.here))
    own = states_in(whole_piece[0], rows, 0) if whole_piece else team.grid.filled(FULL, slice(0))
    counts = np.bincount(queries.owner, minlength=ranks).tolist()
    reads = share(torch.from_numpy(readers(own)).to(rows.device), counts, team.mesh, team.axes, "mask")
    assignment = team.assigned(reads.cpu().numpy().__getitem__, movable)
    loan = team.loan(assignment)
    masks = [rows, loan.start(rows, "mask").wait()] if loan else [rows]
    borrowed = 0

    def states_of_worked(run: Run) -> States:
        nonlocal borrowed
        if run.owner == team.here:
            first = whole_piece[0].blocks.start
            return own[:, run.blocks.start - first : run.blocks.stop - first]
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


def _index(place: Place) -> slice | np.ndarray:  # type: ignore[type-arg]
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
