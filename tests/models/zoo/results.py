"""The result for one architecture, the target that it is held to, and the file that keeps results."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from tests.long_runs import read_results, write_results
from tests.models.zoo.architecture import RECURRENT, Architecture

PEAK, SHARE = 0.62, 0.95
"""This share of the architectures that are not recurrent must peak no higher, and give no warning."""
BACKWARD = "in backward"
"""Stands for the line of a gather that no line of the model is running for."""


@dataclass
class Result:
    verdict: Literal["right", "WRONG", "error", "crash", "hang"]
    message: str = ""
    details: str = ""
    peak: float = 0.0
    """The higher rank's peak of activations, to one process's."""
    warnings: list[str] = field(default_factory=list)
    gathers: dict[str, int] = field(default_factory=dict)
    """The most bytes that a rank sent for each op and line that gathers, whether it warned or not."""
    collectives: int = 0
    error: float = 0.0
    """The largest relative error of a tensor, in float32."""
    in_float64: bool = False
    """Whether float32 rounded too coarsely to tell, so that the verdict is that of a run in float64."""
    seconds: float = 0.0
    """Of CPU time, for the split step on both ranks together."""

    @property
    def scales(self) -> bool:
        return self.verdict == "right" and self.peak <= PEAK and not self.warnings

    def passes(self, architecture: Architecture) -> bool:
        return self.verdict == "right" if architecture.kind == RECURRENT else self.scales


def meets_target(architectures: Iterable[Architecture], results: Mapping[str, Result]) -> bool:
    pairs = [(architecture, results[architecture.name]) for architecture in architectures]
    scaled = [result.scales for architecture, result in pairs if architecture.kind != RECURRENT]
    return all(result.verdict == "right" for _, result in pairs) and sum(scaled) >= SHARE * len(scaled)


def load(path: Path) -> dict[str, Result]:
    return {name: Result(**fields) for name, fields in read_results(path).items()}


def merge(path: Path, name: str, result: Result) -> None:
    write_results(path, read_results(path) | {name: asdict(result)})
