"""What a network would add to a step on 2 gloo ranks: messages that are late, and collectives that nothing hides.

Both work by wrapping the handles that the process group returns, so shardwise runs as it always does.
"""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch.distributed as dist

from shardwise._comm import backend
from tests.helpers.counting import Kernels

DELAY = 1e-3
_SENDING = ("send", "allreduce", "allgather", "alltoall_base")
_RECEIVING = ("recv", *_SENDING[1:])
_MOST_IN_FLIGHT = 4096

AfterWait = Callable[[float], None]
"""Is called when a wait has ended, with the time at which it began."""


class _Handle(NamedTuple):
    """A handle of the process group, which calls a function after each wait."""

    work: Any
    after_wait: AfterWait

    def wait(self, *timeout: Any) -> None:
        began = time.monotonic()
        self.work.wait(*timeout)
        self.after_wait(began)


@contextmanager
def _watched(on_start: Callable[[str], AfterWait]) -> Iterator[None]:
    """Call `on_start` with the name of each method of a process group that is about to start traffic."""

    def wrapped(name: str, method: Callable[..., Any]) -> Callable[..., _Handle]:
        def start(*args: Any, **kwargs: Any) -> _Handle:
            after_wait = on_start(name)
            return _Handle(method(*args, **kwargs), after_wait)

        return start

    with ExitStack() as patches:
        for name in {*_SENDING, *_RECEIVING}:
            patches.enter_context(
                patch.object(dist.ProcessGroup, name, wrapped(name, getattr(dist.ProcessGroup, name)))
            )
        yield


def with_late_messages(step: Callable[[], object], delay: float = DELAY) -> Callable[[], object]:
    """On both ranks: return `step`, changed so that every message completes `delay` seconds later.

    A sender notes the time in memory that the ranks share. The receiver's wait then lasts longer by what was left of
    the delay when it began to wait, so work that it does in the meantime hides the delay. One of gloo's own
    collectives counts as one message in each direction.
    """
    rank, sent, received = dist.get_rank(), itertools.count(), itertools.count()
    with tempfile.NamedTemporaryFile() as file:
        paths = [file.name] * 2
        own = np.memmap(file, np.float64, "w+", shape=_MOST_IN_FLIGHT)
        dist.all_gather_object(paths, file.name)
        peers = np.memmap(paths[1 - rank], np.float64, "r")
        dist.barrier()

    def hold_back(index: int, began: float) -> None:
        if (left := delay - max(began - peers[index], 0)) > 0:
            time.sleep(left)

    def on_start(name: str) -> AfterWait:
        if name in _SENDING:
            own[next(sent) % _MOST_IN_FLIGHT] = time.monotonic()
        return functools.partial(hold_back, next(received) % _MOST_IN_FLIGHT) if name in _RECEIVING else lambda _: None

    return _watched(on_start)(step)


class Collectives(NamedTuple):
    """The collectives of a step. A batch of sends and receives counts as one."""

    blocking: int
    """Those whose wait follows their start with no kernel between."""
    total: int

    def __str__(self) -> str:
        return f"{self.blocking} of {self.total}"


def count_collectives(step: Callable[[], object]) -> Collectives:
    """On every rank: run `step`, and count the collectives that shardwise starts."""
    kernels, call_backend = Kernels(), backend.call_backend
    kernels_at_start: list[int | None] = []
    blocking: set[int] = set()

    def counted(*args: Any) -> Any:
        kernels_at_start.append(None)
        handles = call_backend(*args)
        kernels_at_start[-1] = kernels.count
        return handles

    def note(index: int, began: float) -> None:
        if index >= 0 and kernels_at_start[index] in (None, kernels.count):
            blocking.add(index)

    watched = _watched(lambda _: functools.partial(note, len(kernels_at_start) - 1))
    with patch.object(backend, "call_backend", counted), watched, kernels:
        step()
    return Collectives(len(blocking), len(kernels_at_start))
