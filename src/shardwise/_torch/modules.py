"""The insides of `nn.Module`."""

from collections.abc import Callable
from typing import Any

import torch


def weights_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of parameters. A plain tensor that is put there stands in for one.

    `torch.func.functional_call` does the same for one module, but can only call its `forward`.
    """
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table of buffers."""
    return module._buffers


REPLICATE = "_replicate_for_data_parallel"
"""The method that gives `nn.DataParallel` a shallow copy of a module."""


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped, or else `module` itself."""
    return dict(module.named_children()).get("_orig_mod", module)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def add_forward_hook(module: torch.nn.Module, key: int, hook: Callable[..., None]) -> dict[int, Any]:
    """Register a hook that takes keywords, under a fixed key. The caller can pause it in the table returned."""
    module._forward_hooks[key], module._forward_hooks_with_kwargs[key] = hook, True
    return module._forward_hooks


def has_forward_hook(module: torch.nn.Module, key: int) -> bool:
    return key in module._forward_hooks


def remove_forward_hook(module: torch.nn.Module, key: int) -> None:
    module._forward_hooks.pop(key, None)
    module._forward_hooks_with_kwargs.pop(key, None)
