"""Makes a ShardError that reaches the user as one, also from code that torch.compile is tracing.

This is apart from `_errors.py` only because it needs `_torch`, which itself raises ShardError.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._errors import ShardError
from shardwise._torch.dynamo import Unsupported, dynamo_frame, forbids_graph_breaks
from shardwise._torch.higher_order import keep_type_in_bodies
from shardwise._torch.tracing import no_python_dispatcher


class _TracedShardError(ShardError, Unsupported):
    """A ShardError that Dynamo lets through or retries eagerly. It would wrap any other exception in its own."""

    def __init__(self, message: str) -> None:
        Unsupported.__init__(self, message)


def refusal(message: str) -> ShardError:
    """Return the ShardError to raise for `message`, in eager code or while Dynamo traces."""
    frame = dynamo_frame()
    if frame is None:
        return ShardError(message)
    if forbids_graph_breaks(frame):
        # This graph will never run, but peers whose graphs did compile are waiting for it.
        try:
            # It would call the backend with the GIL held, which gloo's thread may wait for with its queue locked.
            with no_python_dispatcher():
                for fallback in _take_fallbacks(frame):
                    fallback(message)
        except ShardError as shared:
            message = str(shared)
    error = _TracedShardError(message)
    keep_type_in_bodies(error, frame)
    return error


def refuse_export() -> None:
    """Raise if torch.export is tracing."""
    if torch.compiler.is_exporting():
        raise refusal(
            "torch.export cannot take a program with ShardTensors or shardwise's collectives, which are planned in "
            "Python at run time. Export shardwise.unsplit(model) on plain tensors, or use torch.compile."
        )


def note_traced_collective(fallback: Callable[[str], None] | None) -> None:
    """Record that the graph being traced has a collective, which peers will wait in if this rank refuses the graph.

    If tracing ends in a refusal, `fallback(message)` makes that collective eagerly and tells the peers why. None means
    that the collective has no fallback, and then those of later collectives cannot run either.
    """
    frame = dynamo_frame()
    if frame is not None:
        vars(frame).setdefault("_shardwise_fallbacks", []).append(fallback)


def _take_fallbacks(frame: Any) -> list[Callable[[str], None]]:
    """Remove the frame's fallbacks, and return those before the first collective that has none."""
    fallbacks: list[Any] = [*vars(frame).pop("_shardwise_fallbacks", []), None]
    return fallbacks[: fallbacks.index(None)]
