"""The parent's side: starts new ranks for each run, outlives them, and joins their results."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from shardwise.testing._pool import RankError, RankPool
from tests.long_runs import cause_of
from tests.models import rank
from tests.models.case import Case
from tests.models.plan import SPLITS
from tests.models.results import Result
from tests.models.sites import headline

Returned = TypeVar("Returned")

GRACE = 10.0
"""Seconds for the other ranks to reach an error that one has raised."""


def run_case(case: Case, runs: Sequence[tuple[str, str]], timeout: float) -> Iterator[tuple[str, str, Result]]:
    """The mode, split and result of each run, as it ends."""

    def on_ranks(count: int, function: Callable[..., Returned], *args: Any) -> list[Returned]:
        with RankPool(count, grace=GRACE) as pool:
            return pool.run(function, case, *args, timeout=timeout)

    plain_failures: dict[str, Result | None] = {}

    def plain_failure(mode: str) -> Result | None:
        if mode not in plain_failures:
            plain_failures[mode] = None
            try:
                on_ranks(1, rank.run_whole, mode)
            except RankError as error:
                if (failure := _failure(error)).verdict == "error":
                    plain_failures[mode] = replace(failure, verdict="no compile")
        return plain_failures[mode]

    def run(mode: str, split: str, reference: Path) -> Result:
        if known := plain_failures.get(mode):
            return known
        try:
            return _joined(on_ranks(math.prod(SPLITS[split].mesh), rank.run_split, mode, SPLITS[split], reference))
        except RankError as error:
            failure = _failure(error)
        return (mode != "eager" and failure.verdict == "error" and plain_failure(mode)) or failure

    if not runs:
        return
    with tempfile.TemporaryDirectory(prefix="shardwise-models-") as folder:
        reference, broken = Path(folder) / "reference.pt", None
        try:
            on_ranks(1, rank.write_reference, reference)
        except RankError as error:
            broken = _failure(error)
            broken.message = f"in one process: {broken.message}"
        for mode, split in runs:
            yield mode, split, broken or run(mode, split, reference)


def _joined(ranks: Sequence[Result]) -> Result:
    return replace(
        next((one for one in ranks if one.verdict != "right"), ranks[0]),
        gathers=list(dict.fromkeys(gather for one in ranks for gather in one.gathers)),
        bound_used=max(one.bound_used for one in ranks),
        seconds=max(one.seconds for one in ranks),
        sent_forward=[size for one in ranks for size in one.sent_forward],
        sent_backward=[size for one in ranks for size in one.sent_backward],
        saved=[size for one in ranks for size in one.saved],
    )


def failure_of(error: RankError) -> tuple[Literal["error", "crash", "hang"], str]:
    """The verdict on ranks that failed, and one line about the cause."""
    cause = cause_of(error)
    if cause.outcome == "raised":
        return "error", headline(cause.details)
    return "crash" if cause.outcome == "crashed" else "hang", cause.details.splitlines()[0]


def _failure(error: RankError) -> Result:
    return Result(*failure_of(error), str(error))
