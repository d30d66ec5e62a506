"""The insides of `nn.Module`: its hooks, its compiled forms, and the frame in which it runs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

REPLICATE = "_replicate_for_data_parallel"
"""The name of the method that gives `nn.DataParallel` a shallow copy of a module."""


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that `torch.compile` has wrapped, or else `module` itself."""
    return dict(module.named_children()).get("_orig_mod", module)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Return whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def add_forward_hook(module: torch.nn.Module, key: int, hook: Callable[..., None]) -> dict[int, Any]:
    """Register a hook that takes keywords under a fixed key, and return the table in which the caller can pause it."""
    module._forward_hooks[key], module._forward_hooks_with_kwargs[key] = hook, True
    return module._forward_hooks


def has_forward_hook(module: torch.nn.Module, key: int) -> bool:
    return key in module._forward_hooks


def remove_forward_hook(module: torch.nn.Module, key: int) -> None:
    module._forward_hooks.pop(key, None)
    module._forward_hooks_with_kwargs.pop(key, None)


def has_backward_hooks(model: torch.nn.Module) -> bool:
    """Return whether a backward hook runs for `model` or for any module in it."""
    of_all = torch.nn.modules.module._global_backward_hooks or torch.nn.modules.module._global_backward_pre_hooks
    return bool(of_all) or any(map(_has_own_backward_hooks, model.modules()))


def _has_own_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


MODULE_CODE = torch.nn.Module._call_impl.__code__
"""The code object of the function in which a module, its `self`, runs with its hooks."""


def running_module() -> torch.nn.Module | None:
    """Return the innermost module that this thread is calling, or None."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not MODULE_CODE:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
