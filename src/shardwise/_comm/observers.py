"""Where tools listen to the traffic. While nothing listens, a collective costs one test of `OBSERVERS`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._comm.groups import Communicator
from shardwise._layout import MeshInfo
from shardwise._torch.checkpoints import in_selective_checkpoint, len_torch_dispatch_stack, outside_checkpoints


class Collective(NamedTuple):
    """One call of the backend."""

    kind: str
    what: str
    """The tensor, in words that are the same on all `ranks`."""
    comm: Communicator
    bytes: int
    """For other ranks. The backend's all-reduce counts its whole buffer."""
    sent: Sequence[int] = ()
    """Bytes for each of `ranks`, where the peers must expect as many."""
    got: Sequence[int] = ()

    @property
    def ranks(self) -> Sequence[int]:
        """World ranks, in the group's order."""
        return self.comm.ranks


class Observer:
    """Is told of each event before it happens, on the thread where it does."""

    def on_collective(self, call: Collective) -> None:
        """This rank is about to call the backend."""

    def on_gathers(self, op: str, count: int) -> None:
        """The next `count` gathers were not asked for, but are needed by `op`."""

    def on_choice(self, choice: str) -> None:
        """An op has several ways to share out its work, and is about to take this one."""

    def on_cut(self, x: Tensor, mesh: MeshInfo) -> None:
        """This rank is about to take its piece of `x`, trusting that all ranks of `mesh` have the same `x`."""


OBSERVERS: list[Observer] = []


def notify_collective(call: Collective) -> None:
    for observer in OBSERVERS:
        observer.on_collective(call)


def notify_choice(choice: str) -> None:
    for observer in OBSERVERS:
        observer.on_choice(choice)


class _Activity(threading.local):
    label = ""
    calls_backend = False


ACTIVITY = _Activity()
"""What this thread is in the middle of, for tools that see its ops."""


@contextmanager
def activity(label: str) -> Iterator[None]:
    """An exception that leaves the block has it as `shardwise_activity`."""
    outer = ACTIVITY.label
    ACTIVITY.label = label
    try:
        yield
    except RuntimeError as error:
        vars(error).setdefault("shardwise_activity", ACTIVITY.label)
        raise
    finally:
        ACTIVITY.label = outer


def call_backend(function: Callable[..., Any], *args: Any) -> Any:
    """Tools can so tell our collectives from the user's. A selective checkpoint never sees one, so it keeps none."""
    if len_torch_dispatch_stack() and in_selective_checkpoint():
        with outside_checkpoints():
            return call_backend(function, *args)
    if not OBSERVERS:
        return function(*args)
    ACTIVITY.calls_backend = True
    try:
        return function(*args)
    finally:
        ACTIVITY.calls_backend = False
