"""What a step costs one rank in memory, time and messages, and the ranks' costs as ratios to one process's."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import nn

import shardwise
from tests.helpers.activations import activation_peak
from tests.helpers.traffic import Traffic, traffic

from .harness import Ratio


class Cost(NamedTuple):
    peak: int
    cpu_seconds: list[float]
    """The CPU time of each round, with that of the backend's threads."""
    wall_seconds: list[float]
    first: Traffic
    """What the first step sends. It also works out what later steps reuse."""
    later: Traffic
    gathers: int


class Ratios(NamedTuple):
    """The higher rank's figures to one process's."""

    peak: float
    cpu_time: Ratio
    wall_time: Ratio


def cost_of(
    step: Callable[[], object], model: nn.Module, rounds: int, check: Callable[..., None] | None = None
) -> Cost:
    """Run `step` once to warm up and `check` its result, `rounds` times for the clocks, and once for its peak."""
    with warnings.catch_warnings(record=True, action="always") as caught, traffic() as first:
        result = step()
    gathers = sum(warning.category is shardwise.GatherWarning for warning in caught)
    if check:
        check(result)
    cpu_seconds, wall_seconds = [], []
    for _ in range(rounds):
        cpu_began, wall_began = time.process_time(), time.perf_counter()
        step()
        cpu_seconds.append(time.process_time() - cpu_began)
        wall_seconds.append(time.perf_counter() - wall_began)
    model.zero_grad()
    with traffic() as later:
        peak = activation_peak(step, model.parameters())
    return Cost(peak, cpu_seconds, wall_seconds, first, later, gathers)


def to_one_process(ranks: Sequence[Cost], one: Cost) -> Ratios:
    def slowest(seconds: Iterable[list[float]], alone: list[float]) -> Ratio:
        return Ratio.of(max(times) / statistics.median(alone) for times in zip(*seconds, strict=True))

    return Ratios(
        max(rank.peak for rank in ranks) / one.peak,
        slowest((rank.cpu_seconds for rank in ranks), one.cpu_seconds),
        slowest((rank.wall_seconds for rank in ranks), one.wall_seconds),
    )
