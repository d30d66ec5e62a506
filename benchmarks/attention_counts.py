"""The pairs that each rank computes and the rows that travel, counted from attention's schedule for many ranks."""

import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwise._ops.attention.balance import assign
from shardwise._ops.attention.blocks import BlockGrid, Blocks, readers

from .harness import print_table

TOKENS, WINDOW = 131_072, 4096
DOCUMENTS = 0.05, 0.47, 0.5, 0.62, 0.66, 0.9
"""Where each but the last ends, as a share of the sequence."""
MASKS = "causal", "window", "documents"


class Counts(NamedTuple):
    busiest: float
    """The most pairs on one rank, to the mean."""
    pairs: float
    """Those in the blocks that are computed, to those that the mask leaves."""
    keys: float
    """The rows of keys that travel, to those of a ring that passes all keys to all ranks."""
    queries: float
    """The share of the queries that moves."""


def counts_for(mask: str, ranks: int, even: bool, tokens: int = TOKENS) -> Counts:
    """Uneven pieces are cut at random, so some are several times the mean and some nearly empty."""
    cuts = [tokens * i // ranks for i in range(1, ranks)] if even else random.Random(1).sample(range(tokens), ranks - 1)
    blocks = Blocks.of([slice(*ends) for ends in pairwise([0, *sorted(cuts), tokens])])
    grid, rows = BlockGrid(blocks, blocks), np.arange(tokens)
    starts = (np.array([0, *DOCUMENTS]) * tokens).astype(np.int64)
    lowest = {
        "causal": 0 * rows,
        "window": (rows - WINDOW + 1).clip(0),
        "documents": starts[starts.searchsorted(rows, "right") - 1],
    }[mask]
    ends = np.stack([blocks.first, blocks.last], 1)
    found = assign(
        grid, lambda chosen: readers(grid.band(lowest[ends[chosen]], ends[chosen])), ranks, 0, may_offload=True
    )
    loads = found.loads
    return Counts(
        loads.max() / loads.mean(),
        loads.sum() / (rows - lowest + 1).sum(),
        found.fetched.sum() / (tokens * (ranks - 1)),
        blocks.size[found.workers != blocks.owner].sum() / tokens,
    )


def print_counts() -> None:
    rows = [
        [mask, str(ranks), *(f"{a:.2f}, {b:.2f}" for a, b in zip(*(counts_for(mask, ranks, x) for x in (True, False))))]
        for mask in MASKS
        for ranks in (2, 3, 8, 64)
    ]
    print_table(
        f"Attention's schedule for {TOKENS:,} tokens, with even pieces and with random ones",
        ["Mask", "Ranks", "Busiest rank", "Pairs computed", "Keys sent", "Queries moved"],
        rows,
    )
