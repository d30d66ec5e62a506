"""Times the variants of one job against a baseline, and prints the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .harness import Ratio, Timings, interleave, print_table, verdict
from .libraries import PEERS, SHARDWISE, Failure, Run

Step = Callable[[], object]
Combine = Callable[[Sequence[Timings]], Timings]
Headlines = dict[str, dict[str, Ratio | None]]
"""Each library's ratio, by job. None stands for a peer that could not do the job; one that was not tried is absent."""


@dataclass(frozen=True)
class Variant:
    name: str
    library: str
    build: Callable[[], Step]
    """On every rank: makes the step, and checks its values and gradients."""


@dataclass(frozen=True)
class Figure:
    milliseconds: float
    ratio: Ratio


@dataclass(frozen=True)
class Comparison:
    results: dict[Variant, Figure | Failure]

    def show(self, title: str, subject: str = "", target: float | None = None, unit: str = "ms") -> None:
        """`target` is a limit to the ratio of the variant called `subject`."""
        rows, scale = [], {"ms": 1, "µs": 1e3}[unit]
        for variant, result in self.results.items():
            if isinstance(result, Failure):
                rows.append([variant.name, "", "", result.reason])
            else:
                note = verdict(result.ratio, target) if target and variant.name == subject else ""
                rows.append([variant.name, f"{scale * result.milliseconds:,.2f}", result.ratio, note])
        print_table(title, ["Variant", unit, "Ratio", "Target, or why no figure"], rows)

    def headline(self, subject: str) -> dict[str, Ratio | None]:
        """The ratio of `subject`, beside that of each peer's fastest variant."""
        timed = {variant: result.ratio for variant, result in self.results.items() if isinstance(result, Figure)}
        fastest = {peer: min((r for v, r in timed.items() if v.library == peer), default=None) for peer in PEERS}
        return {SHARDWISE: next(ratio for variant, ratio in timed.items() if variant.name == subject), **fastest}


def compare(
    run: Run,
    variants: Sequence[Variant],
    rounds: int,
    calls: int = 1,
    combine: Combine = Timings.of_slowest,
) -> Comparison:
    """The first variant is the baseline. Each of a peer's variants runs apart, in turns with its own run of that."""
    baseline, *others = variants
    together = [baseline, *(variant for variant in others if variant.library not in PEERS)]
    timings = combine(run(SHARDWISE, _timed, together, rounds, calls))
    results: dict[Variant, Figure | Failure] = {variant: _figure(timings, variant, baseline) for variant in together}
    for variant in variants:
        if variant not in together:
            results[variant] = apart(run, baseline, variant, rounds, calls, combine)
    return Comparison(results)


def apart(
    run: Run, baseline: Variant, variant: Variant, rounds: int, calls: int = 1, combine: Combine = Timings.of_slowest
) -> Figure | Failure:
    """Time a peer's variant on the peer's own ranks, for a third of the rounds."""
    # The peer is built first, so that a failure does not wait for the baseline to compile.
    ranks = run(variant.library, _timed, [variant, baseline], max(rounds // 3, 2), calls)
    return ranks if isinstance(ranks, Failure) else _figure(combine(ranks), variant, baseline)


def _figure(timings: Timings, variant: Variant, baseline: Variant) -> Figure:
    return Figure(timings.milliseconds(variant.name), timings.ratio(variant.name, baseline.name))


def _timed(variants: Sequence[Variant], rounds: int, calls: int) -> Timings:
    return interleave({variant.name: variant.build() for variant in variants}, rounds, calls)
