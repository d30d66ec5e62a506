"""Intercepting each kind of kernel from outside, so that references which were taken earlier are intercepted too."""

import inspect
from functools import update_wrapper
from itertools import count
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.autograd import Function

from shardwise._api.kernels.call import Kernel
from shardwise._api.kernels.functions import KERNEL, kernel_of_function
from shardwise._api.kernels.ops import intercept_op
from shardwise._dispatch.call import parameters_of
from shardwise._errors import ShardError
from shardwise._torch.dispatcher import OpOverload, OpOverloadPacket, overload_of
from shardwise._torch.dynamo import is_never_compiled, never_compile

_OPS: dict[str, Kernel] = {}
_NUMBERS = count()


def kernels_of(target: Any) -> list[Kernel]:
    """The kernel that stands for `target` from now on. A family of ops has one for each overload."""
    target = overload_of(target)
    if isinstance(target, OpOverloadPacket):
        return [_kernel_of_op(getattr(target, name)) for name in target.overloads()]
    if isinstance(target, OpOverload):
        return [_kernel_of_op(target)]
    if isinstance(owner := getattr(target, "__self__", None), type) and target.__name__ == "apply":
        target = owner
    if isinstance(target, type) and issubclass(target, Function):
        return [kernel_of_function(target)]
    if isinstance(target, nn.Module) and type(target).__qualname__.endswith(".<locals>.Func"):
        target = type(target)  # the `kernels` package turns a function into the one instance of such a class
    if isinstance(target, type) and issubclass(target, nn.Module):
        return [_kernel_of_python(_own_forward(target), target.__qualname__.rpartition(".")[2])]
    if isinstance(target, FunctionType):
        return [_kernel_of_python(target, target.__qualname__)]
    advice = "Pass its class." if isinstance(target, nn.Module | MethodType) else "Wrap it in a Python function."
    raise ShardError(
        f"rule takes an operator, an autograd Function, a Python function or a class of modules, but got {target!r}. "
        + advice
    )


def _own_forward(cls: type[nn.Module]) -> FunctionType:
    """One that no base class shares."""
    if "forward" not in vars(cls):
        inherited = cls.forward
        forward = update_wrapper(lambda self, *args, **kwargs: inherited(self, *args, **kwargs), inherited, updated=())
        cls.forward = forward
    return vars(cls)["forward"]


def _kernel_of_python(function: FunctionType, name: str) -> Kernel:
    """The function gets other code, which calls the kernel. A copy keeps the code that it had."""
    kernel: Kernel | None = vars(function).get(KERNEL)
    if kernel is not None and _is_relay(function):
        return kernel
    code, signature = function.__code__, inspect.signature(function)
    original = FunctionType(code, function.__globals__, code.co_name, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original).update(vars(function))
    kernel, key = Kernel(name, original, signature), f"{KERNEL}_{next(_NUMBERS)}"
    while key in function.__globals__:  # a function that was pickled has brought its own
        key += "_"
    function.__globals__[key] = kernel
    function.__code__ = _relay(key, len(code.co_freevars)).replace(co_name=code.co_name)
    vars(function).update({KERNEL: kernel, "__signature__": signature})
    vars(function).setdefault("__wrapped__", original)
    if is_never_compiled(function):
        never_compile(function)
    return kernel


def _is_relay(function: FunctionType) -> bool:
    """`functools.wraps` copies a function's attributes to its wrapper, which is another kernel."""
    return function.__code__.co_filename == "<shardwise.rule>"


def _relay(key: str, cells: int) -> Any:
    """Code that calls the global `key`. Python lets it replace only code with as many free variables."""
    names = ", ".join(f"cell{i}" for i in range(cells))
    scope: dict[str, Any] = {}
    source = (
        f"def outer({names}):\n"
        f"  def relay(*args, **kwargs):\n"
        f"    {f'nonlocal {names}' if cells else 'pass'}\n"
        f"    return {key}(*args, **kwargs)\n"
        f"  return relay"
    )
    exec(compile(source, "<shardwise.rule>", "exec"), scope)
    return scope["outer"](*[None] * cells).__code__


def _kernel_of_op(op: OpOverload) -> Kernel:
    if op.name() not in _OPS:
        parameters = parameters_of(op).values()
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        signature = inspect.Signature(
            [inspect.Parameter(p.name, kinds[p.position is None], default=p.default) for p in parameters]
        )
        kernel = Kernel(str(op), op, signature, [p.name for p in parameters if p.takes_tensors])
        kernel.written = " ".join(p.name for p in parameters if p.written)
        _OPS[op.name()] = kernel
        intercept_op(op, kernel)
    return _OPS[op.name()]
