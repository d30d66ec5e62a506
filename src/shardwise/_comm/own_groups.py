"""Process groups that only shardwise uses.

Collectives pair up by their order within a group. On a group of the user's, ours would get mixed up with those of any
other thread, such as the one that `dcp.async_save` starts. So the default group and each group of a mesh have a
duplicate, made at its first use.
"""

import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from threading import Thread

import torch
import torch.distributed as dist

from shardwise._comm.store import unused_part_of
from shardwise._comm.threads import waits_for_peers
from shardwise._comm.watchdog import running_watchdog
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.distributed import (
    backends_of,
    calls_started,
    existing_groups,
    new_group_among,
    store_of,
    timeout_of,
)

PREFIX = "shardwise-"
"""This starts the name of each such group."""

_CPU = torch.device("cpu")
_TIME_TO_CONNECT = timedelta(minutes=5)
_generation = 0
"""This is part of the groups' names, since ranks that have diverged may have begun to make different ones."""


def destroy_own_groups() -> None:
    """Destroy all of shardwise's groups, on all ranks alike. Later groups have nothing to do with these."""
    global _generation
    _generation += 1
    for group in existing_groups():
        if group.group_name.startswith(PREFIX):
            dist.destroy_process_group(group)


def served_device(like: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Return `device` if the group `like` has a backend for it, and else a device that it has one for."""
    return device if device.type in backends_of(like) else torch.device(next(iter(backends_of(like))))


@waits_for_peers
def own_group(
    ranks: Sequence[int], like: dist.ProcessGroup, label: str, backend: str, device: torch.device
) -> dist.ProcessGroup:
    """Return shardwise's group of `ranks` with this `label` and `backend`, and the other settings of `like`.

    All of `ranks` must ask at the same point, since the first call makes the group and waits for them.
    """
    same_ranks = list(ranks) == dist.get_process_group_ranks(like)
    if backend in ("fake", "mpi") and same_ranks:  # one sends nothing, and the other cannot be made by its members
        return like
    name = f"{PREFIX}{label}-{backend}-{_generation}-{zlib.crc32(repr(list(ranks)).encode()):08x}"
    for group in existing_groups():
        if group.group_name == name:
            return group
    world, timeout = existing_groups()[0], timeout_of(like, served_device(like, device)) or dist.default_pg_timeout
    store = unused_part_of(store_of(world), name, world.rank())
    if _meet(ranks, store, like if same_ranks else world, zlib.crc32(name.encode()) >> 1, timeout):
        timeout = _TIME_TO_CONNECT
    with _starting_batch_threads() if backend == "gloo" else nullcontext():
        return new_group_among(ranks, name, backend, store, timeout, None if device == _CPU else like.bound_device_id)


@contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Give the threads that start in this block Linux's batch policy, so that they preempt no thread when they wake.

    Gloo's socket thread spins while a connection is locked. If it has preempted the thread that holds the lock, as
    happens where every core is busy, a small message takes a whole time slice.
    """
    with ExitStack() as undo:
        with suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _meet(ranks: Sequence[int], store: dist.Store, through: dist.ProcessGroup, tag: int, timeout: timedelta) -> bool:
    """Wait until all of `ranks` are here, if the group `through` has gloo, and return whether it has.

    Unlike the store, gloo's connections tell at once that a peer has exited. And messages with a tag of their own pair
    up whatever collectives other threads make on `through`.
    """
    if backends_of(through).get("cpu") != "gloo":
        return False
    peers = [dist.get_group_rank(through, rank) for rank in ranks if rank != dist.get_rank()]
    before, check = calls_started(through), running_watchdog()
    with disable_current_modes():
        works = [
            call([torch.zeros(1, dtype=torch.uint8, device=_CPU)], peer, tag)
            for call in (through.recv, through.send)
            for peer in peers
        ]
    if check:
        check.own_calls[through.group_name] += calls_started(through) - before
    met: Future[None] = Future()

    def wait() -> None:
        try:
            for work in works:
                work.wait(timedelta(days=365))  # a timeout here would disconnect `through`
            met.set_result(None)
        except RuntimeError as error:
            met.set_exception(error)

    # If the ranks have diverged, this wait must end without disconnecting the user's group.
    waiter = Thread(target=wait, daemon=True)
    waiter.start()
    deadline = time.monotonic() + timeout.total_seconds()
    while waiter.is_alive() and not (check and check.failure):
        waiter.join(0.1)
        if time.monotonic() > deadline and not met.done():
            raise RuntimeError(f"The ranks {list(ranks)} have not all come to their first collective within {timeout}.")
    # Either all ranks go on to make the group, or none does. The first to know which decides that for the others.
    has_met = met.done() and met.result() is None
    if check and store.compare_set("outcome", "", "met" if has_met else "given up") != b"met":
        check.poll()
        raise check.error()
    met.result()
    return True
