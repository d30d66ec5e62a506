"""This module intercepts each kind of kernel in place, so that references taken earlier are intercepted too.

- An autograd Function arrives through a patch of `apply`, in eager code and under Dynamo.
- An op arrives through the dispatcher.
- A Python function, or a module's `forward`, gets other code that calls its `Kernel`.
- A kernel that is named as "package.module:attribute" is intercepted once its module has been imported.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial, reduce, update_wrapper
from importlib.machinery import ModuleSpec
from itertools import count
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.autograd import Function

from shardwise._api.kernels.autograd_functions import for_shard_tensors
from shardwise._api.kernels.call import WHOLE, Kernel, KernelCall, has_split_tensor
from shardwise._api.kernels.copies import has_wrapper, tensors_in
from shardwise._api.kernels.draws import HAS_DRAWN, has_drawn, random_state
from shardwise._api.kernels.planning import RuleDoesNotFit
from shardwise._api.kernels.rules import KernelRule, RuleLabels, pattern_of
from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._dispatch.registry import DECOMPOSITIONS, RULES, Decomposition, DimLabels, Program, Rule, program_wrapper
from shardwise._errors import ShardError
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import traced
from shardwise._torch import functions
from shardwise._torch.dispatcher import OpOverload, OpOverloadPacket, has_fake_kernel, overload_of
from shardwise._torch.dynamo import is_never_compiled, never_compile
from shardwise._torch.functions import forward_takes_context
from shardwise._torch.patches import changes
from shardwise._torch.transforms import are_functorch_transforms_active

KERNEL = "_shardwise_kernel"
"""A Python function or a Function's class keeps its `Kernel` in this attribute."""


def kernel_of_function(cls: type[Function]) -> Kernel:
    """Return the `Kernel` of an autograd Function, and create it on first use."""
    if KERNEL not in vars(cls):
        parameters = list(inspect.signature(cls.forward).parameters.values())
        takes_ctx = forward_takes_context(cls) and parameters[0].kind != parameters[0].VAR_POSITIONAL
        kernel = Kernel(cls.__qualname__, cls.apply, inspect.Signature(parameters[takes_ctx:]))
        kernel.original = _without_rule(cls, kernel)
        setattr(cls, KERNEL, kernel)
    return vars(cls)[KERNEL]


def _without_rule(cls: type[Function], kernel: Kernel) -> Any:
    """Return a function that applies `cls` as torch does, without coming back here."""

    def apply_without_rule(*args: Any, **kwargs: Any) -> Any:
        while kwargs:  # torch takes no keywords here before 2.16
            name = kernel.positional[len(args)]
            args = (*args, kwargs.pop(name) if name in kwargs else kernel.defaults[name])
        if torch.compiler.is_dynamo_compiling():
            return cls.apply(*args)
        return functions.torch_apply(cls, *args)

    return apply_without_rule


def _apply(cls: type[Function], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Take over a `Function.apply` that has a ShardTensor or deferred argument, or return NotImplemented.

    Every `Function.apply` of the process comes here.
    """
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
    """Return what Dynamo traces for `cls.apply` on a ShardTensor in the function `caller`. None leaves it to torch."""
    return None if caller == "apply_without_rule" else vars(cls).get(KERNEL)


functions.intercept_apply(_apply)
functions.intercept_traced_apply(ShardTensor, _traced_in_place_of)


def intercept_op(op: OpOverload, kernel: Kernel) -> None:
    """Route an op's calls to `kernel`. Call this when the kernel is new, and again when it gets a user's rule.

    A custom op with a rule that torch's own ops could have takes their cached programs, as long as no operand has to be
    cut or moved. That takes a quarter of the time in Python.
    """
    handler, rule = partial(_on_split_tensors, kernel), _ordinary_rule(op, kernel)
    DECOMPOSITIONS["first"].replace(op, Decomposition(handler, lambda *args, **kwargs: rule is None))
    if rule is not None:
        RULES.replace(op, Rule(partial(_dims_if_in_place, kernel, rule)))
        DECOMPOSITIONS["across"].replace(op, Decomposition(handler, None))
        program_wrapper.replace(op, partial(_refusing_draws, kernel, rule))
    intercept_ops([op.name()])


def _on_split_tensors(kernel: Kernel, call: Call) -> Any:
    return kernel.on_split_tensors(call.args, call.kwargs, NotImplemented)


def _ordinary_rule(op: OpOverload, kernel: Kernel) -> KernelRule | None:
    """Return the kernel's first rule if one of torch's own ops could have it, and otherwise None."""
    rule = kernel.entries[0].runner if kernel.entries else None
    if type(rule) is not KernelRule or rule.halo or rule.when or rule.unread or rule.named or kernel.written:
        return None
    rule_labels = RuleLabels(*rule.rule_labels)
    is_special = rule_labels.added or rule_labels.grouped or rule_labels.mean or rule_labels.written
    is_custom = op.namespace != "aten" and torch.Tag.nondeterministic_seeded not in op.tags and has_fake_kernel(op)
    return rule if is_custom and not is_special else None


def _dims_if_in_place(kernel: Kernel, rule: KernelRule, call: Call) -> DimLabels | None:
    """Return the op's dims if no operand has to move.

    None leaves the call to the `Kernel`, which also explains a gather and pads empty pieces.
    """
    try:
        plan, tensors = KernelCall(kernel, call.args, call.kwargs).plan(rule)
    except RuleDoesNotFit:
        return None
    given = [x._spec.layout if type(x) is ShardTensor else plan.mesh.whole for x in tensors]
    if plan.traced or plan.inputs != given or any(0 in split.sizes for cut in plan.cuts.values() for split in cut):
        return None
    return pattern_of(RuleLabels(*rule.rule_labels))(call)


def _refusing_draws(kernel: Kernel, rule: KernelRule, call: Call, program: Program) -> Program:
    """Wrap a program that runs a custom op on split pieces, so that it raises if the op draws random numbers."""
    is_split = any(operand.layout.splits for operand in call.operands)
    if call.traced or not is_split or _dims_if_in_place(kernel, rule, call) is None:
        return program
    device = call.x.device

    def checked(*args: Any, **kwargs: Any) -> Any:
        state = random_state(device)
        result = program(*args, **kwargs)
        if has_drawn(device, state):
            raise refusal(f"{kernel.name} {HAS_DRAWN}")
        return result

    return checked


_OPS: dict[str, Kernel] = {}
_NUMBERS = count()


def intercept(target: Any) -> list[Kernel]:
    """Intercept `target`, if that has not been done, and return its `Kernel`, or one for each overload of an op."""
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
    """Return the class's `forward`, after giving it one of its own if it shares that of a base class."""
    if "forward" not in vars(cls):
        inherited = cls.forward
        forward = update_wrapper(lambda self, *args, **kwargs: inherited(self, *args, **kwargs), inherited, updated=())
        cls.forward = forward
    return vars(cls)["forward"]


def _kernel_of_python(function: FunctionType, name: str) -> Kernel:
    """Replace the function's code with a call of its `Kernel`, whose `original` is a copy with the old code."""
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
    """Tell whether the code has been replaced. The attribute cannot, since `functools.wraps` copies it to wrappers."""
    return function.__code__.co_filename == "<shardwise.rule>"


def _relay(key: str, cells: int) -> Any:
    """Compile code that calls the global `key`. Python lets it replace only code with as many free variables."""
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


Action = Callable[[Any], None]
_WANTED: dict[str, list[tuple[str, Action]]] = {}
"""This maps a pattern of module names to the attributes that are wanted there, each with its action."""


def when_imported(name: str, action: Action) -> None:
    """Call `action` on the object that `name` names, in each module that matches, from the first mesh on."""
    pattern, _, attribute = name.partition(":")
    _WANTED.setdefault(pattern, []).append((attribute, action))
    if _FINDER in sys.meta_path:
        for module in [module for key, module in list(sys.modules.items()) if fnmatchcase(key, pattern)]:
            _apply_action(module, attribute, action)


def _apply_action(module: Any, attribute: str, action: Action) -> None:
    """Call `action` on the module's attribute, if it has that.

    This reads the module's `__dict__`, since asking a lazy module for an attribute would import more.
    """
    first, *rest = attribute.split(".")
    target = reduce(lambda owner, name: getattr(owner, name, None), rest, getattr(module, "__dict__", {}).get(first))
    if target is not None:
        action(target)


def _wanted_in(name: str) -> list[tuple[str, Action]]:
    return [item for pattern, items in _WANTED.items() if fnmatchcase(name, pattern) for item in items]


class _Finder:
    """This import hook leaves the finding to the others, and acts on a module as soon as its code has run."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if not _wanted_in(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        loader: Any = spec and spec.loader
        if loader is not None and not isinstance(loader, type):  # a class loads built-in modules
            run = loader.exec_module

            def exec_module(module: Any) -> None:
                del loader.exec_module
                run(module)
                for attribute, action in _wanted_in(name):
                    _apply_action(module, attribute, action)

            loader.exec_module = exec_module
        return spec


_FINDER = _Finder()


@changes("imports")
def _watch_imports(finders: list[Any]) -> list[Any]:
    finders.insert(0, _FINDER)
    for name, module in list(sys.modules.items()):
        for attribute, action in _wanted_in(name):
            _apply_action(module, attribute, action)
    return finders
