"""An exchange in which a rank has only a few peers, as in a halo or a ring. Its cost does not grow with the mesh."""

from collections.abc import Mapping
from functools import lru_cache

import torch.distributed as dist
from torch import Tensor

from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.exchange import announce, connect, post
from shardwise._comm.groups import team_of
from shardwise._comm.rows import start_rows
from shardwise._comm.transfer import PairwiseTransfer, Transfer
from shardwise._comm.watch import WATCHERS
from shardwise._layout import Grid

FEW_RANKS = 4
"""Up to this many, one all-to-all is quicker. It sends every rank a message, even an empty one."""

Counts = Mapping[int, int]
"""Elements for or from each peer, by its position along the axes, in rising order."""


def start_swap(
    grid: Grid, axes: tuple[int, ...], flat: Tensor, sent: Counts, got: Counts, snapshot: bool = False
) -> Transfer:
    """Send consecutive parts of `flat` to the peers in `sent`, and join those from the peers in `got`."""
    team = team_of(grid, axes, flat.device)
    if len(team.ranks) <= FEW_RANKS or not team.pairwise:
        counts = [side.get(position, 0) for side in (sent, got) for position in range(len(team.ranks))]
        return start_rows(grid, axes, flat, counts, snapshot)
    flat = without_lazy_signs(flat)
    flat = flat.clone() if snapshot else flat.contiguous()
    result, ranks = flat.new_empty(sum(got.values())), _ranks(grid, axes)
    connect(team, flat)
    if WATCHERS:
        to_ranks, from_ranks = ({ranks[position]: n for position, n in side.items()} for side in (sent, got))
        announce(team, flat, to_ranks, from_ranks)
    calls = [
        (call, part, ranks[position])
        for call, buffer, counts in ((dist.irecv, result, got), (dist.isend, flat, sent))
        if counts
        for position, part in zip(counts, buffer.split(list(counts.values())), strict=True)
        if part.numel()
    ]
    return PairwiseTransfer(post(calls, team), lambda leaving=flat: result, team, flat.device)  # type: ignore[misc]


@lru_cache(maxsize=256)
def _ranks(grid: Grid, axes: tuple[int, ...]) -> list[int]:
    return [grid.rank_at(at) for at in grid.along(axes)]
