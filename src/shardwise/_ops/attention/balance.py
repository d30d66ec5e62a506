"""Which rank works on each block of queries, and in which stage it fetches each block of keys that those read.

Every rank works this out for all ranks, and must find the same. So no sum here is of floating-point numbers. It goes
through the ranks one at a time and keeps only its own messages, so it never holds a table of all ranks and all blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise._ops.attention.blocks import BlockGrid, Blocks, Integers, positions_by_label

UNEVEN = 1.05
"""Queries move only if a rank has more than this much of the mean work."""
EVEN = 1.02
"""They then move until none has more than this."""
WORTH_MOVING = 128
"""A query that reads fewer keys is quicker to work on than to send."""
NEVER = -1


Reads = Callable[[Integers], NDArray[np.uint8]]
"""Gives, for these blocks of queries and every block of keys, a number that is proportional to the work for a pair."""


class Assignment(NamedTuple):
    workers: Integers
    """The rank that works on each block of queries."""
    loads: Integers
    """For each rank, a number that is proportional to the scores that it computes."""
    fetched: Integers
    """How many of its peers' keys each rank reads."""
    fetch_stage: Integers
    """The stage in which this rank fetches each block of keys. `NEVER` for its own, and for those that it skips."""
    send_stage: Integers
    """The same for each rank, and this rank's blocks of keys only."""
    stage_count: int


def assign(grid: BlockGrid, reads: Reads, ranks: int, this_rank: int, may_offload: bool) -> Assignment:
    """Shares out the work among `ranks` ranks, of which this one is number `this_rank`."""
    queries, keys = grid
    workers = queries.owner
    if may_offload:
        keys_read, most = np.zeros_like(queries.size), 1
        for blocks in positions_by_label(queries.owner, ranks):
            rows = reads(blocks)
            keys_read[blocks], most = np.einsum("qk,k->q", rows, keys.size), int(rows.max(initial=most))
        workers = _balanced(workers, keys_read * queries.size, keys_read >= WORTH_MOVING * most, ranks)

    loads, fetched, own = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64), np.flatnonzero(keys.owner == this_rank)
    backwards, send_stage, furthest = np.argsort(-keys.owner, kind="stable"), np.empty((ranks, len(own))), float(NEVER)
    for rank, blocks in enumerate(positions_by_label(workers, ranks)):
        work = np.einsum("q,qk->k", queries.size[blocks], reads(blocks)) * keys.size
        progress = _progress(keys, backwards, work, rank)
        loads[rank], fetched[rank], send_stage[rank] = work.sum(), keys.size @ (progress != NEVER), progress[own]
        furthest = progress.max(initial=furthest)
        if rank == this_rank:
            fetch_stage = progress
    # A stage brings about one piece of keys.
    count = -(-int(fetched.max()) // max(int(_totals(keys.owner, keys.size, ranks).max()), 1))

    def stages(progress: NDArray[np.float64]) -> Integers:
        return np.where(progress == NEVER, NEVER, np.minimum(progress * count, count - 1)).astype(np.int64)

    return Assignment(
        workers, loads, fetched, stages(fetch_stage), stages(send_stage), int(stages(np.array(furthest))) + 1
    )


def _totals(owners: Integers, values: Integers, ranks: int) -> Integers:
    totals = np.zeros(ranks, np.int64)
    np.add.at(totals, owners, values)
    return totals


def _balanced(owners: Integers, costs: Integers, may_offload: NDArray[np.bool_], ranks: int) -> Integers:
    """The busiest rank lends its dearest blocks to the idlest, again and again. Those are the fewest rows to send."""
    loads = _totals(owners, costs, ranks)
    mean = sum(loads.tolist()) / ranks
    if loads.max() <= UNEVEN * mean:
        return owners
    workers, price = owners.copy(), costs.tolist()
    dearest_first = np.argsort(costs, kind="stable")[::-1]
    dearest_first = dearest_first[may_offload[dearest_first]]
    spare = [dearest_first[positions].tolist() for positions in positions_by_label(owners[dearest_first], ranks)]
    may_give = loads > mean
    while may_give.any():
        busiest, idlest = int((loads * may_give).argmax()), int(loads.argmin())
        high, low = int(loads[busiest]), int(loads[idlest])
        if high <= EVEN * mean:
            break
        helpful = [block for block in spare[busiest] if low + price[block] < high]
        may_give[busiest] = bool(helpful)
        for count, block in enumerate(helpful):
            if count and price[block] / 2 > min(high - mean, mean - low):
                break
            workers[block] = idlest
            spare[busiest].remove(block)
            high, low = high - price[block], low + price[block]
        loads[busiest], loads[idlest] = high, low
    return workers


def _progress(keys: Blocks, backwards: Integers, work: Integers, rank: int) -> NDArray[np.float64]:
    """For each block of keys, how far from 0 to 1 `rank` is through its fetches when it gets that block, or `NEVER`.

    Each rank starts with the rank before it, so that all send at once. `backwards` lists the last rank's blocks first.
    """
    after, from_own = len(backwards) - keys.owner.searchsorted([rank + 1, rank])
    blocks = np.concatenate([backwards[from_own:], backwards[:after]])
    blocks, progress = blocks[work[blocks] > 0], np.full(len(work), float(NEVER))
    # Stages are as alike as they can be in both work and bytes.
    progress[blocks] = sum((x.cumsum() - x / 2) / x.sum() for x in (work[blocks], keys.size[blocks])) / 2
    return progress
