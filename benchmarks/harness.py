"""Times variants against each other on every rank, and prints tables.

A shared machine changes speed from second to second. So each round runs every variant, in an order
that rotates, and a ratio is the median of the rounds' own ratios.
"""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shardwise._testing import RankPool

DEVICE_TYPE = RankPool(2).device_type


def rank_counts(*wanted: int) -> list[int]:
    """A table must not mix devices."""
    return [count for count in wanted if DEVICE_TYPE in ("cpu", RankPool(count).device_type)]


@dataclass(frozen=True)
class Timings:
    """Seconds per call of each variant, round by round."""

    seconds: dict[str, list[float]]

    @classmethod
    def of_slowest(cls, ranks: Sequence["Timings"]) -> "Timings":
        """A round is over when its last rank is done."""
        names = ranks[0].seconds
        return cls({name: list(map(max, zip(*(rank.seconds[name] for rank in ranks)))) for name in names})

    def milliseconds(self, name: str) -> float:
        return 1e3 * statistics.median(self.seconds[name])

    def ratio(self, name: str, baseline: str) -> float:
        return statistics.median(a / b for a, b in zip(self.seconds[name], self.seconds[baseline]))


def interleave(variants: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> Timings:
    """On every rank: time `calls` calls of each variant per round, after one round of warming up."""
    names = list(variants)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(1 + rounds):
        for position in range(len(names)):
            name = names[(round_index + position) % len(names)]
            dist.barrier()
            began = _clock()
            for _ in range(calls):
                variants[name]()
            seconds[name].append((_clock() - began) / calls)
    return Timings({name: samples[1:] for name, samples in seconds.items()})


def awaited(result: torch.Tensor) -> torch.Tensor:
    """Read one element, so that a result which waits at first use has really arrived."""
    result[(0,) * result.ndim].item()
    return result


def verdict(value: float, limit: float) -> str:
    return f"at most {limit:.2f}: {'met' if value <= limit else 'MISSED'}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print Markdown that also lines up in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    print(f"\n{title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |", flush=True)


def describe_machine() -> str:
    ranks = "CPU ranks on gloo"
    if DEVICE_TYPE == "cuda":
        ranks = f"{torch.cuda.device_count()} of {torch.cuda.get_device_name()} on {RankPool(2).backend}"
    return (
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, "
        f"{os.cpu_count()} cores, {ranks}, one thread a rank"
    )


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
