"""The hooks through which tools see collectives. While no tool runs, a collective costs one test of `OBSERVERS`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._comm.groups import Communicator
from shardwise._layout import MeshInfo
from shardwise._torch.checkpoints import in_selective_checkpoint, len_torch_dispatch_stack, outside_checkpoints


class Collective(NamedTuple):
    """One call of the backend, as observers see it."""

    kind: str
    what: str
    """The tensor, in words that are the same on all `ranks`."""
    comm: Communicator
    bytes: int
    """The bytes sent to other ranks. The backend's all-reduce counts its whole buffer."""
    sent: Sequence[int] = ()
    """For an exchange, the bytes sent to each of `ranks`. `got` has the bytes expected from each."""
    got: Sequence[int] = ()

    @property
    def ranks(self) -> Sequence[int]:
        """The members' world ranks, in the group's order."""
        return self.comm.ranks


class Observer:
    """The base class of a tool's hooks. Each is called before its event, on the thread where that happens."""

    def on_collective(self, call: Collective) -> None:
        """This rank is about to call the backend."""

    def on_gathers(self, op: str, count: int) -> None:
        """The user did not ask for the next `count` gathers, but `op` needs them."""

    def on_choice(self, choice: str) -> None:
        """An op has several ways to divide its work among the ranks, and is about to take this one."""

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
    """Set `ACTIVITY.label` for a block. A RuntimeError that leaves the block has it as `shardwise_activity`."""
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
    """Call a function of torch.distributed, in such a way that tools can tell it from the user's own calls.

    The call is hidden from a selective checkpoint, which would otherwise save its result.
    """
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
