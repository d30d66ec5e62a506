"""The two ways to write a row of a library's table.

`names` has one or more names such as "fla.ops.*:chunk_gla", separated by spaces. `signature` lists the kernel's
parameters as they were when the row was checked. A call that does not fit it gathers. "name?" is a parameter that only
some builds have, and "*" fits any call. A kernel's rows are tried in the order in which they are written, after the
user's own rules.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from shardwise._api.kernels.call import Handler, Kernel, KernelEntry
from shardwise._api.kernels.intercept import intercept, when_imported
from shardwise._api.kernels.rules import KernelRule
from shardwise._errors import ShardError

TABLE_ROWS: list[tuple[str, KernelEntry]] = []
"""All rows, each with one name."""


def register_rule(names: str, signature: str, dims: str, **options: Any) -> None:
    """Give kernels a rule. The options are those of `shardwise.rule`."""
    _add(names, KernelEntry(KernelRule(dims, **options), tuple(signature.split())))


def register_handler(names: str, signature: str) -> Callable[[Handler], Handler]:
    """Have the decorated function take the calls of these kernels that have a ShardTensor among their arguments."""

    def register(handler: Handler) -> Handler:
        _add(names, KernelEntry(handler, tuple(signature.split())))
        return handler

    return register


def with_rule(name: str, dims: str, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Give a rule to a handler's own function, which prepares the pieces for a kernel. Messages call it `name`."""

    def described(function: Callable[..., Any]) -> Kernel:
        kernel = Kernel(name, function, inspect.signature(function))
        kernel.entries.append(KernelEntry(KernelRule(dims, **options)))
        return kernel

    return described


def _add(names: str, entry: KernelEntry) -> None:
    for name in names.split():
        TABLE_ROWS.append((name, entry))
        when_imported(name, partial(_append, entry))


def _append(entry: KernelEntry, target: Any) -> None:
    with suppress(ShardError):  # a library may have put anything under the name, and its import must not fail for it
        for kernel in intercept(target):
            names = [
                name.rstrip("?") for name in entry.signature or () if name[-1] != "?" or name[:-1] in kernel.parameters
            ]
            own = KernelEntry(entry.runner, None if "*" in names else tuple(names))
            if own not in kernel.entries:
                kernel.entries.append(own)
