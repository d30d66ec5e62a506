"""Load balancing decides which rank computes each block of queries, and in which stage it fetches each KV block.

Every rank works this out for all ranks, and must find the same answer, so the loads are summed as integers. It goes
through the ranks one at a time and keeps only its own messages, so it never holds a table of all ranks and all blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise._ops.attention.blocks import BlockGrid, Blocks, Integers, positions_by_label

UNEVEN = 1.05
"""Queries are offloaded only if some rank has more than this multiple of the mean work."""
EVEN = 1.02
"""Offloading stops when no rank has more than this multiple of the mean work."""
WORTH_MOVING = 128
"""A query that reads fewer keys than this is quicker to compute than to send."""
NEVER = -1
"""This stage number marks a KV block that is not fetched."""


Reads = Callable[[Integers], NDArray[np.uint8]]
"""This function maps blocks of queries to their relative work against every block of keys."""


class Assignment(NamedTuple):
    """An assignment says who computes each block of queries, and when KV blocks travel to and from this rank."""

    workers: Integers
    """For each block of queries, this is the rank that computes it."""
    loads: Integers
    """For each rank, this is proportional to the number of scores that it computes."""
    fetched: Integers
    """For each rank, this is how many of its peers' keys it reads."""
    fetch_stage: Integers
    """For each KV block, this is the stage in which this rank fetches it. It is `NEVER` if own or skipped."""
    send_stage: Integers
    """For each peer and each of this rank's KV blocks, this is the stage in which the peer fetches it."""
    stage_count: int


def assign(grid: BlockGrid, reads: Reads, ranks: int, this_rank: int, may_offload: bool) -> Assignment:
    """Share out the work among `ranks` ranks. Without `may_offload`, every rank computes its own queries."""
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
    """Return the rank that computes each block of queries, after greedy balancing.

    The busiest rank repeatedly offloads its most expensive blocks to the idlest, since that sends the fewest rows.
    """
    loads = _totals(owners, costs, ranks)
    mean = sum(loads.tolist()) / ranks
    if loads.max() <= UNEVEN * mean:
        return owners
    workers, cost_of = owners.copy(), costs.tolist()
    costliest_first = np.argsort(costs, kind="stable")[::-1]
    costliest_first = costliest_first[may_offload[costliest_first]]
    spare = [costliest_first[positions].tolist() for positions in positions_by_label(owners[costliest_first], ranks)]
    may_give = loads > mean
    while may_give.any():
        busiest, idlest = int((loads * may_give).argmax()), int(loads.argmin())
        high, low = int(loads[busiest]), int(loads[idlest])
        if high <= EVEN * mean:
            break
        helpful = [block for block in spare[busiest] if low + cost_of[block] < high]
        may_give[busiest] = bool(helpful)
        for count, block in enumerate(helpful):
            if count and cost_of[block] / 2 > min(high - mean, mean - low):
                break
            workers[block] = idlest
            spare[busiest].remove(block)
            high, low = high - cost_of[block], low + cost_of[block]
        loads[busiest], loads[idlest] = high, low
    return workers


def _progress(keys: Blocks, backwards: Integers, work: Integers, rank: int) -> NDArray[np.float64]:
    """Return, for each KV block, how far from 0 to 1 `rank` is through its fetches when it gets it, or `NEVER`.

    Each rank starts with the rank before it, as in a ring, so that all send at once. `backwards` lists the blocks with
    the last rank's first.
    """
    after, from_own = len(backwards) - keys.owner.searchsorted([rank + 1, rank])
    blocks = np.concatenate([backwards[from_own:], backwards[:after]])
    blocks, progress = blocks[work[blocks] > 0], np.full(len(work), float(NEVER))
    # Stages are as alike as they can be in both work and bytes.
    progress[blocks] = sum((x.cumsum() - x / 2) / x.sum() for x in (work[blocks], keys.size[blocks])) / 2
    return progress
