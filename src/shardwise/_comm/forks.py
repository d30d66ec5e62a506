"""A child process is no rank. A forked one inherits the groups without their threads, and would wait for ever."""

import multiprocessing
import os

import torch.distributed as dist

from shardwise._comm import in_flight
from shardwise._errors import ShardError
from shardwise._torch.distributed import existing_groups

INHERITED: list[dist.ProcessGroup] = []
"""The groups of the processes that this one was forked from."""

_FIX = "Use shardwise.DataLoader, whose samples may be shardwise.Lazy arrays, or use num_workers=0."
FORKED = (
    "This call communicates, but this process was forked from a rank, as a DataLoader worker is. "
    f"Only the rank itself can use its process groups. {_FIX}"
)


def hint_for_workers() -> str:
    """For an error that says that there is no process group, which is so in a spawned worker."""
    if multiprocessing.parent_process() is None or dist.is_initialized():
        return ""
    return f" If this process is a DataLoader worker, it is no rank and cannot join the job. {_FIX}"


def _after_fork() -> None:
    INHERITED.extend(existing_groups())
    if INHERITED:
        in_flight.keep_forever(INHERITED[:])  # a group's destructor joins its threads
        in_flight.disown_all(ShardError(f"This tensor was still on its way at the fork. {FORKED}"))


os.register_at_fork(before=in_flight.notice_arrivals, after_in_child=_after_fork)
