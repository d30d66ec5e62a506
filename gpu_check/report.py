"""The report, as Markdown."""

import os
import platform
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from gpu_check.compare import ERROR_FACTOR, PRECISIONS
from gpu_check.runner import FIRST, TOO_LATE, Measured, Ranks, Result
from gpu_check.steps import StepCost
from gpu_check.timing import RANKS, Cost, Kernels

STEP_COLUMNS = ["Model", "Mode", "Whole input", "Ratio", "Step ms", "Host ms", "Kernels' ms", "Launches"]
LISTED_OPS = 10


def machine() -> str:
    software = f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores"
    if not torch.cuda.device_count():
        return f"NO GPU: this ran on the CPU, and shows nothing about CUDA or NCCL. {software}."
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, NCCL {nccl}, {software}."


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _timing_name(key: tuple[str, str]) -> str:
    return f"timing {', '.join(key)}"


def _step_row(key: tuple[str, str], cost: StepCost) -> list[str]:
    def both(figure: Callable[[str], object], form: str) -> str:
        return f"{figure('split'):{form}} / {figure('plain'):{form}}"

    row = [*key, " x ".join(map(str, cost.shape)), str(cost.timings.ratio("split", "plain"))]
    row += [both(cost.timings.milliseconds, ".1f"), both(cost.host_ms.__getitem__, ".1f")]
    if not cost.kernels:
        return [*row, "", ""]
    return [*row, both(lambda v: cost.kernels[v].total_ms, ".1f"), both(lambda v: cost.kernels[v].total_launches, "d")]


def _excess_rows(name: str, split: Kernels, plain: Kernels) -> list[list[str]]:
    """The ops whose time differs most. Those that take less are listed too, since others do their work."""
    excess = {op: split.ms.get(op, 0) - plain.ms.get(op, 0) for op in split.ms | plain.ms}
    largest = sorted(excess, key=lambda op: -abs(excess[op]))[:LISTED_OPS]
    return [
        [name, op, f"{excess[op]:+.2f}", f"{split.launches.get(op, 0):g} / {plain.launches.get(op, 0):g}"]
        for op in sorted(largest, key=lambda op: -excess[op])
    ]


@dataclass
class Report:
    """All that is planned counts as not run until it has a result, so the report holds at any moment."""

    sets: Sequence[Ranks]
    names: Sequence[str]
    jobs: Sequence[str]
    timings: Sequence[tuple[str, str]]
    checks: dict[tuple[Ranks, str, str], Result] = field(default_factory=dict)
    """By ranks, name and precision."""
    others: dict[str, Result] = field(default_factory=dict)
    """Of jobs under torchrun, and of timings that have no figures."""
    costs: dict[tuple[str, str], Sequence[Cost]] = field(default_factory=dict)
    steps: dict[tuple[str, str], StepCost] = field(default_factory=dict)

    def __post_init__(self) -> None:
        planned = [(ranks, name) for ranks in self.sets for name in self.names if name in FIRST or not ranks.first_only]
        self.checks = {(*key, precision): TOO_LATE for key in planned for precision in PRECISIONS}
        self.others = dict.fromkeys([*self.jobs, *map(_timing_name, self.timings)], TOO_LATE)

    def add_timing(self, key: tuple[str, str], found: Measured | Result) -> None:
        if isinstance(found, Result):
            self.others[_timing_name(key)] = found
            return
        del self.others[_timing_name(key)]
        if isinstance(found, StepCost):
            self.steps[key] = found
        else:
            self.costs[key] = found

    @property
    def results(self) -> dict[str, Result]:
        checks = {f"{name}, {precision}, {ranks}": found for (ranks, name, precision), found in self.checks.items()}
        return checks | self.others

    def summary(self) -> str:
        counts = Counter(result.verdict for result in self.results.values())
        found = f"{counts['ok']} passed, {counts['FAILED']} failed"
        return f"{found}, {counts['left out']} left out, {counts['not run']} not run"

    def text(self, seconds: float) -> str:
        failures = [f"### {name}\n\n```\n{r.details}\n```" for name, r in self.results.items() if r.verdict == "FAILED"]
        reasons = sorted({f"- Left out: {r.details}." for r in self.checks.values() if r.verdict == "left out"})
        others = [[name, r.verdict, r.details * (r.verdict != "FAILED")] for name, r in self.others.items()]
        profiled = {name: cost.kernels for (name, _), cost in self.steps.items() if cost.kernels}
        excess = [row for name, kernels in profiled.items() for row in _excess_rows(name, **kernels)]
        parts = [
            "# shardwise GPU check",
            f"{machine()}\n{self.summary()}, in {seconds:.0f} s.",
            "## Checks",
            f"Each cell has {' / '.join(PRECISIONS)}. A number is the largest error as a share of its bound, which is "
            f"{ERROR_FACTOR} times one process's own distance from float64 for a layer or model.",
            _table(["Check, by ranks", *map(str, self.sets)], [self._row(name) for name in self.names]),
            "\n".join(reasons),
            "## Jobs",
            _table(["Job", "Result", "Details"], others),
            "## Whole models",
            "Forward and backward of one of 2 ranks in bfloat16, without its collectives, as split / plain on half of "
            "the input. The ratio is the median of its rounds, with their range.",
            _table(STEP_COLUMNS, [_step_row(*item) for item in self.steps.items()]),
            "The ops whose kernels differ most in the eager step:",
            _table(["Model", "Op", "Excess ms", "Launches"], excess),
            "## Hot layers",
            f"Forward and backward of one of {RANKS} ranks, without its collectives, as split / plain on one piece.",
            _table(["Layer", "Precision", "Device ms", "Ratio", "Launches", "Host ms"], self._cost_rows()),
            *(["## Failures", *failures] if failures else []),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _row(self, name: str) -> list[str]:
        def cell(result: Result | None) -> str:
            if result is None:
                return "-"
            return result.verdict if result.share is None else f"{result.share:.2f}"

        cells = [" / ".join(cell(self.checks.get((ranks, name, p))) for p in PRECISIONS) for ranks in self.sets]
        return [name, *cells]

    def _cost_rows(self) -> list[list[str]]:
        return [
            [
                *key,
                f"{split.device_ms:.2f} / {plain.device_ms:.2f}",
                f"{split.device_ms / plain.device_ms:.2f}" if plain.device_ms else "no kernel was recorded",
                f"{split.launches} / {plain.launches}",
                f"{split.host_ms:.2f} / {plain.host_ms:.2f}",
            ]
            for key, (split, plain) in self.costs.items()
        ]
