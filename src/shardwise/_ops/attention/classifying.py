"""A deferred mask as tiles that are computed when they are needed, and the states of its blocks.

Bounds settle most blocks. Only those that they leave open, such as the edges of a window, are computed to find out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise._dispatch.deferred.bounds import Indices, bounds_of
from shardwise._dispatch.deferred.evaluation import largest_intermediate
from shardwise._dispatch.deferred.nodes import RecordNode
from shardwise._dispatch.deferred.strips import evaluate_in_strips, strip_size
from shardwise._ops.attention.blocks import Blocks, Integers, Run, States, states_of
from shardwise._ops.attention.masks import NEGLIGIBLE, SWAMPING
from shardwise._ops.attention.team import Team
from shardwise._ops.ring import Place, indices_of, length_of, within
from shardwise._torch.tracing import size_hint


class Record(NamedTuple):
    node: RecordNode
    dtype: torch.dtype
    """What autocast makes of the mask."""

    def shape_at(self, places: Sequence[Place]) -> list[int]:
        """The shape of `at(places)`. There is a place for each dim of the scores."""
        sizes = [1] * (len(places) - len(self.node.shape)) + [*self.node.shape]
        return [1 if size == 1 else length_of(place) for size, place in zip(sizes, places, strict=True)]

    def at(self, places: Sequence[Place]) -> Tensor:
        """This part of the mask, to be read only."""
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

    def needs(self, rows: int, columns: int) -> int:
        """The elements of the largest tensor on the way to so many rows and columns."""
        return largest_intermediate(self.node, (*[None] * (len(self.node.shape) - 2), (0, rows), (0, columns)))

    @property
    def has_tiles(self) -> bool:
        """Whether a row can be computed without most of the others."""
        rows, columns = self.node.shape[-2:]
        return 2 * self.needs(1, columns) < size_hint(rows) * size_hint(columns)


def classified(team: Team, record: Record, run: Run, causal: bool) -> tuple[States, bool]:
    """The states of a run of queries, and whether one of those may see only keys whose bias is below `SWAMPING`."""
    (queries, keys), batch = team.grid, record.shape_at([*team.batch, slice(0, 0), slice(0, 0)])[:-2]
    if not math.prod(batch) or not len(keys.size):
        return np.zeros((1, length_of(run.blocks), len(keys.size)), np.uint8), False
    step = max(strip_size(record.node.device) // (4 * math.prod(record.node.shape[:-2]) * len(keys.size)), 1)
    numbers = np.arange(run.blocks.start, run.blocks.stop)
    found = [
        _classified(team, record, queries.runs(numbers[i : i + step])[0], causal) for i in numbers[::step] - numbers[0]
    ]
    states = np.concatenate([states for states, _ in found], 1)
    return np.minimum(states, team.grid.causal(run.blocks)) if causal else states, any(swamps for _, swamps in found)


def _classified(team: Team, record: Record, run: Run, causal: bool) -> tuple[States, bool]:
    (queries, keys), rows = team.grid, within(team.row_places[run.owner], run.rows)
    height, width, is_bias = int(queries.size[run.blocks].max()), int(keys.size.max()), record.dtype is not torch.bool
    low, high = _bounds(
        team, record, [_indices([rows], queries.size[run.blocks]), _indices(team.key_places, keys.size)]
    )
    is_open = ~((low >= SWAMPING) | (high < SWAMPING)) if is_bias else low != high
    # No row's largest bias is less than this.
    peaks = low.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(-1).repeat_interleave(height, -1) if is_bias else low
    is_open = is_open.reshape(-1, *low.shape[-2:]).any(0)
    for down, across in _covering(is_open.cpu().numpy(), keys, *_tile_size(record, low, height, width)):
        at = slice(down.start * height, min(down.stop * height, length_of(rows)))
        tile = record.at([*team.batch, within(rows, at), within(team.key_places[across.owner], across.rows)])
        if is_bias:
            peaks[..., at] = torch.maximum(peaks[..., at], tile.amax(-1))
        for bound, reduce in ((low, Tensor.amin), (high, Tensor.amax)):
            by_key = _by_block(reduce, tile if is_bias else tile.view(torch.uint8), -2, height)
            bound[..., down, across.blocks] = _by_block(reduce, by_key, -1, width)
    some, every, swamps = (
        _seen(low, high, peaks[..., : length_of(rows)], height, causal) if is_bias else (high, low, None)
    )
    some, every = (x.reshape(len(x) if x.ndim > 3 else 1, -1, *x.shape[-2:]) for x in (some, every))
    flags = torch.stack([some.any(1), every.all(1)]).cpu().numpy()
    return states_of(*flags), swamps is not None and bool(swamps)


def _seen(low: Tensor, high: Tensor, peaks: Tensor, height: int, causal: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For a bias: the blocks in which a key may have a weight, those that are all zeros, and whether a row swamps."""
    hidden = high == -torch.inf
    if causal:  # a row's largest bias may be of a key that it does not see
        return ~hidden, (low == 0) & (high == 0), ((low < SWAMPING) & ~hidden).any()
    is_faint = ((high < SWAMPING) & ~hidden).any(-1).repeat_interleave(height, -1)[..., : peaks.shape[-1]]
    swamps = ((peaks < SWAMPING) & ((peaks > -torch.inf) | is_faint)).any()
    least = _by_block(Tensor.amin, peaks, -1, height).unsqueeze(-1)
    hidden |= high < least + max(NEGLIGIBLE, torch.finfo(high.dtype).min / 2)
    return ~hidden, (low == 0) & (high == 0), swamps


def _indices(places: Sequence[Place], sizes: Integers) -> Indices:
    """The indices in each block of these places, which are cut into blocks of `sizes`."""
    joined = np.concatenate([indices_of(place).numpy() for place in places])
    return joined[(sizes.cumsum() - sizes)[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)]


def _bounds(team: Team, record: Record, blocks: list[Indices]) -> list[Tensor]:
    """New tensors of the lowest and highest value in each block, for this rank's samples and heads."""
    node, found = record.node, []
    vectors = 4 * math.prod(node.shape[:-2]) * max(node.shape[-2:])
    for x in bounds_of(node, [*[None] * (len(node.shape) - 2), *blocks], vectors):
        x = x[(None,) * (len(team.shape) - x.ndim)]
        for dim, place in enumerate(team.batch):
            x = x if x.shape[dim] == 1 else x.index_select(dim, indices_of(place, x.device))
        found.append(x.to(record.dtype, memory_format=torch.contiguous_format, copy=True))
    return found


def _tile_size(record: Record, bound: Tensor, height: int, width: int) -> tuple[int, int | None]:
    """How many blocks down and across are computed at a time. None if a part of a row costs as much as all of it."""
    rows, columns = min(record.node.shape[-2], 64), record.node.shape[-1]
    side = math.isqrt(strip_size(bound.device) // math.prod(bound.shape[:-2]))
    if 2 * record.needs(rows, 1) >= rows * columns:
        return max(side * side // (columns * height), 1), None
    return max(side // height, 1), max(side // width, 1)


def _covering(is_open: NDArray[np.bool_], keys: Blocks, down: int, across: int | None) -> Iterator[tuple[slice, Run]]:
    """Rectangles of blocks that hold all the open ones."""
    for top in range(0, len(is_open), down):
        band = is_open[top : top + down]
        columns = np.flatnonzero(band.any(0))
        if across is None and len(columns):
            columns = np.arange(columns[0], columns[-1] + 1)
        step = across or len(keys.size)
        for first in range(0, len(columns), step):
            for run in keys.runs(columns[first : first + step]):
                if rows := np.flatnonzero(band[:, run.blocks].any(1)).tolist():
                    yield slice(top + rows[0], top + rows[-1] + 1), run


def _by_block(reduce: Callable[..., Tensor], x: Tensor, dim: int, size: int) -> Tensor:
    """Reduces each `size` elements along the negative `dim`. The last block may be short."""
    count, rest = divmod(x.shape[dim], size)
    parts = [reduce(x.narrow(dim, 0, count * size).unflatten(dim, (count, size)), dim)]
    return torch.cat([*parts, reduce(x.narrow(dim, count * size, rest), dim, True)], dim) if rest else parts[0]
