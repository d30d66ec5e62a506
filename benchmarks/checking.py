"""What the ranks' check of each other costs in a training step on 2 ranks, with a new sample at every step.

The cost is too small to show in the difference of two steps' times. So its parts are timed, with the timers included.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import shardwise
from shardwise._collectives import agreement
from shardwise._comm import backend
from shardwise._comm.call_log import CallLog
from shardwise._comm.watchdog import Watchdog
from tests.helpers.ranks import rank_mesh

from .harness import print_table, timing_pool, verdict
from .stock_models import MODELS
from .whole_models import operands, step

TARGET = 1.0
"""In percent of a step."""
PARTS = {
    "Call logs": [(CallLog, "add"), (backend, "_begin")],
    "Inputs": [(agreement, "_require_same_tensors")],
    "Watchdog": [(Watchdog, "poll")],
}


def shares(name: str, size: int, seconds: float) -> dict[str, float]:
    """Each part's percent of this rank's steps. The watchdog has a thread of its own, so its CPU time counts."""
    (model, x), mesh = operands(name, size), rank_mesh()
    spent: Counter[str] = Counter()
    running: set[bool] = set()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        in_thread = part == "Watchdog"
        clock = time.thread_time if in_thread else time.perf_counter

        def call(*args: Any, **kwargs: Any) -> Any:
            if in_thread in running:
                return function(*args, **kwargs)
            running.add(in_thread)
            began = clock()
            result = function(*args, **kwargs)
            spent[part] += clock() - began
            running.remove(in_thread)
            return result

        return call

    def run(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            step(name, model, shardwise.shard(x, MODELS[name].dim, mesh))
        return time.perf_counter() - began

    shardwise.sync(model, mesh)
    run(2)
    steps = 1 + int(seconds / float(shardwise.collectives.all_reduce(x.new_tensor(1e6 * run(1)), "max", mesh)) * 1e6)
    with ExitStack() as patches:
        for part, functions in PARTS.items():
            for owner, attribute in functions:
                patches.enter_context(patch.object(owner, attribute, timed(part, getattr(owner, attribute))))
        total = run(steps)
    return {"Step, ms": 1e3 * total / steps} | {part: 100 * spent[part] / total for part in PARTS}


def main(quick: bool) -> None:
    rows = []
    with timing_pool() as pool:
        for name, model in MODELS.items():
            for size in ([model.tiny_size] if quick else [model.size, model.tiny_size]) * bool(
                find_spec(model.library)
            ):
                found = max(pool.run(shares, name, size, 0.3 if quick else 6.0), key=lambda rank: rank["Inputs"])
                total = sum(found[part] for part in PARTS)
                judged = verdict(total, TARGET) if size == model.size else ""
                rows.append([name, str(size), *(f"{n:.2f}" for n in (*found.values(), total)), judged])
    header = ["Model", "Size", "Step, ms", *PARTS, "All", "Target"]
    print_table("The ranks' check of each other, in percent of a training step on 2 ranks", header, rows)
