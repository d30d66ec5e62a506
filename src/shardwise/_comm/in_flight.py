"""Completes the collectives that nobody waits for: those of dropped results, and those in flight at an exit or fork.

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
"""This limits the inputs and results of all dropped collectives together."""


@dataclass(slots=True)
class Handles:
    """The backend's handles of one transfer."""

    works: list[Any]
    """This is the transfer's own list, from which it removes each handle as it waits for it."""
    bytes: int = 0
    stream: torch.Stream | None = None
    """The stream on which they began, if waiting for them holds back a stream and not the host, as on NCCL."""


class Messages:
    """One handle for several sends and receives on gloo.

    Unlike a collective, a send or receive is cancelled when its handle is dropped. So this hands its own to a thread.
    """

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
    """A handle that raises `reason`, in place of one that cannot be waited for."""

    reason: Exception

    def wait(self, timeout: timedelta | None = None) -> None:
        raise self.reason

    def get_future(self) -> None:
        raise self.reason


_CLAIMED: dict[int, Handles] = {}
"""The handles of live transfers that may never be waited for, by the id of their `Claim`."""
DROPPED: dict[int, Handles] = {}
"""The handles whose transfers are gone, until the background thread has waited for them."""


class Claim:
    """An object that lives as long as a transfer, and completes the transfer's handles when it is dropped.

    Its destructor never blocks, since it may run anywhere.
    """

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
    """Wait until the dropped collectives are within the limits on their number and their bytes."""
    while len(DROPPED) > MOST_DROPPED or sum(handles.bytes for handles in list(DROPPED.values())) > MOST_DROPPED_BYTES:
        time.sleep(2e-4)


def finish_all() -> None:
    """Wait for every collective that is in flight."""
    for handles in list(_CLAIMED.values()):
        _finish(handles)
    _CLAIMED.clear()
    while DROPPED:
        time.sleep(1e-3)


def abandon_all() -> None:
    """Forget every collective that is in flight, and leak its handles, whose destructors could block."""
    keep_forever([list(handles.works) for handles in (*_CLAIMED.values(), *DROPPED.values())])
    _CLAIMED.clear()
    DROPPED.clear()


def notice_arrivals() -> None:
    """Find out, before a fork, which sends and receives have ended.

    That shows only when they are waited for, so threads wait for them, for a tenth of a second in all.
    """
    works = [work for handles in list(_CLAIMED.values()) for work in handles.works if type(work) is Messages]
    waiters = [threading.Thread(target=_finish, args=(Handles([work]),), daemon=True) for work in works if work.works]
    deadline = time.monotonic() + 0.1
    for waiter in waiters:
        waiter.start()
        waiter.join(max(deadline - time.monotonic(), 0))


def disown_all(reason: Exception) -> None:
    """Make the collectives in flight raise `reason`, in a forked child, where no thread of the backend runs.

    A result that arrived before the fork can still be read.
    """
    claimed = list(_CLAIMED.values())
    abandon_all()
    for handles in claimed:
        handles.works[:] = [_Failed(reason) for work in handles.works if not _has_succeeded(work)]


def keep_forever(value: object) -> None:
    """Leak a reference to `value`, so that not even the interpreter's exit runs its destructor."""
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
    """Start this process's thread that waits for dropped handles, and return its queue of keys in `DROPPED`.

    It uses `_thread` because destructors call it, and they must not take the locks that `threading` takes.
    """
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
