"""Searches for the fewest ranks, and the dims to split over them, with which a step fits into a device."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from shardwise._errors import ShardError
from shardwise._tools.estimate import Plan
from shardwise._tools.sites import Site
from shardwise._tools.text import amount, counted

MOST_RANKS, MOST_DIMS = 1024, 3
STALLED = 0.9
"""The search ends where twice the ranks leave more than this of the peak."""

Dims = tuple[int, ...]
"""These are the tensor dims to split, one for each mesh dim."""


def recommend(attempt: Callable[[Dims, tuple[int, ...]], Plan], shape: Sequence[int], memory: float) -> Plan:
    """Return the best plan for a device with `memory` bytes, with advice.

    `attempt(dims, mesh_shape)` plans a split of the step's first tensor, which has `shape`.
    """
    longest = sorted(range(len(shape)), key=lambda dim: -shape[dim])[:MOST_DIMS]
    before = best = attempt((longest[0],), (1,))
    ranks = 1
    while best.peak > memory and 2 * ranks <= MOST_RANKS:
        # No fewer ranks could do.
        ranks = min(max(2 * ranks, 2 ** math.ceil(math.log2(before.peak / memory)) if ranks == 1 else 0), MOST_RANKS)
        ranks = min(ranks, 2 ** int(math.log2(math.prod(shape[dim] for dim in longest[:2]))))
        found = list(_attempts(attempt, shape, longest, ranks)) if ranks > math.prod(best.shape) else []
        fitting = [plan for plan in found if plan.peak <= memory]
        better = min(fitting, key=lambda p: p.bytes) if fitting else min(found, key=lambda p: p.peak, default=None)
        if better is None or (not fitting and better.peak > STALLED * best.peak):
            break
        before, best = best, better
    return dataclasses.replace(best, advice=[_verdict(best, memory), *_limits(before, best)])


def _attempts(
    attempt: Callable[[Dims, tuple[int, ...]], Plan], shape: Sequence[int], dims: list[int], ranks: int
) -> Iterator[Plan]:
    rows = 2 ** (int(math.log2(ranks)) // 2)
    options: list[tuple[Dims, tuple[int, ...]]] = [((dim,), (ranks,)) for dim in dims]
    options += [(pair, (ranks // rows, rows)) for pair in combinations(dims[:2], 2) if rows > 1]
    for split, mesh in options:
        if all(shape[dim] >= count for dim, count in zip(split, mesh, strict=True)):
            try:
                yield attempt(split, mesh)
            except ShardError:  # it ran on one rank, so only this split is at fault
                continue


def _verdict(plan: Plan, memory: float) -> str:
    ranks, peak = math.prod(plan.shape), f"{amount(plan.peak)} of {amount(int(memory))}"
    if ranks == 1:
        return f"The step needs {peak} on one rank." + " No split lowers that." * (plan.peak > memory)
    how = f"dim={plan.dim} over {counted(ranks, 'rank')}" + f" as {plan.shape}" * (len(plan.shape) > 1)
    return f"Split {how}: it needs {peak}." if plan.peak <= memory else f"No split fits. The best, {how}, needs {peak}."


def _held(plan: Plan) -> Counter[Site]:
    fullest = max(plan.ranks.values(), key=lambda rank: rank.peak)
    return Counter({held.site: held.bytes for held in fullest.memory})


def _limits(fewer: Plan, more: Plan) -> list[str]:
    """Return advice that names the lines whose memory is much the same with `fewer` ranks and with `more`."""
    if fewer is more:
        return []
    earlier, stuck = _held(fewer), Counter[str]()
    for site, count in _held(more).items():
        if count > 0.75 * earlier.get(site, math.inf):
            stuck[site.place if site.file else site.module] += count
    worst = [f"{place} {amount(count)}" for place, count in stuck.most_common(5) if count > more.peak / 100]
    return [f"More ranks do not lower: {', '.join(worst)}."] if worst else []
