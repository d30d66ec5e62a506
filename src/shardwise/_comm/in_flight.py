"""Traffic that nobody waits for: that of a dropped result, and what is under way when the process exits or forks.

The backend holds a collective's buffers until it ends, so a loop that drops its results could queue up any amount of
memory. A thread waits for the dropped ones, and a new asynchronous call first waits while too many are left.
"""

import _thread
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from shardwise._comm.threads import waits_for_peers

MOST_DROPPED = 32
MOST_DROPPED_BYTES = 1 << 26
"""Of their inputs and results."""


@dataclass(slots=True)
class Handles:
    """Those of one transfer."""

    works: list[Any]
    """The transfer's own list, from which it takes each as it waits."""
    bytes: int = 0
    stream: torch.Stream | None = None
    """Where they began, if waiting for them holds back a stream and not the host, as on NCCL."""


class Messages:
    """The handles of sends and receives on gloo, as one. Unlike a collective, each is cancelled when it is dropped."""

    __slots__ = ("_lock", "_timeout", "works")

    def __init__(self, works: list[Any], timeout: timedelta) -> None:
        # Without a timeout, they would keep the one that their group was made with.
        self.works, self._timeout, self._lock = works, timeout, _thread.allocate_lock()

    def wait(self) -> None:
        with self._lock:  # a second wait for the same handle would never end
            works = self.works
            try:
                while works:
                    works[-1].wait(self._timeout)
                    works.pop()
            except RuntimeError as error:
                works[:] = [_Failed(RuntimeError(str(error)))]
                raise

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.works and not is_finalizing() and type(self.works[0]) is not _Failed:
            _finish_later(Handles([Messages(self.works, self._timeout)]))


class _Failed(NamedTuple):
    """Takes the place of a handle that cannot be waited for."""

    reason: Exception

    def wait(self, timeout: timedelta | None = None) -> None:
        raise self.reason

    def get_future(self) -> None:
        raise self.reason


_CLAIMED: dict[int, Handles] = {}
DROPPED: dict[int, Handles] = {}


class Claim:
    """Lives as long as its transfer, and then sees the handles through. It never blocks, since it may end anywhere."""

    __slots__ = ("handles",)

    def __init__(self, handles: Handles) -> None:
        self.handles = _CLAIMED[id(self)] = handles

    def __del__(self, claimed: dict[int, Handles] = _CLAIMED) -> None:  # the module's names may be gone at exit
        if claimed.pop(id(self), None) and self.handles.works:
            if self.handles.stream is None:
                _finish_later(self.handles)
            else:
                _finish(self.handles)


@waits_for_peers
def limit_dropped() -> None:
    while len(DROPPED) > MOST_DROPPED or sum(handles.bytes for handles in list(DROPPED.values())) > MOST_DROPPED_BYTES:
        time.sleep(2e-4)


def finish_all() -> None:
    for handles in list(_CLAIMED.values()):
        _finish(handles)
    _CLAIMED.clear()
    while DROPPED:
        time.sleep(1e-3)


def abandon_all() -> None:
    keep_forever([list(handles.works) for handles in (*_CLAIMED.values(), *DROPPED.values())])
    _CLAIMED.clear()
    DROPPED.clear()


def notice_arrivals() -> None:
    """Before a fork. That a send or a receive has ended shows only when it is waited for, so threads do that."""
    works = [work for handles in list(_CLAIMED.values()) for work in handles.works if type(work) is Messages]
    waiters = [threading.Thread(target=_finish, args=(Handles([work]),), daemon=True) for work in works if work.works]
    deadline = time.monotonic() + 0.1
    for waiter in waiters:
        waiter.start()
        waiter.join(max(deadline - time.monotonic(), 0))


def disown_all(reason: Exception) -> None:
    """In a forked child, where no thread of the backend runs. A result that arrived before the fork can be read."""
    claimed = list(_CLAIMED.values())
    abandon_all()
    for handles in claimed:
        handles.works[:] = [_Failed(reason) for work in handles.works if not _has_succeeded(work)]


def keep_forever(value: object) -> None:
    """Not even the interpreter's end will run its destructor."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _has_succeeded(work: Any) -> bool:
    if type(work) is Messages:
        return not work.works
    with suppress(RuntimeError):  # it has failed
        if work.get_future().done():
            work.get_future().value()
            return True
    return False


def _finish(handles: Handles) -> None:
    works = handles.works
    try:
        while works:
            if handles.stream is not None:
                with handles.stream:
                    works[-1].wait()
            else:
                works[-1].wait()
            works.pop()
    except RuntimeError as error:  # the next collective that is waited for reports the lost peer
        works[:] = [_Failed(RuntimeError(str(error)))]


def _finish_later(handles: Handles) -> None:
    DROPPED[id(handles)] = handles
    _queue_of(os.getpid()).put(id(handles))


@cache
def _queue_of(process: int) -> SimpleQueue[int]:
    """Of keys in `DROPPED`. `threading` takes locks, which a destructor must not."""
    queue: SimpleQueue[int] = SimpleQueue()

    def serve() -> None:
        while True:
            key = queue.get()
            try:
                _finish(DROPPED.get(key, Handles([])))
            finally:
                DROPPED.pop(key, None)

    _thread.start_new_thread(serve, ())
    return queue
