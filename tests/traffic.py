"""Watching what a rank hands to the backend, in eager and in compiled code."""

import gc
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from shardwise._comm import reduce, reshard
from shardwise._testing.traffic import traffic as traffic

TRANSPORTS = ("packed", "runs", "staged")


@contextmanager
def transport(name):
    """Make small tensors travel as large ones do: in "runs" straight into the result, or "staged" in blocks."""
    with ExitStack() as patches:
        if name != "packed":
            patches.enter_context(patch.object(reshard, "PACKED_BYTES", -1))
            patches.enter_context(patch.object(reduce, "STACKED_BYTES", -1))
            patches.enter_context(patch.object(reduce, "PAIRED_BYTES", -1))
        if name == "runs":
            patches.enter_context(patch.object(reshard, "RUN_BYTES", 1))
        yield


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
