"""Intercepting `torch.autograd.Function.apply`, for which torch has no hook."""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd.function import FunctionMeta

from shardwise._compat.patches import APPLY_IS_PYTHON, changes, replaces, unseen_by_dynamo

_APPLY = vars(torch._C._FunctionBase)["apply"]
_INTERCEPTED: list[Callable[..., Any]] = []
"""The function that has replaced it."""
KNOWN_PACKAGES = "torch.", "shardwise."
"""Their Functions take no memory but through ops."""


def torch_apply(cls: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply`, without the interception."""
    return _APPLY(cls, *args, **kwargs)


def intercept_apply(handler: Callable[[type[Function], Sequence[Any], dict[str, Any]], Any]) -> None:
    """Have `handler(cls, args, kwargs)` see each call first. If it returns NotImplemented, torch goes on."""

    @changes("apply")
    def change(original: Any) -> Any:
        @unseen_by_dynamo
        def apply(cls: type[Function], /, *args: Any, **kwargs: Any) -> Any:
            result = handler(cls, args, kwargs)
            return _APPLY(cls, *args, **kwargs) if result is NotImplemented else result

        unseen_by_dynamo(handler)
        _INTERCEPTED.append(apply)
        renew_aliases(module for module in list(sys.modules.values()) if type(module) is ModuleType)
        return classmethod(apply)


def renew_aliases(owners: Iterable[Any]) -> None:
    """From torch 2.16 on, an earlier `swiglu = SwiGLU.apply` is C code, which would pass the interception by.

    This replaces such attributes of the `owners`.
    """
    for owner in owners if _INTERCEPTED and not APPLY_IS_PYTHON else ():
        for name, value in list(vars(owner).items()):
            cls = value.__self__ if type(value) is BuiltinMethodType and value.__name__ == "apply" else None
            if isinstance(cls, FunctionMeta) and not cls.__module__.startswith(KNOWN_PACKAGES):
                setattr(owner, name, MethodType(_INTERCEPTED[0], cls))


def intercept_traced_apply(subclass: type, replacement: Callable[[type[Function], str], Any]) -> None:
    """If an argument is of `subclass`, Dynamo traces `replacement(cls, caller)` instead, unless that is None."""

    @replaces("traced apply")
    def call_apply(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any, /) -> Any:
        from torch._dynamo.source import AttrSource
        from torch._dynamo.variables import TensorVariable, VariableTracker

        found: list[Any] = []
        if (function := replacement(variable.fn_cls, tx.f_code.co_name)) is not None:
            VariableTracker.visit(lambda x: found.append(x.realize()), (args, kwargs))
        values = [x.proxy.node.meta.get("example_value") for x in found if isinstance(x, TensorVariable)]
        if subclass not in map(type, values):
            return original(variable, tx, args, kwargs)
        name = f"_replacement_{id(function)}"  # Dynamo must be able to reach it from a module, for its guards
        globals()[name] = function
        source = AttrSource(tx.import_source(__name__), name)
        return VariableTracker.build(tx, function, source).call_function(tx, list(args), kwargs)
