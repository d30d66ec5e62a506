"""A table's own function on pieces, for a kernel whose pieces need some work before it can take them."""

import inspect
from collections.abc import Callable
from typing import Any

from shardwise._api.kernels.call import Entry, Kernel
from shardwise._api.kernels.rules import KernelRule


def with_rule(name: str, dims: str, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Give the decorated function a rule, with the options of `shardwise.rule`. Messages call it `name`."""

    def described(function: Callable[..., Any]) -> Kernel:
        kernel = Kernel(name, function, inspect.signature(function))
        kernel.entries.append(Entry(KernelRule(dims, **options)))
        return kernel

    return described
