"""Raising ShardError so that it reaches the user as one, under torch.compile too."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._errors import ShardError
from shardwise._torch.dynamo import Unsupported, dynamo_frame, forbids_graph_breaks
from shardwise._torch.higher_order import keep_type_in_bodies
from shardwise._torch.tracing import no_python_dispatcher


class _TracedShardError(ShardError, Unsupported):
    """Dynamo wraps any other exception in its own. This one it lets through, or retries eagerly."""

    def __init__(self, message: str) -> None:
        Unsupported.__init__(self, message)


def refusal(message: str) -> ShardError:
    """The error to raise."""
    frame = dynamo_frame()
    if frame is None:
        return ShardError(message)
    if forbids_graph_breaks(frame):
        # This graph will never run, but peers whose graphs did compile are waiting for it.
        try:
            # It would call the backend with the GIL held, which gloo's thread may wait for with its queue locked.
            with no_python_dispatcher():
                for settle in _debts(frame):
                    settle(message)
        except ShardError as shared:
            message = str(shared)
    error = _TracedShardError(message)
    keep_type_in_bodies(error, frame)
    return error


def refuse_export() -> None:
    if torch.compiler.is_exporting():
        raise refusal(
            "torch.export cannot take a program with ShardTensors or shardwise's collectives, which are planned in "
            "Python at run time. Export shardwise.unsplit(model) on plain tensors, or use torch.compile."
        )


def note_traced_collective(settle: Callable[[str], None] | None) -> None:
    """Note a collective in the graph being traced.

    Should tracing end in a refusal, `settle(message)` stands in for it. With None nothing can, and so
    nothing stands in for the later ones either.
    """
    frame = dynamo_frame()
    if frame is not None:
        vars(frame).setdefault("_shardwise_debts", []).append(settle)


def _debts(frame: Any) -> list[Callable[[str], None]]:
    debts: list[Any] = [*vars(frame).pop("_shardwise_debts", []), None]
    return debts[: debts.index(None)]
