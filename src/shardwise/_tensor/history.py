"""Where the gradient of a plain tensor goes next, which decides whether it can wait in a bucket."""

from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

MOST_NODES = 128
"""A longer history is not searched, since that would cost more than the all-reduce that it may save."""


def ends_of(node: Any) -> list[Any] | None:
    """The nodes at which backward ends after `node`, if it gets there by a few of torch's own ops.

    That is so for a function of weights, such as `1 + weight` or an embedding of the time step. Any other node may
    communicate, and so may one behind a plain tensor that was made from a split one.
    """
    ends, seen, waiting = [], {node, None}, [node]
    while waiting:
        node = waiting.pop()
        if isinstance(node, FunctionCtx) or len(seen) > MOST_NODES:
            return None
        if not (edges := node.next_functions):
            ends.append(node)
        for source, _ in edges:
            if source not in seen:
                seen.add(source)
                waiting.append(source)
    return ends


def leaves_behind(node: Any) -> list[Tensor | None]:
    """The leaves of `ends_of(node)`, with None for an end that has none. It is empty if the ends are not known."""
    return [getattr(end, "variable", None) for end in ends_of(node) or ()]
