"""Refusing to show `weight.grad` during backward while that gradient is still in a bucket.

One process would have it by then, so a hook that reads it would get None or an old value. The check is a property on
`nn.Parameter`, which exists only while a backward pass has buckets, and so costs an optimizer nothing.
"""

import math
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from shardwise._comm.refusal import refusal
from shardwise._compat.dispatcher import never_compile
from shardwise._compat.nodes import running_task

_DEPTH = 4
"""How many casts and views may lie between a parameter and its use."""
_GRAD: Any = Tensor.grad


class Pending:
    """The gradients that one backward pass has put into buckets."""

    def __init__(self) -> None:
        self.reached: float = math.inf
        """The last deadline that backward has reached. Deadlines fall."""
        self.added: list[tuple[Any, int]] = []
        """Each gradient's outer node and deadline, until somebody asks."""
        self._deadlines: dict[int, int] = {}
        _PENDING.add(self)
        nn.Parameter.grad = _CHECKED_GRAD  # type: ignore[assignment]

    def __del__(self) -> None:
        if set(_PENDING) <= {self} and "grad" in vars(nn.Parameter):
            del nn.Parameter.grad

    def holds(self, weight: Tensor) -> bool:
        added, self.added = self.added, []
        for node, deadline in added:
            source = node.next_functions[0][0]
            self._deadlines[id(source.variable if hasattr(source, "variable") else leaf_behind(source))] = deadline
        return self._deadlines.get(id(weight), math.inf) < self.reached


_PENDING: WeakSet[Pending] = WeakSet()


def leaf_behind(node: Any) -> Tensor | None:
    """The leaf of which `node` made a cast or a view, if there is one."""
    for _ in range(_DEPTH):
        if node is None or len(node.next_functions) != 1:
            return None
        node = node.next_functions[0][0]
        if hasattr(node, "variable"):
            return node.variable  # type: ignore[no-any-return]
    return None


def _check(weight: Tensor) -> None:
    if running_task() >= 0 and any(pending.holds(weight) for pending in list(_PENDING)):
        raise refusal(
            f"The .grad of a synced parameter of shape {tuple(weight.shape)} was used during backward, while the ranks "
            "were still summing it. Use it in its module's register_full_backward_hook, in the parameter's own "
            "register_post_accumulate_grad_hook, or after backward()."
        )


@never_compile
def _get(weight: Tensor) -> Any:
    _check(weight)
    return _GRAD.__get__(weight)


@never_compile
def _set(weight: Tensor, grad: Tensor | None = None) -> None:
    _check(weight)
    _GRAD.__set__(weight, grad)


_CHECKED_GRAD = property(_get, _set, _set)
