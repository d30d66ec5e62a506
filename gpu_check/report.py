"""The report, as Markdown."""

import os
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from gpu_check.compare import ERROR_FACTOR, PRECISIONS
from gpu_check.runner import FIRST, TOO_LATE, Ranks, Result
from gpu_check.timing import RANKS, Cost


def machine() -> str:
    software = f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores"
    if not torch.cuda.device_count():
        return f"NO GPU: this ran on the CPU, and shows nothing about CUDA or NCCL. {software}."
    nccl = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, NCCL {nccl}, {software}."


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


@dataclass
class Report:
    """All that is planned counts as not run until it has a result, so the report holds at any moment."""

    sets: Sequence[Ranks]
    names: Sequence[str]
    jobs: Sequence[str]
    checks: dict[tuple[Ranks, str, str], Result] = field(default_factory=dict)
    """By ranks, name and precision."""
    others: dict[str, Result] = field(default_factory=dict)
    """Of jobs under torchrun, and of timings that have no figures."""
    costs: dict[tuple[str, str], Sequence[Cost]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        planned = [(ranks, name) for ranks in self.sets for name in self.names if name in FIRST or not ranks.first_only]
        self.checks = {(*key, precision): TOO_LATE for key in planned for precision in PRECISIONS}
        self.others = dict.fromkeys(self.jobs, TOO_LATE)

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
