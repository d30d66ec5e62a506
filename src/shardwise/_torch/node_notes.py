"""Giving each new autograd node a note, on a torch with `node_creation_hook` or without."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.traceback as fx_traceback

from shardwise._torch.dispatcher import never_compile
from shardwise._torch.versions import before

_KEY = "traceback_" if before("2.14") else "shardwise: note"


class _Stack(list[str]):
    """What anomaly mode keeps in a node's metadata: the lines of a traceback, and here a note too."""

    note: object = None


def noting_new_nodes(make: Callable[[], object]) -> AbstractContextManager[object]:
    """Within this context, each node gets the note that `make` returns while the node is being made."""
    if before("2.14"):
        return _by_anomaly_mode(make)

    @never_compile
    def hook(node: Any) -> None:
        stack = node.metadata[_KEY] = _Stack()
        stack.note = make()

    return torch.autograd.graph.node_creation_hook(hook)


def note_of(node: Any) -> Any:
    return getattr(node.metadata.get(_KEY), "note", None)


@contextmanager
def _by_anomaly_mode(make: Callable[[], object]) -> Iterator[None]:
    """That mode calls `format_stack` for each new node. Its checks for NaN stay off, unless the user has them on."""
    original, wanted = fx_traceback.format_stack, torch.is_anomaly_enabled()

    @never_compile
    def format_stack() -> list[str]:
        note = make()
        is_read = wanted or torch.is_anomaly_check_nan_enabled() or fx_traceback.has_preserved_node_meta()
        stack = _Stack(original() if is_read else [f"  {note}\n"])
        stack.note = note
        return stack

    check_nan = wanted and torch.is_anomaly_check_nan_enabled()
    with patch.object(fx_traceback, "format_stack", format_stack), torch.autograd.set_detect_anomaly(True, check_nan):
        yield
