"""Which rank works on each block of queries, and in which stage it fetches each block of keys that those read.

Every rank works this out for all ranks, and must find the same. So no sum here is of floating-point numbers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise._ops.attention.blocks import Grid, Integers

UNEVEN = 1.05
"""Queries move only if a rank has more than this much of the mean work."""
EVEN = 1.02
"""They then move until none has more than this."""
WORTH_MOVING = 128
"""A query that reads fewer keys is quicker to work on than to send."""
NEVER = -1


class Assignment(NamedTuple):
    workers: Integers
    """For each block of queries."""
    stages: Integers
    """For each rank and block of keys. `NEVER` for its own, and for those that it does not read."""
    work: Integers
    """For each rank and block of keys, proportional to the scores that it computes."""

    @property
    def stage_count(self) -> int:
        return int(self.stages.max(initial=NEVER)) + 1


def assign(grid: Grid, reads: NDArray[np.uint8], ranks: int, movable: bool) -> Assignment:
    """`reads` is proportional to the work for a pair in each block."""
    queries, keys = grid
    workers = queries.owner
    if movable:
        keys_read = np.einsum("qk,k->q", reads, keys.size)
        worth_it = keys_read >= WORTH_MOVING * max(int(reads.max(initial=0)), 1)
        workers = _balanced(workers, keys_read * queries.size, worth_it, ranks)
    mine = (workers == rank for rank in range(ranks))
    work = np.stack([np.einsum("q,qk->k", queries.size[rows], reads[rows]) for rows in mine]) * keys.size
    return Assignment(workers, _staged(grid, work), work)


def _balanced(owners: Integers, costs: Integers, movable: NDArray[np.bool_], ranks: int) -> Integers:
    """The busiest rank lends its dearest blocks to the idlest, again and again. Those are the fewest rows to send."""
    loads = [int(costs[owners == rank].sum()) for rank in range(ranks)]
    mean = sum(loads) / ranks
    if max(loads) <= UNEVEN * mean:
        return owners
    workers, price = owners.copy(), costs.tolist()
    dearest_first = np.argsort(costs, kind="stable")[::-1]
    spare = [dearest_first[(movable & (owners == rank))[dearest_first]].tolist() for rank in range(ranks)]
    lenders = [rank for rank in range(ranks) if loads[rank] > mean]
    while lenders:
        busiest, idlest = max(lenders, key=loads.__getitem__), loads.index(min(loads))
        if loads[busiest] <= EVEN * mean:
            break
        helpful = [block for block in spare[busiest] if loads[idlest] + price[block] < loads[busiest]]
        if not helpful:
            lenders.remove(busiest)
        for count, block in enumerate(helpful):
            if count and price[block] / 2 > min(loads[busiest] - mean, mean - loads[idlest]):
                break
            workers[block] = idlest
            spare[busiest].remove(block)
            loads[busiest] -= price[block]
            loads[idlest] += price[block]
    return workers


def _staged(grid: Grid, work: Integers) -> Integers:
    """A stage brings about one piece of keys. Each rank starts with the rank before it, so that all send at once."""
    keys, ranks = grid.keys, len(work)
    fetched = (work > 0) & (keys.owner != np.arange(ranks)[:, None])
    stages = np.full(work.shape, NEVER)
    if not fetched.any():
        return stages
    largest_piece = max(int(keys.size[keys.owner == rank].sum()) for rank in range(ranks))
    count = -(-int((fetched @ keys.size).max()) // largest_piece)
    for rank in range(ranks):
        blocks = np.flatnonzero(fetched[rank])
        blocks = blocks[np.argsort((rank - keys.owner[blocks]) % ranks, kind="stable")]
        # Stages are as alike as they can be in both work and bytes.
        done = sum((x.cumsum() - x / 2) / x.sum() for x in (work[rank, blocks], keys.size[blocks])) / 2
        stages[rank, blocks] = np.minimum(done * count, count - 1)
    return stages
