"""This module builds a rank's schedule for ring attention: its stages, with the keys to fetch and the tiles to compute.

Unlike in a classic ring, keys go straight from their owner to the ranks that read them, and are not forwarded.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import numpy as np

from shardwise._cache import BoundedCache
from shardwise._collectives.send_plan import SendPlan
from shardwise._comm.groups import MESHES
from shardwise._layout import StaticLayout
from shardwise._layout.arranging import axes_on
from shardwise._ops.attention import balance
from shardwise._ops.attention.balance import Assignment
from shardwise._ops.attention.blocks import (
    FULL,
    PARTIAL,
    BlockGrid,
    BlockRun,
    Blocks,
    BlockSelection,
    Integers,
    States,
    StatesOf,
    Tile,
    TileCosts,
    Tiler,
    causal_tiles,
    cover_with_tiles,
    positions_by_label,
    readers,
)
from shardwise._ops.attention.places import Place, length_of, place_of, within
from shardwise._torch.dispatcher import disable_current_modes

CPU_CALL, DEVICE_CALL = 1 << 21, 1 << 33
"""Running and merging one more tile takes as long as this many scores of width 1."""
CPU_BIAS, DEVICE_BIAS = 1.3, 2.5
"""A score with a bias costs this many times as much. On a GPU, a bias rules out the flash kernel."""


class QueryRun(NamedTuple):
    """This is a run of queries that this rank computes."""

    place: Place
    """These are the queries' global indices."""
    rows: slice
    """These are their rows among this rank's own queries or, if `remote`, among those offloaded to it."""
    remote: bool


class KeyRun(NamedTuple):
    """This is a run of keys, with the tiles that read it."""

    place: Place
    """These are the keys' global indices."""
    rows: slice
    """These are their rows among the keys of the stage."""
    tiles: list[tuple[int, Tile]]
    """Each tile comes with the position of its run in `Schedule.queries`."""


class Stage(NamedTuple):
    """A stage is one step of the ring: one fetch of keys and values, and the work on them."""

    fetch: SendPlan | None
    """This brings the stage's keys. It is None if the stage works on this rank's own."""
    key_runs: list[KeyRun]


class Schedule(NamedTuple):
    """A schedule lists all that this rank sends, receives and computes in one pass."""

    queries: list[QueryRun]
    offload: SendPlan | None
    """This takes queries to the ranks that compute them. It is None if no queries move."""
    stages: list[Stage]
    """The first and the last stage use this rank's own queries and keys, to hide the first and last traffic."""
    summary: str


class RingGroup:
    """This is the group of ranks that pass keys and queries to one another in one call. It builds their schedules.

    They are the ranks along the mesh axes that split both the queries and the keys' sequence. All sizes are plain ints.
    """

    def __init__(
        self, ndim: int, rows: StaticLayout, keys: StaticLayout, numbers: Sequence[int], width: int, on_cpu: bool
    ):
        """Take the scores' shape, the two layouts' sizes and the pattern's own from `numbers`. `width` is a head's."""
        self.mesh, rest, row = MESHES[rows.mesh], iter(numbers), ndim - 2
        self.shape = shape = tuple(islice(rest, ndim))
        self.rows, self.keys = rows.unflatten(self.mesh, rest), keys.unflatten(self.mesh, rest)
        self.pattern_numbers = list(rest)
        self.axes = tuple(sorted(self.keys.split_axes & self.rows.split_axes))
        self.rank, members = self.mesh.index(self.axes), list(self.mesh.along(self.axes))
        with disable_current_modes():
            self.batch = [place_of(self.rows, dim, shape[dim]) for dim in range(row)]
            self.row_places = [place_of(self.rows, row, shape[-2], at) for at in members]
            self.key_places = [place_of(self.keys, row, shape[-1], at) for at in members]
        self.same_batch = set(self.axes) <= set(axes_on(self.rows, [row]))
        """This is true if all ranks have the same samples and heads, so that any can compute any row."""
        self.partial_layout = self.rows.summed_over(self.keys.split_axes - self.rows.split_axes)
        """The local results have this layout. It is partial where ranks must merge their results."""
        call, heads = CPU_CALL if on_cpu else DEVICE_CALL, math.prod(map(length_of, self.batch))
        self.costs = TileCosts(call / max(heads * width, 1), CPU_BIAS if on_cpu else DEVICE_BIAS)
        self.is_large = shape[-2] > 1 and math.prod(shape) * width >= call
        """This is true if skipping blocks may repay reading a mask's values. All ranks of the mesh agree on it."""
        self._schedules: BoundedCache[Hashable, Schedule] = BoundedCache(8)

    @cached_property
    def grid(self) -> BlockGrid:
        with disable_current_modes():
            return BlockGrid(Blocks.of(self.row_places), Blocks.of(self.key_places))

    def cached_schedule(self, key: Hashable, make: Callable[[], Schedule]) -> Schedule:
        return self._schedules.get(key) or self._schedules.store(key, make())

    def dense(self, causal: bool, masked: bool, may_offload: bool) -> Schedule:
        """Return the schedule that skips only what causality hides, for no mask or one whose values are not read."""

        def make() -> Schedule:
            if len(self.row_places) == 1 and not causal:
                return self._alone(masked)

            def states(chosen: BlockSelection) -> States:
                found = self.grid.uniform(PARTIAL if masked else FULL, chosen)
                return np.minimum(found, self.grid.causal(chosen)) if causal else found

            return self.schedule_for(states, may_offload, causal_tiles if causal and not masked else None)

        return self.cached_schedule((causal, masked, may_offload), make)

    def schedule_for(self, states: StatesOf, may_offload: bool, tiler: Tiler | None = None) -> Schedule:
        """Return the schedule of a pattern whose states every rank can evaluate for all queries."""
        assignment = self.assign(lambda chosen: readers(states(chosen)), may_offload)
        return self.build_schedule(assignment, lambda run: states(run.blocks), tiler)

    def assign(self, reads: balance.Reads, may_offload: bool) -> Assignment:
        return balance.assign(self.grid, reads, len(self.row_places), self.rank, may_offload and self.same_batch)

    def _alone(self, masked: bool) -> Schedule:
        """Return a schedule of one tile. It is cheap to make, since generation has new sizes at each token."""
        (rows,), (keys,) = self.row_places, self.key_places
        tile = Tile(slice(0, length_of(rows)), slice(0, length_of(keys)), masked)
        key_run = KeyRun(keys, tile.keys, [(0, tile)] if tile.rows.stop and tile.keys.stop else [])
        return Schedule([QueryRun(rows, tile.rows, False)], None, [Stage(None, [key_run])], "")

    def offload(self, assignment: Assignment) -> SendPlan | None:
        """Return the plan that sends queries to the ranks that compute them, or None if all stay."""
        queries, workers = self.grid.queries, assignment.workers
        if (workers == queries.owner).all():
            return None
        own, mine = queries.owner == self.rank, workers == self.rank
        sent = np.flatnonzero(own & ~mine)
        sent = sent[np.argsort(workers[sent], kind="stable")]
        return self._send_plan(queries, workers[sent], sent, np.flatnonzero(mine & ~own))

    def _send_plan(self, blocks: Blocks, peers: Integers, sent: Integers, got: Integers) -> SendPlan:
        """Plan to send each block of `sent` to the matching rank in the rising `peers`, and to fetch those in `got`."""
        leaving = [
            (peer, run.rows)
            for peer, positions in groupby(range(len(sent)), peers.tolist().__getitem__)
            for run in blocks.runs(sent[list(positions)])
        ]
        return SendPlan(self.mesh, self.axes, leaving, [(run.owner, run.rows) for run in blocks.runs(got)])

    def build_schedule(
        self, assignment: Assignment, states_in: Callable[[BlockRun], States], tiler: Tiler | None = None
    ) -> Schedule:
        """Turn an assignment into this rank's stages and tiles.

        `states_in` gives the states of a run of queries that this rank computes. If there is a `tiler`, it covers
        contiguous ranges without looking at their states.
        """
        (queries, keys), rank = self.grid, self.rank
        mine, own_rows = assignment.workers == rank, queries.owner == rank
        kept, remote = (queries.runs(np.flatnonzero(mine & side)) for side in (own_rows, ~own_rows))
        runs = [*kept, *remote]
        at = [*(run.rows for run in kept), *_one_after_another(remote)]
        with disable_current_modes():
            parts = [
                QueryRun(within(self.row_places[run.owner], run.rows), rows, run.owner != rank)
                for run, rows in zip(runs, at, strict=True)
            ]
        states = [states_in(run) for run in runs]

        def tiles(part: int, run: BlockRun, place: Place) -> list[Tile]:
            if tiler and isinstance(rows := parts[part].place, slice) and isinstance(place, slice):
                return tiler(rows, place)
            sizes = queries.size[runs[part].blocks], keys.size[run.blocks]
            return cover_with_tiles(states[part][:, :, run.blocks], *sizes, self.costs)

        def stage(chosen: Integers, workers: range, fetch: SendPlan | None = None) -> Stage:
            runs_of_keys, key_runs = keys.runs(chosen), []
            at = _one_after_another(runs_of_keys) if fetch else [run.rows for run in runs_of_keys]
            for run, rows in zip(runs_of_keys, at, strict=True):
                with disable_current_modes():
                    place = within(self.key_places[run.owner], run.rows)
                key_runs.append(KeyRun(place, rows, [(i, tile) for i in workers for tile in tiles(i, run, place)]))
            return Stage(fetch, key_runs)

        offload, own_keys, everyone = self.offload(assignment), np.flatnonzero(keys.owner == rank), range(len(runs))
        count, rows_kept = assignment.stage_count, int(queries.size[mine & own_rows].sum())
        early = self._done_early(own_keys, rows_kept) if offload or count else len(own_keys)
        stages = [stage(own_keys[:early], everyone[: len(kept)]), stage(own_keys, everyone[len(kept) :])]
        for got, sent in zip(
            positions_by_label(assignment.fetch_stage, count),
            positions_by_label(assignment.send_stage.ravel(), count),
            strict=True,
        ):
            peers, positions = np.unravel_index(sent, assignment.send_stage.shape)
            stages.append(stage(got, everyone, self._send_plan(keys, peers, own_keys[positions], got)))
        stages.append(stage(own_keys[early:], everyone[: len(kept)]))
        return Schedule(parts, offload, stages, self._summary(assignment))

    def _done_early(self, own: Integers, rows: int) -> int:
        """Return how many of this rank's KV blocks the first stage takes: half, if the work is worth more tiles."""
        return len(own) if rows * int(self.grid.keys.size[own].sum()) < 32 * self.costs.call else len(own) // 2

    def _summary(self, assignment: Assignment) -> str:
        queries, loads = self.grid.queries, assignment.loads
        if len(loads) == 1 or not loads.any():
            return ""
        moved = queries.size[assignment.workers != queries.owner].sum() / queries.size.sum()
        return f"{moved:.0%} of the queries move, busiest rank {loads.max() / loads.mean():.2f} of the mean"


def _one_after_another(runs: Sequence[BlockRun]) -> list[slice]:
    """Return the rows that the runs take up when they are concatenated."""
    sizes = [length_of(run.rows) for run in runs]
    return [slice(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


ring_group_for = lru_cache(maxsize=64)(RingGroup)
