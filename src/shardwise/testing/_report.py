"""What became of each rank in a call that failed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RankReport:
    """How one rank's call ended, with its traceback or, if it crashed or hung, its stack."""

    outcome: Literal["returned", "raised", "crashed", "hung"]
    details: str = ""


class RankError(RuntimeError):
    """A call failed on at least one rank. `reports[rank]` says what became of each."""

    def __init__(self, reports: Sequence[RankReport]) -> None:
        self.reports = tuple(reports)
        super().__init__(self.reports)

    def __str__(self) -> str:
        summary = ", ".join(f"rank {rank} {report.outcome}" for rank, report in enumerate(self.reports))
        ranks_by_report: dict[RankReport, list[str]] = {}
        for rank, report in enumerate(self.reports):
            if report.details:
                ranks_by_report.setdefault(report, []).append(f"rank {rank}")
        sections = [
            f"--- {', '.join(ranks)} {report.outcome} ---\n{report.details.rstrip()}"
            for report, ranks in ranks_by_report.items()
        ]
        return "\n\n".join([summary, *sections])
