"""What holds while this thread runs inside a model that `shardwise.split` has wrapped."""

import threading
from collections.abc import Callable

from torch import Tensor

from shardwise._comm.collective_op import CollectiveOp, record
from shardwise._comm.transfer import Transfer, finished
from shardwise._compat.dispatcher import is_traced
from shardwise._sharding import Layout


class _Scope(threading.local):
    read: Callable[[Tensor, str], Tensor] | None = None
    """Gives a split tensor's values to a use such as `tolist()`. None outside."""
    in_model: bool = False
    """False in a pipeline's own code, which may read values too."""
    like: Layout | None = None
    """The input's layout, by which those of the tensors that the model makes are guessed. None if they stay plain."""
    deferring: str | None = None
    """The name of the torch function that the model is calling on plain tensors, if its result may be deferred."""


SCOPE = _Scope()


def note_pieces_taken(local: Tensor, layout: Layout) -> None:
    """Plain tensors may now differ between ranks, so no more of them are split in this call of the model."""
    if not is_traced(local):
        SCOPE.like = None
    elif layout.mesh.keeps_split:
        record("pieces taken", CollectiveOp(_stop_guessing), local.new_empty(0), [], [0])


def _stop_guessing(x: Tensor, numbers: list[int]) -> Transfer:
    SCOPE.like = None
    return finished(x.new_empty(0))
