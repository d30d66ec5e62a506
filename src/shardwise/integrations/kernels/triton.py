"""This module makes a Triton kernel that is launched on a ShardTensor gather it.

It wraps `kernel[grid]`, through which autotuned kernels are launched too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from shardwise._api.kernels.copies import has_wrapper
from shardwise._api.kernels.fallback import launch_whole
from shardwise._api.kernels.intercept import when_imported
from shardwise._torch.dynamo import never_compile


@never_compile
def _launch(kernel: Any, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not has_wrapper((*args, *kwargs.values())):
        return launch(*args, **kwargs)
    names = [*getattr(kernel, "arg_names", ()), *map(str, range(len(args)))][: len(args)]
    arguments = dict(zip(names, args, strict=True), **kwargs)
    return launch_whole(kernel, lambda whole: launch(*[whole.pop(name) for name in names], **whole), arguments)


def _intercept_launches(interface: Any) -> None:
    for_grid = interface.__getitem__
    interface.__getitem__ = lambda kernel, grid: partial(_launch, kernel, for_grid(kernel, grid))


when_imported("triton.runtime.jit:KernelInterface", _intercept_launches)
