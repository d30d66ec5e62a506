"""Seeing each use of `weight.grad` while that may differ from what one process would have.

This is a property on `nn.Parameter`. It exists only while a `GradWatcher` is alive, and so costs an optimizer nothing.
"""

from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from shardwise._torch.autograd import store_grad, stored_grad
from shardwise._torch.dynamo import never_compile


class GradWatcher:
    """An object that is told before any parameter's `.grad` is read or replaced, for as long as it lives."""

    def __init__(self) -> None:
        _WATCHERS.add(self)
        nn.Parameter.grad = _WATCHED_GRAD  # type: ignore[assignment]

    def __del__(self) -> None:
        if set(_WATCHERS) <= {self} and "grad" in vars(nn.Parameter):
            del nn.Parameter.grad

    def before_use(self, weight: Tensor, replaces: bool) -> None:
        """Act before `weight.grad` is read, or with `replaces`, before it is assigned or deleted."""
        raise NotImplementedError


_WATCHERS: WeakSet[GradWatcher] = WeakSet()


@never_compile
def _get(weight: Tensor) -> Any:
    for watcher in list(_WATCHERS):
        watcher.before_use(weight, False)
    return stored_grad(weight)


@never_compile
def _set(weight: Tensor, grad: Tensor | None = None) -> None:
    for watcher in list(_WATCHERS):
        watcher.before_use(weight, True)
    store_grad(weight, grad)


_WATCHED_GRAD = property(_get, _set, _set)
