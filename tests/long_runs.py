"""What the sweep of operators and the run of models share: finding why ranks failed, and keeping results."""

import json
import os
from pathlib import Path
from typing import Any

from shardwise.testing._pool import RankError, RankReport

ROOT = Path(__file__).parents[1]


def cause_of(error: RankError) -> RankReport:
    """A crash makes the peers raise, and an error makes them hang, so the cause comes first in this order."""
    order = "crashed", "raised", "hung", "returned"
    return min(error.reports, key=lambda report: order.index(report.outcome))


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_results(path: Path, results: dict[str, Any]) -> None:
    """Whole or not at all, since a run may be stopped at any time."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(results, indent=1))
    draft.replace(path)
