"""Counts what a rank hands to the backend, and notes the ops that gather."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch.distributed as dist

from shardwise._comm import backend
from shardwise._dispatch import gather

_COLLECTIVES = ("alltoall_base", "alltoall", "allreduce", "allgather", "broadcast", "reduce_scatter", "barrier")


@dataclass
class Seen:
    calls: int = 0
    gathered: list[str] = field(default_factory=list)
    unsplit: list[str] = field(default_factory=list)
    """Those that gathered because they cannot work along a split dim, and not to align unlike operands."""


_watching: list[Seen] = []


@contextmanager
def watch():
    _install()
    _watching.append(Seen())
    try:
        yield _watching[-1]
    finally:
        _watching.pop()


@functools.cache
def _install():
    """For the life of the process, because cached plans keep the function that they were made with."""
    for name in _COLLECTIVES:
        _count(dist.ProcessGroup, name)
    _count(dist, "batch_isend_irecv")
    _count(backend, "all_to_all_by_tags")
    announce = gather._warn

    def noted(op, what, to_align):
        for seen in _watching:
            seen.gathered.append(str(op))
            seen.unsplit += [] if to_align else [str(op)]
        return announce(op, what, to_align)

    gather._warn = noted


def _count(owner, name):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        for seen in _watching:
            seen.calls += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)
