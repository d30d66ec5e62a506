"""Watching what a rank hands to the backend, in eager and in compiled code."""

import gc
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.testing._thresholds import thresholds
from tests.helpers.traffic import traffic as traffic

TRANSPORTS = ("packed", "runs", "staged")


def transport(name):
    """Make small tensors travel as large ones do: in "runs" straight into the result, or "staged" in blocks."""
    staged = {"PACKED_BYTES": -1, "STACKED_BYTES": -1, "PAIRED_BYTES": -1}
    return nullcontext() if name == "packed" else thresholds(**staged, **({"RUN_BYTES": 1} if name == "runs" else {}))


def in_turn(signal: Path, call):
    """Rank 0 makes `call` first, and the others only once it has returned. `signal` is a new file's path."""
    deadline = time.monotonic() + 20
    while dist.get_rank() and not signal.exists():
        assert time.monotonic() < deadline, "rank 0 is waiting for its peers inside the call"
        time.sleep(0.002)
    result = call()
    signal.touch()
    return result


def leaked(call, repeats=5):
    """How many more tensors are alive after `repeats` calls. Cycles count, since they hold memory until a sweep."""
    call()
    gc.disable()
    try:
        before = _count_tensors()
        for _ in range(repeats):
            call()
        # The backend's threads let go of a dropped call's buffers shortly after it ends.
        deadline = time.monotonic() + 5
        dist.barrier()
        while (extra := _count_tensors() - before) > 0 and time.monotonic() < deadline:
            time.sleep(0.01)
        return max(extra, 0)
    finally:
        gc.enable()


def _count_tensors():
    return sum(issubclass(type(x), torch.Tensor) for x in gc.get_objects())


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
