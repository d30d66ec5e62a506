"""The one seam through which `shardwise.plan` changes what the rest of the library does.

`plan` runs a step on a fake process group, with tensors that have no values. Collectives and kernels need not know
that. But a few functions read values on the host to decide what to do next, such as which rows a look-up fetches.
Each of those has one of the two decorators below. The library never asks whether a plan is running, and what `plan`
assumes in place of the values is in `_tools/substitutes.py`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

Substitutes = Mapping[Callable[..., Any], Callable[..., Any]]
"""Maps decorated functions to those that run in their place, with the same arguments."""

_CONSTANT: dict[Callable[..., Any], Callable[..., Any]] = {}
_ACTIVE: dict[Callable[..., Any], Callable[..., Any]] = {}


def replaced_in_plan(function: Callable[P, R]) -> Callable[P, R]:
    """Let `plan` run a substitute in place of this function."""

    @wraps(function)
    def replaceable(*args: P.args, **kwargs: P.kwargs) -> R:
        return (_ACTIVE.get(replaceable, function) if _ACTIVE else function)(*args, **kwargs)

    return replaceable


def in_plan_returns(result: object) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Have this function return `result` during a plan, without running."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        replaceable = replaced_in_plan(function)
        _CONSTANT[replaceable] = lambda *args, **kwargs: result
        return replaceable

    return decorate


def implementation_of(function: Callable[P, R]) -> Callable[P, R]:
    """Return `function` or its active substitute. As part of a cache's key, this keeps a plan's results apart."""
    return _ACTIVE.get(function, function)


@contextmanager
def substituting(substitutes: Substitutes) -> Iterator[None]:
    """Within this context, the decorated functions give way to `substitutes` and to their constant results."""
    outer = dict(_ACTIVE)
    _ACTIVE.update({**_CONSTANT, **substitutes})
    try:
        yield
    finally:
        _ACTIVE.clear()
        _ACTIVE.update(outer)
