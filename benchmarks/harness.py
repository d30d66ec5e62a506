"""Times variants against each other on every rank, and prints tables.

A shared machine changes speed from second to second. So each round runs every variant, in an order
that rotates, and a ratio is the median of the rounds' own ratios. It is printed with their range.
"""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.distributed as dist

from shardwise.testing._pool import RankPool

DEVICE_TYPE = RankPool(2).device_type
FEWEST_ROUNDS = 5
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
"""With these, glibc reuses freed memory as a GPU's caching allocator does, so no step is timed with page faults."""


def timing_pool(size: int = 2, device_type: str = DEVICE_TYPE) -> RankPool:
    """Return ranks for measuring time. They keep what they free, so their resident memory means nothing."""
    return RankPool(size, device_type=device_type, env=KEEP_FREED_MEMORY)


def rank_counts(*wanted: int) -> list[int]:
    """A table must not mix devices."""
    return [count for count in wanted if DEVICE_TYPE in ("cpu", RankPool(count).device_type)]


class Ratio(float):
    """The median of several measurements of a ratio. `str` gives it with their range, as in "1.12 (1.08-1.19)"."""

    low: float
    high: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Ratio":
        ordered = sorted(samples)
        ratio = cls(statistics.median(ordered))
        ratio.low, ratio.high = ordered[0], ordered[-1]
        return ratio

    @classmethod
    def mean(cls, ratios: Iterable["Ratio"]) -> "Ratio":
        """Return the geometric mean of the medians. Its range is from the mean of the lows to that of the highs."""
        return cls.of(map(statistics.geometric_mean, zip(*((r.low, r, r.high) for r in ratios))))

    def times(self, factor: float) -> "Ratio":
        return Ratio.of(factor * value for value in (self.low, self, self.high))

    def inverse(self) -> "Ratio":
        return Ratio.of(1 / value for value in (self.low, self, self.high))

    def __str__(self) -> str:
        return f"{self:.2f} ({self.low:.2f}-{self.high:.2f})"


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

    def ratio(self, name: str, baseline: str) -> Ratio:
        return Ratio.of(a / b for a, b in zip(self.seconds[name], self.seconds[baseline]))


def interleave(
    variants: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1, seconds: float | None = None
) -> Timings:
    """On every rank: time `calls` calls of each variant per round, after one round of warming up.

    Once `seconds` have passed and there are `FEWEST_ROUNDS`, no further round begins.
    """
    names, first_began = list(variants), _clock()
    times: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(1 + rounds):
        if seconds is not None and round_index > FEWEST_ROUNDS:
            spent = torch.tensor(_clock() - first_began)
            dist.broadcast(spent, 0)
            if spent > seconds:
                break
        for position in range(len(names)):
            name = names[(round_index + position) % len(names)]
            dist.barrier()
            began = _clock()
            for _ in range(calls):
                variants[name]()
            times[name].append((_clock() - began) / calls)
    return Timings({name: samples[1:] for name, samples in times.items()})


def awaited(result: torch.Tensor) -> torch.Tensor:
    """Read one element, so that a result which waits at first use has really arrived."""
    result[(0,) * result.ndim].item()
    return result


def verdict(value: float, limit: float) -> str:
    return f"at most {limit:.2f}: {'met' if value <= limit else 'MISSED'}"


def start_table(title: str, header: Sequence[str], widths: Sequence[int]) -> Callable[[Sequence[object]], None]:
    """Print the head of a Markdown table that also lines up in a terminal, and return a function that prints a row.

    The columns for which `widths` has no entry are as wide as a ratio.
    """
    widths = [max(len(name), width) for name, width in zip_longest(header, widths, fillvalue=len(str(Ratio.of([1]))))]

    def print_row(row: Sequence[object]) -> None:
        cells = (str(cell).ljust(width) for cell, width in zip_longest(row, widths, fillvalue=""))
        print(f"| {' | '.join(cells)} |", flush=True)

    print(f"\n{title}\n")
    print_row(header)
    print_row(["-" * width for width in widths])
    return print_row


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_row = start_table(title, header, [max(len(str(cell)) for cell in column) for column in zip(header, *rows)])
    for row in rows:
        print_row(row)


def describe_machine() -> str:
    ranks = "CPU ranks on gloo"
    if DEVICE_TYPE == "cuda":
        ranks = f"{torch.cuda.device_count()} of {torch.cuda.get_device_name()} on {RankPool(2).backend}"
    return (
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, "
        f"{os.cpu_count()} cores, {ranks}, one thread a rank.\n"
        "A ratio of times is the median of its rounds, with the lowest and the highest in brackets."
    )


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
