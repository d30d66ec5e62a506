"""Autograd Functions: applying ours cheaply, the insides of a `ctx`, and intercepting users' calls of `apply`."""

import gc
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType, CellType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction, FunctionMeta

from shardwise._torch.dynamo import never_compile
from shardwise._torch.patches import APPLY_IS_PYTHON, changes, replaces, unseen_by_dynamo


def make_apply(function: type[torch.autograd.Function], direct: bool = False) -> Callable[..., Any]:
    """Return `function.apply` for one of our Functions, whose frames Dynamo will not compile.

    `direct` skips the Python half of `apply`, which serves `torch.func`. That is safe for the Functions of ops, which
    reach shardwise beneath all transforms.
    """
    never_compile(function.forward)
    never_compile(function.backward)
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]  # skips a layer of checks
    return super(torch.autograd.Function, function).apply if direct else function.apply  # type: ignore[misc]


def node_type(function: type[torch.autograd.Function]) -> type:
    """Return the type of the `grad_fn` that `function` leaves on its results."""
    return function._backward_cls


def in_function_forward() -> bool:
    """Return whether the `forward` of an autograd Function is running. Only that turns both kinds of AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


unpack_saved: Callable[[Any], tuple[Any, ...]] = BackwardCFunction.saved_tensors.__get__  # type: ignore[attr-defined]
"""Read `ctx.saved_tensors` as autograd has it, bypassing any property of that name on the class of `ctx`."""


def forward_takes_context(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context


def backward_name(function: type[Function]) -> str:
    """Return the name under which a Function defines its backward, which is "backward" or "vjp"."""
    return "backward" if function.vjp is Function.vjp else "vjp"


def replace_noted_tensors(ctx: Any, change: Callable[[Tensor], Tensor]) -> None:
    """During forward, replace the tensors that it has saved, or has marked as dirty or as not differentiable."""
    for name in ("to_save", "saved_for_forward", "dirty_tensors", "non_differentiable"):
        if tensors := getattr(ctx, name):
            setattr(ctx, name, tuple(change(x) if isinstance(x, Tensor) else x for x in tensors))


_APPLY = vars(torch._C._FunctionBase)["apply"]
_INTERCEPTED: list[Callable[..., Any]] = []
"""Our replacement of `apply`, once the patch has been made."""
KNOWN_PACKAGES = "torch.", "shardwise."
"""The packages whose Functions reach memory only through ops, and so need no interception."""


def torch_apply(cls: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    """Call `cls.apply` without the interception."""
    return _APPLY(cls, *args, **kwargs)


def intercept_apply(handler: Callable[[type[Function], Sequence[Any], dict[str, Any]], Any]) -> None:
    """Have `handler(cls, args, kwargs)` see each call of `apply` first. If it returns NotImplemented, torch goes on."""

    @changes("apply")
    def change(original: Any) -> Any:
        @unseen_by_dynamo
        def apply(cls: type[Function], /, *args: Any, **kwargs: Any) -> Any:
            result = handler(cls, args, kwargs)
            return _APPLY(cls, *args, **kwargs) if result is NotImplemented else result

        unseen_by_dynamo(handler)
        _INTERCEPTED.append(apply)
        renew_aliases(_holders_of_aliases())
        return classmethod(apply)


def renew_aliases(holders: Iterable[Any]) -> None:
    """Replace the aliases of `apply` in `holders`: dicts, lists, cells of closures, or objects with attributes.

    From torch 2.16 on, an alias such as `swiglu = SwiGLU.apply` that was taken before the patch is bound to C code, and
    would bypass the interception.
    """
    for holder in holders if _INTERCEPTED and not APPLY_IS_PYTHON else ():
        items: Iterable[tuple[Any, Any]]
        put: Callable[[Any, Any, Any], None] = setattr
        if issubclass(type(holder), dict | list):
            items, put = holder.items() if isinstance(holder, dict) else enumerate(holder), operator.setitem
            if isinstance(holder, dict) and "__module__" in holder:  # that of a class, which Python caches
                continue
        elif type(holder) is CellType:
            items = [("cell_contents", holder.cell_contents)]
        else:
            items = getattr(holder, "__dict__", {}).items()
            put = setattr if isinstance(holder, type) else object.__setattr__
        for key, alias in [item for item in items if _is_alias(item[1])]:
            put(holder, key, MethodType(_INTERCEPTED[0], alias.__self__))


def _holders_of_aliases() -> Iterator[Any]:
    """Yield all modules, and every object that the garbage collector finds to hold an alias of `apply`."""
    yield from [module for module in list(sys.modules.values()) if type(module) is ModuleType]  # also if frozen
    if aliases := tuple([x for x in gc.get_objects() if type(x) is BuiltinMethodType and _is_alias(x)]):
        yield from gc.get_referrers(*aliases)


def _is_alias(value: Any) -> bool:
    cls = value.__self__ if type(value) is BuiltinMethodType and value.__name__ == "apply" else None
    return isinstance(cls, FunctionMeta) and not cls.__module__.startswith(KNOWN_PACKAGES)


def intercept_traced_apply(subclass: type, replacement: Callable[[type[Function], str], Any]) -> None:
    """Have Dynamo trace `replacement(cls, caller)` for `cls.apply` on a `subclass` tensor, unless that is None."""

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
