"""A mask pattern says which scores are visible. It turns a call's extra tensors into a schedule and each tile's bias.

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
from shardwise._layout import Layout, MeshInfo, Shape, StaticLayout
from shardwise._ops.attention.balance import Assignment
from shardwise._ops.attention.blocks import FULL, BlockRun, BlockSelection, States, readers, states_of
from shardwise._ops.attention.places import Place, length_of, place_of
from shardwise._ops.attention.schedule import RingGroup, Schedule
from shardwise._plan_seam import in_plan_returns
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes

SWAMPING = -1e3
"""A row is *swamped* if all its visible keys have a bias below this.

Such a bias rounds away so much of the row's log-sum-exp that tiles cannot be merged by it.
"""
NEGLIGIBLE = -1e6
"""Beside a key with a bias of 0, one with a bias below this has no weight. CUDA's kernels may overflow on it."""

ByIndex = Callable[[list[Tensor]], Tensor]
"""This function computes a tile's mask from its global indices along each dim."""


class ComputedMask(Protocol):
    """This is a mask that is computed tile by tile. A tile has a place in each dim of the whole score matrix."""

    @property
    def dtype(self) -> torch.dtype: ...

    def shape_at(self, places: Sequence[Place]) -> list[int]: ...

    def at(self, places: Sequence[Place]) -> Tensor:
        """Compute the tile's mask. The caller must not write to it."""


class Masking(NamedTuple):
    """This is a pattern as resolved for one call on this rank: the schedule, and the source of each tile's bias."""

    schedule: Schedule
    masks: Sequence[Tensor] = ()
    """These are the mask's rows for this rank's own queries, and for offloaded ones. One row may stand for all."""
    swamps: bool = False
    """This is true if some row may be swamped (see `SWAMPING`)."""
    seen: ByIndex | None = None
    """This function gives a boolean mask from indices, for patterns that store none."""
    modify: Callable[[Tensor, list[Tensor], Sequence[Tensor]], Tensor] | None = None
    """This function maps scores, their indices and the call's extras to new scores, as a `score_mod` does."""
    irregular: bool = False
    """This is true if the tiles' shapes depend on values."""
    computed: ComputedMask | None = None
    """A mask that is computed on demand takes the place of `masks`."""


class MaskPattern(Protocol):
    """A pattern is the static description of a kind of mask. Its values come as extras when the call runs."""

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        """Work out the masking of one call. All ranks of `ring` call this together.

        With `may_offload`, a rank may compute another rank's queries.
        """


class Unmasked(NamedTuple):
    """This is the pattern of a call that has no mask, or only a causal one."""

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        return Masking(ring.dense(causal, False, may_offload))


class ResolvedPattern(NamedTuple):
    """This pattern replays a `Masking`. If that has masks, they come as the extras, so that autograd saves them."""

    masking: Masking
    has_masks: bool

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        return self.masking._replace(masks=extras) if self.has_masks else self.masking


class AlignedMask(NamedTuple):
    """This pattern's one extra is a mask that is split like the queries, with all the columns of the ring group."""

    is_padding: bool
    """This is true if the mask needs no gradient, and has one row for all queries."""

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        (mask,) = extras
        if not (self.is_padding and ring.same_batch and can_inspect(mask, ring)):
            return Masking(ring.dense(causal, True, False), extras, _swamps(mask, causal))
        with disable_current_modes():
            row, swamps = _block_states(ring, mask, [slice(0, 1)], causal), _swamps(mask, causal)

        def states(chosen: BlockSelection) -> States:
            return np.minimum(row, ring.grid.causal(chosen) if causal else ring.grid.uniform(FULL, chosen))

        schedule = ring.cached_schedule(
            (row.tobytes(), causal, may_offload), lambda: ring.schedule_for(states, may_offload)
        )
        return Masking(schedule, [mask, mask], swamps, irregular=True)


class MatrixMask(NamedTuple):
    """This pattern's one extra is a piece of a mask with a row for each query. It is resharded only when it is new."""

    source: StaticLayout
    """The mask arrives in this layout."""
    target: StaticLayout
    """The tiles need the mask in this layout, which is that of an `AlignedMask`."""
    dtype: torch.dtype
    """This is the mask's dtype after autocast."""

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        (piece,) = extras
        if not can_inspect(piece, ring):
            rows = move(piece, *self._layouts(ring)).to(self.dtype)
            if rows.untyped_storage().nbytes() > rows.nbytes:  # a view would keep the whole mask until backward
                rows = rows.clone()
            return Masking(ring.dense(causal, True, False), [rows], _swamps(rows, causal))
        with disable_current_modes(), torch.inference_mode(False):
            known = _ANALYSES.get(piece.untyped_storage(), {}).get((self, ring, causal, may_offload))
            if _still_holds(known, piece, ring.mesh, self.axes(ring)) and known:
                return known.masking
            del known
            return self.analyse(ring, piece, causal, may_offload)

    def analyse(self, ring: RingGroup, piece: Tensor, causal: bool, may_offload: bool) -> Masking:
        """Analyse the mask and cache the result. All ranks along `axes` call this together."""
        known = _ANALYSES.setdefault(piece.untyped_storage(), {})
        if len(known) > 1:
            known.clear()
        number = next_analysis_number(ring.mesh, self.axes(ring))
        copy = piece.detach().clone(memory_format=torch.contiguous_format)
        masking = _analyse_rows(ring, move(copy, *self._layouts(ring)).to(self.dtype), causal, may_offload)
        known[self, ring, causal, may_offload] = _MatrixAnalysis(number, copy, masking)
        return masking

    def axes(self, ring: RingGroup) -> tuple[int, ...]:
        """Return the mesh axes along which ranks must agree on whether to analyse the mask again."""
        _, source, target = self._layouts(ring)
        return ring.axes if source.matches(target) else tuple(sorted({*ring.axes, *source.split_axes}))

    def places(self, ring: RingGroup) -> list[Place]:
        """Return where this rank's piece is in the whole mask."""
        shape, source, _ = self._layouts(ring)
        return [place_of(source, dim, size) for dim, size in enumerate(shape)]

    def _layouts(self, ring: RingGroup) -> tuple[Shape, Layout, Layout]:
        """Return the mask's shape, its source layout and its target layout."""
        rest = iter(ring.pattern_numbers)
        shape = tuple(next(rest) for _ in ring.shape)
        return shape, self.source.unflatten(ring.mesh, rest), self.target.unflatten(ring.mesh, rest)


@dataclass
class _MatrixAnalysis:
    """This is a cached masking, with a copy of the piece that it was made from."""

    number: int
    """The ranks that made an analysis together gave it the same number."""
    piece: Tensor
    masking: Masking


_ANALYSES: WeakKeyDictionary[UntypedStorage, dict[Hashable, _MatrixAnalysis]] = WeakKeyDictionary()
"""Each analysis lasts as long as the memory of its mask."""
_ANALYSED: Counter[tuple[MeshInfo, tuple[int, ...]]] = Counter()


def can_inspect(x: Tensor, ring: RingGroup) -> bool:
    """Tell whether it is possible and worthwhile to read a mask's values on the host.

    It is not possible in `shardwise.plan`, or while a CUDA graph is captured, which allows no wait for the device.
    """
    return ring.is_large and can_read_values(x.device)


@in_plan_returns(False)
def can_read_values(device: torch.device) -> bool:
    """Whether the host may read tensors on `device`. The capture of a CUDA graph allows no wait for the device."""
    return not is_capturing(device)


def _still_holds(analysis: _MatrixAnalysis | None, piece: Tensor, mesh: MeshInfo, axes: tuple[int, ...]) -> bool:
    """Tell whether the mask's values still match the analysis on all ranks.

    No version counter would tell, since compiled graphs and NumPy write to memory without one.
    """
    same = analysis is not None and torch.equal(*_as_words(analysis.piece, piece))
    return len(gather_numbers(analysis.number if analysis and same else 0, piece.device, mesh, axes)) == 1 and same


def next_analysis_number(mesh: MeshInfo, axes: tuple[int, ...]) -> int:
    """Return the number, from 1 on, of an analysis that the ranks along `axes` are about to make."""
    _ANALYSED[mesh, axes] += 1
    return _ANALYSED[mesh, axes]


def gather_numbers(number: int, device: torch.device, mesh: MeshInfo, axes: tuple[int, ...]) -> set[int]:
    """All-gather one number from each rank along `axes`, and return the distinct ones."""
    if mesh.count(axes) == 1:
        return {number}
    own = torch.full((1, 1), number, dtype=torch.int64, device=device)
    return set(all_gather_rows(own, [1] * mesh.count(axes), mesh, axes, "mask").flatten().tolist())


def _as_words(copy: Tensor, piece: Tensor) -> tuple[Tensor, Tensor]:
    """View two masks for a fast comparison, with eight booleans in a word where their strides allow it."""
    steps = piece.storage_offset(), piece.shape[-1], *piece.stride()[:-1]
    if piece.dtype is not copy.dtype:
        return copy, copy.new_empty(0)
    if piece.itemsize == 1 and piece.numel() and piece.stride(-1) == 1 and not any(step % 8 for step in steps):
        return copy.view(torch.int64), piece.view(torch.int64)
    return copy, piece


def own_run(ring: RingGroup) -> BlockRun | None:
    """Return the run of all of this rank's queries, or None if it has none."""
    return next(iter(ring.grid.queries.runs(np.flatnonzero(ring.grid.queries.owner == ring.rank))), None)


def assign_by_mask(
    ring: RingGroup, states_in: Callable[[BlockRun], States], device: torch.device, may_offload: bool
) -> tuple[Assignment, Callable[[BlockRun], States]]:
    """Classify this rank's rows, all-gather what each rank reads, and balance the work.

    Return the assignment, and a function that gives the states of any run of this rank's rows.
    """
    whole = own_run(ring)
    own, first = (states_in(whole), whole.blocks.start) if whole else (ring.grid.uniform(FULL, slice(0)), 0)
    counts = np.bincount(ring.grid.queries.owner, minlength=len(ring.row_places)).tolist()
    reads = all_gather_rows(torch.from_numpy(readers(own)).to(device), counts, ring.mesh, ring.axes, "mask")
    assignment = ring.assign(reads.cpu().numpy().__getitem__, may_offload)
    return assignment, lambda run: own[:, run.blocks.start - first : run.blocks.stop - first]


def _analyse_rows(ring: RingGroup, rows: Tensor, causal: bool, may_offload: bool) -> Masking:
    """Build the masking from this rank's rows of the mask. Offloaded queries take their rows with them."""
    queries = ring.grid.queries

    def states_in(run: BlockRun, mask: Tensor, top: int) -> States:
        starts, sizes = (queries.start[run.blocks] - run.rows.start + top).tolist(), queries.size[run.blocks].tolist()
        found = _block_states(ring, mask, [slice(a, a + n) for a, n in zip(starts, sizes, strict=True)], causal)
        return np.minimum(found, ring.grid.causal(run.blocks)) if causal else found

    assignment, own = assign_by_mask(ring, lambda run: states_in(run, rows, 0), rows.device, may_offload)
    offload = ring.offload(assignment)
    masks = [rows, offload.start(rows, "mask").wait()] if offload else [rows]
    remote = 0

    def states_of_worked(run: BlockRun) -> States:
        nonlocal remote
        if run.owner == ring.rank:
            return own(run)
        remote += length_of(run.rows)
        return states_in(run, masks[1], remote - length_of(run.rows))

    schedule = ring.build_schedule(assignment, states_of_worked)
    return Masking(schedule, masks, any(_swamps(mask, causal) for mask in masks), irregular=True)


def _block_states(ring: RingGroup, mask: Tensor, blocks: Sequence[slice], causal: bool) -> States:
    """Return the states of these blocks of the mask's rows. Heads count together, and samples separately."""
    keys, samples = ring.grid.keys, mask.shape[0] if mask.ndim > 3 else 1
    if not mask.numel() or not len(keys.size):
        return np.zeros((1, len(blocks), len(keys.size)), np.uint8)
    flags = []
    for rows in blocks:
        some, every = (
            x.view(torch.uint8).reshape(samples, -1, x.shape[-1]) for x in _visibility(mask[..., rows, :], causal)
        )
        flags += [some.amax(1), every.amin(1)]
    by_key = torch.stack(flags, 1).cpu().numpy()
    if mask.shape[-1] == ring.shape[-1]:
        by_key = np.concatenate([by_key[..., _index(place)] for place in ring.key_places], -1)
    starts = keys.size.cumsum() - keys.size
    most, least = np.maximum.reduceat(by_key[:, ::2], starts, -1), np.minimum.reduceat(by_key[:, 1::2], starts, -1)
    return states_of(most > 0, least > 0)


def _index(place: Place) -> slice | np.ndarray:
    return place if isinstance(place, slice) else place.numpy()


def _visibility(mask: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Return which keys may have a weight, and which need no bias."""
    if mask.dtype is torch.bool:
        return mask, mask
    hidden = mask == -torch.inf
    if not causal:  # or the row's largest bias may be of a key that it does not see
        hidden |= mask < mask.amax(-1, keepdim=True) + max(NEGLIGIBLE, torch.finfo(mask.dtype).min / 2)
    return ~hidden, mask == 0


def _swamps(mask: Tensor, causal: bool) -> bool:
    """Tell whether some row may be swamped. A CUDA graph must assume so, since it cannot read the mask."""
    if not mask.numel() or not mask.is_floating_point():
        return False
    if is_capturing(mask.device):
        return True
    peak = mask if causal else mask.amax(-1)
    return bool(((peak < SWAMPING) & (peak > -torch.inf)).any())
