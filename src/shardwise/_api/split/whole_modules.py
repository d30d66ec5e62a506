"""Runs the submodules named in `whole=` on whole tensors, and advises naming one where that would help."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from traceback import walk_tb
from typing import Any

from torch import nn

from shardwise._api.kernels.autograd_functions import asks_for_memory
from shardwise._api.kernels.fallback import run_whole
from shardwise._errors import ShardError
from shardwise._torch.modules import MODULE_CODE, uncompiled


class WholeForward:
    """The `forward` of a module that runs on whole tensors.

    It is an object so that the model can be copied, and pickles name its class.
    """

    __name__ = "forward"

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_whole(self.method, args, kwargs)


def modules_named(model: Any, names: Sequence[str]) -> list[nn.Module]:
    """Return the submodules that `names` stand for. A `*` stands for one part of a name, as in "layers.*.mixer"."""
    modules = _by_name(model)
    found: list[nn.Module] = []
    for pattern in [names] if isinstance(names, str) else names:
        matches = [name for name in modules if isinstance(pattern, str) and _matches(name, pattern)]
        if not matches:
            raise ShardError(
                f"split got whole={pattern!r}, but {type(model).__name__} has no such submodule. Give names from "
                f"named_modules(), such as {list(modules)[:5]}."
            )
        found += [modules[name] for name in matches]
    return found


def _by_name(model: Any) -> dict[str, nn.Module]:
    named = uncompiled(model).named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ()
    return {name.replace("._orig_mod", ""): module for name, module in named if name}


def _matches(name: str, pattern: str) -> bool:
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


@contextmanager
def explain_memory_errors(model: nn.Module | None) -> Iterator[None]:
    """Turn the error of code that has asked for the memory of a split tensor into one that names its module."""
    try:
        yield
    except Exception as error:
        if not asks_for_memory(error):
            raise
        running = [frame.f_locals["self"] for frame, _ in walk_tb(error.__traceback__) if frame.f_code is MODULE_CODE]
        names = [name for name, module in _by_name(model).items() if running and module is running[-1]]
        fix = f'Pass whole=["{names[0]}"] to shardwise.split, or give' if names else "Give"
        raise ShardError(
            f"Code in a split model asked for the memory of a tensor that is split or deferred. {fix} the function "
            f"that does so to shardwise.rule. Either runs it on whole tensors. The error was: {error}"
        ) from error
