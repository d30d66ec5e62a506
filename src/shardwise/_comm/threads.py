"""Lets the watchdog see what the program's thread is doing, and free it from a wait that cannot end."""

import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardwise._errors import ShardError
from shardwise._stack import owner_of, place_of
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.distributed import backends_of, default_group

F = TypeVar("F", bound=Callable[..., Any])

_WAITS: set[CodeType] = set()
_COMPILERS = "torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py"
_COLLECTIVES = "all_", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter"
"""The names of the collectives in `torch.distributed` begin with one of these."""
_READING = threading.Lock()
_UNUSED_TAG = 0x5357


def waits_for_peers(function: F) -> F:
    """Mark a function in which a thread waits for other ranks. The stack then shows that, at no cost to the caller."""
    _WAITS.add(function.__code__)
    return function


class ThreadState(NamedTuple):
    """What a thread is in the middle of, as its stack shows."""

    description: str
    is_waiting: bool
    """Whether the thread is in a function that is marked `waits_for_peers`."""
    is_compiling: bool
    group: dist.ProcessGroup | None
    """If the thread is in one of the user's own collectives, this is its process group."""


@contextmanager
def _without_gc() -> Iterator[None]:
    """Turn the garbage collector off while other threads' frames are read.

    Reading a frame makes an object for it, and Python 3.11 may collect garbage in the middle of that. Freeing a tensor
    lets the other threads run, and the frame that is being read may then be gone, which crashes the process.
    """
    with _READING:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


@_without_gc()
def python_threads() -> list[int]:
    """Return the ids of the threads that are running Python code."""
    return list(sys._current_frames())


@_without_gc()
def inspect_thread(thread: int) -> ThreadState:
    innermost = sys._current_frames().get(thread)
    does, is_waiting, is_compiling, group = "last seen", False, False, None
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        code, owner = frame.f_code, owner_of(frame.f_code.co_filename)
        is_waiting, is_compiling = is_waiting or code in _WAITS, is_compiling or owner in _COMPILERS
        if owner == "torch/distributed/distributed_c10d.py" and code.co_name.startswith(_COLLECTIVES):
            does, group = f"torch.distributed.{code.co_name}", frame.f_locals.get("group") or default_group()
    is_users = isinstance(group, dist.ProcessGroup) and not is_waiting
    return ThreadState(f"{does} at {place_of(innermost)}", is_waiting, is_compiling, group if is_users else None)


def raise_in(thread: int, make_error: Callable[[], ShardError]) -> None:
    """Have `thread` raise the error at its next Python instruction. Python takes only a class for that."""
    kind = type("ShardError", (ShardError,), {"__module__": "shardwise", "__init__": _taking_from(make_error)})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _taking_from(make_error: Callable[[], ShardError]) -> Callable[..., None]:
    return lambda self, *args: ShardError.__init__(self, *(args or make_error().args))


def disconnect(group: dist.ProcessGroup) -> None:
    """Make every wait on `group` fail, now and later. On gloo, the peers' waits for this rank fail too."""
    backends = set(backends_of(group).values())
    if "gloo" in backends and group.size() > 1:
        # Gloo has no abort, but a receive that times out closes the connections. A tag chooses the network interface.
        for tag in range(_UNUSED_TAG, _UNUSED_TAG + 16):
            with suppress(RuntimeError), disable_current_modes():
                group.recv_anysource([torch.empty(1, device="cpu")], tag).wait(timedelta(milliseconds=1))
    if backends - {"gloo"}:
        group.abort()
