"""Deals with programs that call a split model's submodules directly.

Those that stand for the whole model, such as `model.base_model`, are split with it. The others stay plain, so that one
rank can call them alone, and they warn if they work on a large tensor that is whole.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._api.split.copies import SETTINGS
from shardwise._dispatch.scaling import warn_of_scaling
from shardwise._layout.guessing import is_large
from shardwise._stack import frames
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of
from shardwise._tensor.scope import SCOPE
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.dynamo import never_compile
from shardwise._torch.modules import MODULE_CODE, add_forward_hook, has_forward_hook, remove_forward_hook

_HOOK = -0x5357
"""The key of the forward hook that warns of direct calls. Torch's own keys are not negative."""
_HOOKS = "_shardwise_hooks"
_DEPTH = 2
"""So many levels of submodules are watched, as in `model.backbone.stem`."""
_FOUND_INSIDE: WeakKeyDictionary[nn.Module, tuple[torch.Size, int]] = WeakKeyDictionary()
"""For a watched module that is running, the shape and bytes of a large tensor that a submodule has seen."""


def backbones_of(model: nn.Module) -> list[nn.Module]:
    """Return the submodules that take the model's own inputs, by the conventions of Transformers and PEFT."""

    def is_backbone(name: str, child: nn.Module) -> bool:
        is_stack = _is_transformers(model) and (name in ("encoder", "decoder") or _is_transformers(child))
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule)
        return is_callable and (is_stack or name in ("model", "base_model"))

    children = [child for name, child in model.named_children() if is_backbone(name, child)]
    return [part for child in children for part in (child, *backbones_of(child))]


def _is_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


class _DirectCallHooks:
    """Holds the submodules' tables of forward hooks.

    Within this context the hook is taken out of them, so that it costs a call of the whole model nothing.
    """

    def __init__(self, tables: Iterable[dict[int, Any]]) -> None:
        self.tables = list(tables)

    @never_compile
    def __enter__(self) -> None:
        for table in self.tables:
            table.pop(_HOOK, None)

    @never_compile
    def __exit__(self, *exception: object) -> None:
        for table in self.tables:
            table[_HOOK] = _after_call


def watch_direct_calls(model: nn.Module, split_parts: Collection[nn.Module]) -> None:
    """Have the submodules near the top of `model`, and of its split parts, warn if they are called from outside it."""
    tops = [part for part in model.modules() if part is model or part in split_parts]
    found = {module: None for part in tops for module in _submodules_to_watch(part, _DEPTH)}
    watched = [module for module in found if not any(inner in split_parts for inner in module.modules())]
    vars(model)[_HOOKS] = _DirectCallHooks(add_forward_hook(module, _HOOK, _after_call) for module in watched)


@never_compile
def without_direct_call_hooks(model: nn.Module | None) -> AbstractContextManager[None]:
    """Return the context in which a split model runs, so that its submodules do not warn."""
    return nullcontext() if model is None else vars(model).get(_HOOKS, nullcontext())


def stop_watching(module: nn.Module) -> None:
    vars(module).pop(_HOOKS, None)
    remove_forward_hook(module, _HOOK)


def _submodules_to_watch(module: nn.Module, depth: int) -> Iterator[nn.Module]:
    """Yield the submodules with weights, down to `depth` levels. Of a stack of layers, the first is enough."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    for child in children[:1] if isinstance(module, nn.Sequential | nn.ModuleList) else children:
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _submodules_to_watch(child, 1)
        elif not isinstance(child, torch.jit.ScriptModule):
            yield child
            yield from _submodules_to_watch(child, depth - 1) if depth > 1 else ()


@never_compile
def _after_call(module: nn.Module, *call: Any) -> None:
    """Warn if a submodule was called directly on a large whole tensor.

    This never communicates. Backward may run a checkpointed layer again, which is no direct call.
    """
    if torch.compiler.is_compiling() or SCOPE.in_model or current_autograd_node() is not None or torch.jit.is_tracing():
        return
    found, tensors = _FOUND_INSIDE.pop(module, None), leaves_of(call)
    if "forward" in vars(module).get(SETTINGS, ()) or any(type(x) is ShardTensor for x in tensors):
        return
    if not (dist.is_initialized() and dist.get_world_size() > 1):
        return
    found = found or next(((x.shape, x.numel() * x.itemsize) for x in tensors if _is_large(x)), None)
    if found and (outer := _watched_caller(module)) is not None:
        _FOUND_INSIDE[outer] = found
    elif found:
        shape, size = found
        problem = (
            f"is a part of a split model, but was called directly, so it works on a tensor {tuple(shape)}, {size:,} "
            "bytes, that is whole on every rank. Pass that part to shardwise.split too, or name the method that calls "
            "it in methods=."
        )
        warn_of_scaling("whole", type(module).__name__, problem, elements=shape.numel())


def _is_large(x: Tensor) -> bool:
    return not (isinstance(x, nn.Parameter) or x.is_nested or x.is_meta) and is_large(x.shape, x.itemsize)


def _watched_caller(module: nn.Module) -> nn.Module | None:
    """Return the nearest watched module whose call has led to that of `module`."""
    running = (frame.f_locals["self"] for frame in frames(inspect.currentframe()) if frame.f_code is MODULE_CODE)
    return next((outer for outer in running if outer is not module and has_forward_hook(outer, _HOOK)), None)
