"""Where users' autograd Functions arrive if they are applied to a ShardTensor, in eager code and under Dynamo."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import Function

from shardwise._api.kernels.call import Kernel, has_split_tensor
from shardwise._compat import functions
from shardwise._tensor.core import ShardTensor

KERNEL = "_shardwise_kernel"
"""The attribute of a Python function or a Function's class that has its `Kernel`."""


def kernel_of_function(cls: type[Function]) -> Kernel:
    if KERNEL not in vars(cls):
        parameters = list(inspect.signature(cls.forward).parameters.values())
        takes_ctx = cls.setup_context is Function.setup_context and parameters[0].kind != parameters[0].VAR_POSITIONAL
        kernel = Kernel(cls.__qualname__, None, inspect.Signature(parameters[takes_ctx:]))  # type: ignore[arg-type]
        kernel.original = _without_rule(cls, kernel)
        setattr(cls, KERNEL, kernel)
        functions.renew_aliases(cls)
    return vars(cls)[KERNEL]  # type: ignore[no-any-return]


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
    kernel = vars(cls).get(KERNEL)
    if kernel is None or not (has_split_tensor(args) or has_split_tensor(tuple(kwargs.values()))):
        return NotImplemented
    return kernel.on_split_tensors(args, kwargs)


def _traced_in_place_of(cls: type[Function], caller: str) -> Any:
    """What Dynamo traces for `cls.apply` on a ShardTensor, in the function named `caller`. None leaves it to torch."""
    return None if caller == "apply_without_rule" else vars(cls).get(KERNEL)


functions.intercept_apply(_apply)
functions.intercept_traced_apply(ShardTensor, _traced_in_place_of)
