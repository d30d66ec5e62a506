"""The parent's side: keeps one process for the references and two ranks, which start anew only after a failure."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from shardwise.testing._pool import RankError, RankPool
from tests.models.runner import GRACE, failure_of
from tests.models.zoo import rank
from tests.models.zoo.architecture import Architecture
from tests.models.zoo.results import Result


class Runner:
    """One process's results are kept in `references`, and those that are there already are used again."""

    def __init__(self, references: Path, timeout: float) -> None:
        self._references, self._timeout = references, timeout
        self._one, self._two = (RankPool(size, device_type="cpu", grace=GRACE) for size in (1, 2))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._one.close()
        self._two.close()

    def run(self, architecture: Architecture) -> Result:
        """In float32, a ReLU or a choice of experts may flip by rounding. So float64 decides if the results differ."""
        result = self._run(architecture, torch.float32)
        if result.verdict == "WRONG" and self._run(architecture, torch.float64).verdict == "right":
            return replace(result, verdict="right", message="", details="", in_float64=True)
        return result

    def _run(self, architecture: Architecture, dtype: torch.dtype) -> Result:
        reference = self._references / f"{architecture.name}.{dtype}.pt"
        try:
            if not reference.exists():
                self._one.run(rank.write_reference, architecture, dtype, reference, timeout=self._timeout)
        except RankError as error:
            verdict, message = failure_of(error)
            return Result(verdict, f"in one process: {message}", str(error))
        try:
            ranks = self._two.run(rank.run_split, architecture, dtype, reference, timeout=self._timeout)
        except RankError as error:
            return Result(*failure_of(error), str(error))
        return replace(
            next((one for one in ranks if one.verdict != "right"), ranks[0]),
            peak=max(one.peak for one in ranks),
            warnings=list(dict.fromkeys(warning for one in ranks for warning in one.warnings)),
            gathers={site: max(one.gathers.get(site, 0) for one in ranks) for site in ranks[0].gathers},
            seconds=sum(one.seconds for one in ranks),
        )
