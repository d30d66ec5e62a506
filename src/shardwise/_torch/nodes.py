"""The nodes of autograd's graph, and of the graph being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Trace as if outside any checkpoint. Inside one, the partitioner runs even an effect again in backward."""
    mode = get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else []
    before = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - before):
        node.meta.pop("recompute", None)


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined, no-any-return]


def running_node_number() -> int | None:
    """The number of the node that backward is running, or None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
