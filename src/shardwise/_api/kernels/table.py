"""These functions register shardwise's own rules for the kernels of other libraries, in `integrations/kernels`.

Use `register_rule` if labels describe the kernel, and `register_handler` if a call needs code:

    register_rule("some_library.ops:rms_norm", "x weight eps", "x: ... _, weight: _ -> ... _")

    @register_handler("some_library.ops:shift", "x steps")
    def _shift(call: KernelCall) -> Any:
        return call.run_whole("it moves rows between ranks") if call["steps"] else call["x"]

`names` has one or more names such as "fla.ops.*:chunk_gla", separated by spaces. Nothing is imported for them: an entry
takes effect when the program imports a matching module.

`signature` lists the kernel's parameters as they were when the entry was checked against the library. A call that does
not fit it gathers, with a warning. "name?" is a parameter that only some builds have, and "*" fits any call.

A kernel's entries are tried in the order in which they were registered, after the user's own rules.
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
"""This lists every registered entry, once for each of its names."""


def register_rule(names: str, signature: str, dims: str, **options: Any) -> None:
    """Give the named kernels a rule. `dims` and the options are those of `shardwise.rule`."""
    _add(names, KernelEntry(KernelRule(dims, **options), tuple(signature.split())))


def register_handler(names: str, signature: str) -> Callable[[Handler], Handler]:
    """Have the decorated `Handler` take the calls of the named kernels that have a ShardTensor argument."""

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
    """Add `entry` to the kernels of an imported `target`, with the optional parameters that this build has."""
    with suppress(ShardError):  # a library may have put anything under the name, and its import must not fail for it
        for kernel in intercept(target):
            names = [
                name.rstrip("?") for name in entry.signature or () if name[-1] != "?" or name[:-1] in kernel.parameters
            ]
            own = KernelEntry(entry.runner, None if "*" in names else tuple(names))
            if own not in kernel.entries:
                kernel.entries.append(own)
