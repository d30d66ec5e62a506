"""The result of one run, and the file that keeps results from call to call."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from tests.long_runs import read_results, write_results
from tests.models.case import Case

Verdict = Literal["right", "WRONG", "error", "crash", "hang", "no compile"]
"""The last one means that the plain model does not compile either."""


@dataclass(frozen=True)
class Gather:
    op: str
    site: str
    bytes: int


@dataclass
class Result:
    """The lists of numbers have one entry per rank."""

    verdict: Verdict
    message: str = ""
    details: str = ""
    gathers: list[Gather] = field(default_factory=list)
    bound_used: float = 0.0
    seconds: float = 0.0
    sent_forward: list[int] = field(default_factory=list)
    sent_backward: list[int] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)
    """Empty for a compiled run."""
    saved_whole: int = 0

    @property
    def saved_ratio(self) -> float:
        return sum(self.saved) / self.saved_whole

    def passes(self, case: Case) -> bool:
        return self.verdict in ("right", "no compile") and all(gather.op in case.gathers for gather in self.gathers)


Results = dict[tuple[str, str, str], Result]
"""By case, mode and split."""


def load(path: Path) -> Results:
    results = {}
    for key, fields in read_results(path).items():
        name, mode, split = key.split()
        results[name, mode, split] = Result(**fields | {"gathers": [Gather(**one) for one in fields["gathers"]]})
    return results


def merge(path: Path, new: Results) -> None:
    write_results(path, {" ".join(key): asdict(one) for key, one in (load(path) | new).items()})
