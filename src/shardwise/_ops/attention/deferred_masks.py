"""This module handles a mask that a split model has left deferred. Its tiles are computed on demand from its record.

The mask's rows never exist in full. Interval arithmetic on the record settles the state of most blocks. Only those that
it leaves undecided, such as the edges of a window, are computed to find out. In a compiled graph, the attention op
carries the flattened record, and rebuilds it when the graph runs.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise._dispatch.deferred.bounds import Indices, bounds_of
from shardwise._dispatch.deferred.evaluation import largest_intermediate
from shardwise._dispatch.deferred.flattening import FlatNode, FlatRecord, flatten_record, unflatten_record
from shardwise._dispatch.deferred.nodes import OpNode, RecordNode, SourceNode
from shardwise._dispatch.deferred.strips import evaluate_in_strips, strip_size
from shardwise._ops.attention.blocks import BlockRun, Blocks, Integers, States, states_of
from shardwise._ops.attention.masks import (
    NEGLIGIBLE,
    SWAMPING,
    Masking,
    MatrixMask,
    assign_by_mask,
    can_read_values,
    gather_numbers,
    next_analysis_number,
    own_run,
)
from shardwise._ops.attention.places import Place, indices_of, length_of, within
from shardwise._ops.attention.schedule import RingGroup, Schedule
from shardwise._plan_seam import in_plan_returns
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.tracing import size_hint


class RecordedMask(NamedTuple):
    """This wraps the record of a deferred mask, and computes any part of the mask from it."""

    node: RecordNode
    dtype: torch.dtype
    """This is the mask's dtype after autocast."""

    def shape_at(self, places: Sequence[Place]) -> list[int]:
        """Return the shape of `at(places)`. There is a place for each dim of the scores."""
        sizes = [1] * (len(places) - len(self.node.shape)) + [*self.node.shape]
        return [1 if size == 1 else length_of(place) for size, place in zip(sizes, places, strict=True)]

    def at(self, places: Sequence[Place]) -> Tensor:
        """Compute the part of the mask at `places`. The caller must not write to it."""
        node, shape = self.node, self.shape_at(places)
        if not math.prod(shape):
            return torch.empty(shape, dtype=self.dtype, device=node.device)
        own = [slice(0, 1) if n == 1 else at for n, at in zip(node.shape, places[-len(node.shape) :], strict=True)]
        box = tuple((at.start, at.stop) if isinstance(at, slice) else (int(at[0]), int(at[-1]) + 1) for at in own)

        def picked(x: Tensor, dims: Sequence[int]) -> Tensor:
            for dim in dims:
                if not isinstance(at := own[dim], slice):
                    x = x.index_select(dim, indices_of(at - box[dim][0], x.device))
            return x

        rows = len(own) - 2
        parts = [picked(x, [*range(rows), -1]).to(self.dtype) for x in evaluate_in_strips(node, box, rows)]
        return picked(parts[0] if len(parts) == 1 else torch.cat(parts, rows), [rows]).reshape(shape)

    def largest_temporary(self, rows: int, columns: int) -> int:
        """Return the elements of the largest tensor that computing so many rows and columns takes."""
        return largest_intermediate(self.node, (*[None] * (len(self.node.shape) - 2), (0, rows), (0, columns)))

    @property
    def has_tiles(self) -> bool:
        """Tell whether a row can be computed without computing most of the others."""
        rows, columns = self.node.shape[-2:]
        return 2 * self.largest_temporary(1, columns) < size_hint(rows) * size_hint(columns)


def _classify_run(ring: RingGroup, record: RecordedMask, run: BlockRun, causal: bool) -> tuple[States, bool]:
    """Return the block states of a run of queries, and whether any of its rows may be swamped (see `SWAMPING`)."""
    (queries, keys), batch = ring.grid, record.shape_at([*ring.batch, slice(0, 0), slice(0, 0)])[:-2]
    if not math.prod(batch) or not len(keys.size):
        return np.zeros((1, length_of(run.blocks), len(keys.size)), np.uint8), False
    step = max(strip_size(record.node.device) // (4 * math.prod(record.node.shape[:-2]) * len(keys.size)), 1)
    numbers = np.arange(run.blocks.start, run.blocks.stop)
    found = [
        _classify_strip(ring, record, queries.runs(numbers[i : i + step])[0], causal)
        for i in numbers[::step] - numbers[0]
    ]
    states = np.concatenate([states for states, _ in found], 1)
    return np.minimum(states, ring.grid.causal(run.blocks)) if causal else states, any(swamps for _, swamps in found)


def _classify_strip(ring: RingGroup, record: RecordedMask, run: BlockRun, causal: bool) -> tuple[States, bool]:
    """Do `_classify_run` for a run whose bounds fit in memory. Compute the blocks that the bounds leave undecided."""
    (queries, keys), rows = ring.grid, within(ring.row_places[run.owner], run.rows)
    height, width, is_bias = int(queries.size[run.blocks].max()), int(keys.size.max()), record.dtype is not torch.bool
    low, high = _bounds(
        ring, record, [_indices([rows], queries.size[run.blocks]), _indices(ring.key_places, keys.size)]
    )
    undecided = ~((low >= SWAMPING) | (high < SWAMPING)) if is_bias else low != high
    # No row's largest bias is less than this.
    row_maxes = (
        low.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(-1).repeat_interleave(height, -1) if is_bias else low
    )
    undecided = undecided.reshape(-1, *low.shape[-2:]).any(0)
    for down, across in _rectangles_over(undecided.cpu().numpy(), keys, *_tile_size(record, low, height, width)):
        at = slice(down.start * height, min(down.stop * height, length_of(rows)))
        tile = record.at([*ring.batch, within(rows, at), within(ring.key_places[across.owner], across.rows)])
        if is_bias:
            row_maxes[..., at] = torch.maximum(row_maxes[..., at], tile.amax(-1))
        for bound, reduce in ((low, Tensor.amin), (high, Tensor.amax)):
            by_key = _by_block(reduce, tile if is_bias else tile.view(torch.uint8), -2, height)
            bound[..., down, across.blocks] = _by_block(reduce, by_key, -1, width)
    some, every, swamps = (
        _bias_visibility(low, high, row_maxes[..., : length_of(rows)], height, causal) if is_bias else (high, low, None)
    )
    some, every = (x.reshape(len(x) if x.ndim > 3 else 1, -1, *x.shape[-2:]) for x in (some, every))
    flags = torch.stack([some.any(1), every.all(1)]).cpu().numpy()
    return states_of(*flags), swamps is not None and bool(swamps)


def _bias_visibility(
    low: Tensor, high: Tensor, row_maxes: Tensor, height: int, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return which blocks of a bias may give a key weight, which are all zeros, and whether a row is swamped."""
    hidden = high == -torch.inf
    if causal:  # a row's largest bias may be of a key that it does not see
        return ~hidden, (low == 0) & (high == 0), ((low < SWAMPING) & ~hidden).any()
    is_faint = ((high < SWAMPING) & ~hidden).any(-1).repeat_interleave(height, -1)[..., : row_maxes.shape[-1]]
    swamps = ((row_maxes < SWAMPING) & ((row_maxes > -torch.inf) | is_faint)).any()
    least = _by_block(Tensor.amin, row_maxes, -1, height).unsqueeze(-1)
    hidden |= high < least + max(NEGLIGIBLE, torch.finfo(high.dtype).min / 2)
    return ~hidden, (low == 0) & (high == 0), swamps


def _indices(places: Sequence[Place], sizes: Integers) -> Indices:
    """Return the global indices in each block of `places`. A short block repeats its last index."""
    joined = np.concatenate([indices_of(place).numpy() for place in places])
    return joined[(sizes.cumsum() - sizes)[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)]


def _vector_limit(node: RecordNode) -> int:
    """Return the most elements that a tensor in the record may have and still count as a vector, not a matrix."""
    *batch, rows, columns = map(size_hint, node.shape)
    return 4 * math.prod(batch) * max(rows, columns)


def _bounds(ring: RingGroup, record: RecordedMask, blocks: list[Indices]) -> list[Tensor]:
    """Return new tensors with the lowest and the highest value of each block, for this rank's samples and heads."""
    node, found = record.node, []
    for x in bounds_of(node, [*[None] * (len(node.shape) - 2), *blocks], _vector_limit(node)):
        x = x[(None,) * (len(ring.shape) - x.ndim)]
        for dim, place in enumerate(ring.batch):
            x = x if x.shape[dim] == 1 else x.index_select(dim, indices_of(place, x.device))
        found.append(x.to(record.dtype, memory_format=torch.contiguous_format, copy=True))
    return found


def _tile_size(record: RecordedMask, bound: Tensor, height: int, width: int) -> tuple[int, int | None]:
    """Return how many blocks down and across to compute at a time. Across is None if only whole rows are cheap."""
    rows, columns = min(record.node.shape[-2], 64), record.node.shape[-1]
    side = math.isqrt(strip_size(bound.device) // math.prod(bound.shape[:-2]))
    if 2 * record.largest_temporary(rows, 1) >= rows * columns:
        return max(side * side // (columns * height), 1), None
    return max(side // height, 1), max(side // width, 1)


def _rectangles_over(
    undecided: NDArray[np.bool_], keys: Blocks, down: int, across: int | None
) -> Iterator[tuple[slice, BlockRun]]:
    """Yield rectangles of at most `down` by `across` blocks that cover all the undecided ones."""
    for top in range(0, len(undecided), down):
        band = undecided[top : top + down]
        columns = np.flatnonzero(band.any(0))
        if across is None and len(columns):
            columns = np.arange(columns[0], columns[-1] + 1)
        step = across or len(keys.size)
        for first in range(0, len(columns), step):
            for run in keys.runs(columns[first : first + step]):
                if rows := np.flatnonzero(band[:, run.blocks].any(1)).tolist():
                    yield slice(top + rows[0], top + rows[-1] + 1), run


def _by_block(reduce: Callable[..., Tensor], x: Tensor, dim: int, size: int) -> Tensor:
    """Reduce each group of `size` elements along the negative `dim`. The last group may be short."""
    count, rest = divmod(x.shape[dim], size)
    parts = [reduce(x.narrow(dim, 0, count * size).unflatten(dim, (count, size)), dim)]
    return torch.cat([*parts, reduce(x.narrow(dim, count * size, rest), dim, True)], dim) if rest else parts[0]


@dataclass
class _RecordAnalysis:
    """All calls with one record share this analysis. It must not refer to the record, whose lifetime is its own."""

    number: int
    schedule: Schedule
    swamps: bool
    cache_bytes: int
    """This many more bytes of tiles may be cached."""
    tiles: dict[Hashable, Tensor] = field(default_factory=dict)


_ANALYSES: WeakKeyDictionary[RecordNode, dict[Hashable, _RecordAnalysis]] = WeakKeyDictionary()


class _CachedTiles(NamedTuple):
    """This is the `ComputedMask` of one call. It caches tiles in the analysis, if there is one."""

    record: RecordedMask
    analysis: _RecordAnalysis | None

    @property
    def dtype(self) -> torch.dtype:
        return self.record.dtype

    def shape_at(self, places: Sequence[Place]) -> list[int]:
        return self.record.shape_at(places)

    def at(self, places: Sequence[Place]) -> Tensor:
        analysis = self.analysis
        key = tuple((at.start, at.stop) if isinstance(at, slice) else at.numpy().tobytes() for at in places)
        if analysis and key in analysis.tiles:
            return analysis.tiles[key]
        # A selective checkpoint must see the same ops in both of its runs.
        with disable_current_modes() if analysis else nullcontext():
            tile = self.record.at(places)
        if analysis and (size := tile.untyped_storage().nbytes()) <= analysis.cache_bytes:
            analysis.tiles[key], analysis.cache_bytes = tile, analysis.cache_bytes - size
        return tile


class DeferredMask(NamedTuple):
    """This is the pattern of a mask that is deferred, or was. It has no extras.

    One rank alone may have materialised the mask. So `resolve` starts with the same collective as that of `matrix`
    does, and all ranks fall back to `matrix` unless all still have a record.
    """

    matrix: MatrixMask
    node: RecordNode | None
    """This is the mask's record, or None if the mask has been materialised."""
    piece: Callable[[], Tensor]
    """This function computes the piece of the mask that `matrix` takes as its extra."""
    cache_bytes: int
    """This many bytes of tiles are cached for backward and for later layers."""

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        if self.node is None:
            return self.matrix.resolve(ring, [self.piece()], causal, may_offload)
        record, (base, views) = RecordedMask(self.node, self.matrix.dtype), _without_views(self.node)
        key, known = (views, self.matrix, ring, causal, may_offload), _ANALYSES.setdefault(base, {})
        device = self.node.device
        if key not in known and not record.has_tiles:
            return self.matrix.resolve(ring, [self.piece()], causal, may_offload)
        if not can_read_values(device):
            swamps = _may_swamp(record.dtype)
            return Masking(ring.dense(causal, True, False), swamps=swamps, computed=_CachedTiles(record, None))
        analysis, axes = known.get(key), self.matrix.axes(ring)
        with disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            # Ranks without a record give numbers from 0 on.
            own = -1 - (analysis.number if analysis else 0)
            numbers = gather_numbers(own, device, ring.mesh, axes) if ring.is_large else {own}
            if max(numbers) >= 0:
                return self.matrix.analyse(ring, self.piece(), causal, may_offload)
            if analysis is None or len(numbers) > 1:
                if len(known) > 1:
                    known.clear()
                number = next_analysis_number(ring.mesh, axes) if ring.is_large else 0
                analysis = known[key] = _RecordAnalysis(
                    number, *_analyse_record(ring, record, causal, may_offload), self.cache_bytes
                )
        return Masking(
            analysis.schedule, (), analysis.swamps, irregular=ring.is_large, computed=_CachedTiles(record, analysis)
        )


@in_plan_returns(False)
def _may_swamp(dtype: torch.dtype) -> bool:
    """Whether a mask that cannot be read must be expected to swamp the scores. A plan assumes that it does not."""
    return dtype.is_floating_point


def _without_views(node: RecordNode) -> tuple[RecordNode, Hashable]:
    """Return the node under any views, and a key for those views. Each layer may take its own view of one mask."""
    views = []
    while isinstance(node, OpNode) and node.is_view:
        if node.step.op is not torch.ops.aten.slice.Tensor or node.shape != node.operands[0].shape:
            views.append((node.step.op, repr(node.step.args), repr(node.step.kwargs)))
        node = node.operands[0]
    return node, tuple(views)


def _analyse_record(ring: RingGroup, record: RecordedMask, causal: bool, may_offload: bool) -> tuple[Schedule, bool]:
    """Return the schedule, and whether a row is swamped. A rank computes the mask of queries offloaded to it."""
    swamps = False

    def states_in(run: BlockRun) -> States:
        nonlocal swamps
        states, found = _classify_run(ring, record, run, causal)
        swamps |= found
        return states

    if not ring.is_large:
        if record.dtype.is_floating_point and (run := own_run(ring)):
            states_in(run)
        return ring.dense(causal, True, False), swamps
    assignment, own = assign_by_mask(ring, states_in, record.node.device, may_offload)
    return ring.build_schedule(assignment, lambda run: own(run) if run.owner == ring.rank else states_in(run)), swamps


RECORDS_KEPT = 4

_RECORDS: deque[tuple[FlatRecord, RecordNode]] = deque(maxlen=RECORDS_KEPT)
"""These are the latest records. Layers, passes and steps that have the same record share its analysis."""


class TracedDeferredMask(NamedTuple):
    """This is the pattern of a deferred mask in a graph.

    Its extras are the record's sources, and the record's sizes follow the numbers of `matrix`.
    """

    matrix: MatrixMask
    nodes: list[FlatNode]
    size_count: int
    device: torch.device

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        flat = FlatRecord(self.nodes, list(extras), ring.pattern_numbers[len(ring.pattern_numbers) - self.size_count :])
        with disable_current_modes():
            node = unflatten_record(flat) if is_capturing(self.device) else _record_of(flat)

        def piece() -> Tensor:
            return RecordedMask(node, node.dtype).at(self.matrix.places(ring))

        # No tile is kept, since the record outlives the step.
        return DeferredMask(self.matrix, node, piece, 0).resolve(ring, (), causal, may_offload)


def traced_pattern(matrix: MatrixMask, node: RecordNode) -> tuple[TracedDeferredMask, list[Tensor], list[int]] | None:
    """Return a graph's pattern for `node`, its extras and its further numbers, or None unless it reads only vectors."""
    flat = flatten_record(node, _vector_limit(node))
    if flat is None or not RecordedMask(node, node.dtype).has_tiles:
        return None
    return TracedDeferredMask(matrix, flat.nodes, len(flat.sizes), node.device), flat.sources, flat.sizes


def _record_of(flat: FlatRecord) -> RecordNode:
    """Return the node of an equal, recent record if there is one, and otherwise a new node."""
    for known, node in reversed(_RECORDS):
        if (known.nodes, known.sizes) == (flat.nodes, flat.sizes) and _are_equal(known.sources, flat.sources):
            return node
    node = unflatten_record(flat)
    copies = sorted((x for x in node.record() if isinstance(x, SourceNode)), key=lambda x: x.number)
    _RECORDS.append((flat._replace(sources=[x.value for x in copies]), node))
    return node


def _are_equal(old: Sequence[Tensor], new: Sequence[Tensor]) -> bool:
    """Compare two lists of tensors by value, with one wait for each device."""
    if [(x.shape, x.dtype) for x in old] != [(x.shape, x.dtype) for x in new]:
        return False
    flags = [(a == b).all() for a, b in zip(old, new, strict=True)]
    return all(torch.stack([x for x in flags if x.device == at]).all() for at in {x.device for x in flags})
