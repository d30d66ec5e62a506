"""Where users' autograd Functions arrive if they are applied to a ShardTensor, in eager code and under Dynamo."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import Function

from shardwise._api.kernels.call import WHOLE, Kernel, has_split_tensor
from shardwise._api.kernels.copies import has_wrapper, tensors_in
from shardwise._api.kernels.unruled import for_shard_tensors
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import traced
from shardwise._torch import functions
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import forward_takes_context
from shardwise._torch.transforms import are_functorch_transforms_active

KERNEL = "_shardwise_kernel"
"""The attribute of a Python function or a Function's class that has its `Kernel`."""


def kernel_of_function(cls: type[Function]) -> Kernel:
    if KERNEL not in vars(cls):
        parameters = list(inspect.signature(cls.forward).parameters.values())
        takes_ctx = forward_takes_context(cls) and parameters[0].kind != parameters[0].VAR_POSITIONAL
        kernel = Kernel(cls.__qualname__, None, inspect.Signature(parameters[takes_ctx:]))  # type: ignore[arg-type]
        kernel.original = _without_rule(cls, kernel)
        setattr(cls, KERNEL, kernel)
    return vars(cls)[KERNEL]


def _without_rule(cls: type[Function], kernel: Kernel) -> Any:
    def apply_without_rule(*args: Any, **kwargs: Any) -> Any:
        while kwargs:  # torch takes no keywords here before 2.16
            name = kernel.positional[len(args)]
            args = (*args, kwargs.pop(name) if name in kwargs else kernel.defaults[name])
        if torch.compiler.is_dynamo_compiling():
            return cls.apply(*args)
        return functions.torch_apply(cls, *args)

    return apply_without_rule


def _apply(cls: type[Function], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Every `Function.apply` of the process comes here. NotImplemented leaves it to torch."""
    values = (*args, *kwargs.values()) if kwargs else args
    kernel = vars(cls).get(KERNEL)
    if (kernel is None and cls.__module__.startswith(functions.KNOWN_PACKAGES)) or not has_wrapper(values):
        return NotImplemented
    return _on_wrappers(cls, kernel, args, kwargs)


@never_compile
def _on_wrappers(cls: type[Function], kernel: Kernel | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_eager = not (are_functorch_transforms_active() or any(map(traced, tensors_in((*args, *kwargs.values())))))
    on_purpose = kernel is not None and kernel.entries[:1] == [WHOLE]
    result = NotImplemented
    if kernel is not None and not (on_purpose and is_eager) and has_split_tensor((args, kwargs)):
        result = kernel.on_split_tensors(args, kwargs, NotImplemented)
    if result is not NotImplemented or not is_eager:
        return result
    if kwargs:
        ctx = [None] * forward_takes_context(cls)
        bound = inspect.signature(cls.forward).bind(*ctx, *args, **kwargs)
        args, kwargs = bound.args[len(ctx) :], bound.kwargs
    return functions.torch_apply(for_shard_tensors(cls, on_purpose), *args, **kwargs)


def _traced_in_place_of(cls: type[Function], caller: str) -> Any:
    """What Dynamo traces for `cls.apply` on a ShardTensor, in the function named `caller`. None leaves it to torch."""
    return None if caller == "apply_without_rule" else vars(cls).get(KERNEL)


functions.intercept_apply(_apply)
functions.intercept_traced_apply(ShardTensor, _traced_in_place_of)
