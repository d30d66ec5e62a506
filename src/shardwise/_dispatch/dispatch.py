"""The entry points at which ops on ShardTensors arrive, and the cache of their programs.

An op first arrives above autograd, at the dispatch key that ShardTensors have. Most ops run there, so that autograd
records only what happens to the pieces. Views and writes go on to autograd, which must see them on the ShardTensor
itself, and arrive again below it, in `__torch_dispatch__`. At either level, an op has a *step*: a function that is put
together on its first call from just those parts that the op needs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, get_autocast_dtype, get_default_dtype, is_autocast_enabled

from shardwise._cache import BoundedCache
from shardwise._collectives.agreement import share_error
from shardwise._dispatch.call import Call, tensor_arguments
from shardwise._dispatch.deferred import recording
from shardwise._dispatch.deferred.aliases import LIVE_DEFERRALS
from shardwise._dispatch.deferred.inference import INFERRED
from shardwise._dispatch.distributed import is_distributed, run_distributed
from shardwise._dispatch.functional import lower_functional
from shardwise._dispatch.registry import DECOMPOSITIONS, RULES, Lowering, Program, lowering, works_along_split_dims
from shardwise._dispatch.views import lower_view
from shardwise._dispatch.writes import lower_write, out_names, write_step_above
from shardwise._errors import ShardError
from shardwise._refusal import refusal
from shardwise._tensor.backward import function_inputs, keep_gradients_plain
from shardwise._tensor.core import IMPL, ShardTensor, Step
from shardwise._torch.dispatcher import (
    OpOverload,
    aten_names,
    intercept,
    is_any_autocast_enabled,
    is_composite,
    op_named,
    redispatch,
    schema_named,
    tree_leaves,
)
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import in_function_forward
from shardwise._torch.transforms import in_forward_ad, in_jvp

_DEVICE_TYPES = "cpu", (torch.accelerator.current_accelerator() or torch.device("cuda")).type

_PROGRAMS: BoundedCache[tuple[Any, ...], Program] = BoundedCache(4096)
"""The program for each op and kind of arguments. It is bounded because lengths change at every step in real jobs."""
_BELOW: dict[int, Step] = {}
"""The step of each op below autograd, by the op's id."""
_ABOVE: dict[str, list[Any]] = {}
"""For each intercepted op's name, a list of the op and its step above autograd, which its first call fills."""
Check = Callable[[OpOverload, Sequence[Any], dict[str, Any]], None]
_CHECKS: list[Check] = []


def intercept_ops(names: Iterable[str] = ()) -> None:
    """Intercept the ops that the registry covers, and clear the caches.

    Call this whenever the registry has changed. `names` are any ops outside aten that it now covers.
    """
    later = [name for name in lowering.entries if name.startswith("torch_nn::")]  # torch defines these on first use
    for name in (*aten_names(), *later, *names):
        if name not in _ABOVE and (name in later or _needs_interception(name)):
            intercept(name, _kernel(name))
    _PROGRAMS.clear()
    _BELOW.clear()
    INFERRED.clear()
    for found in _ABOVE.values():
        found.clear()


def check_ops(check: Check | None) -> None:
    """Have `check` see each op before it runs. The steps are swapped, so that without one an op costs no more."""
    _CHECKS[:] = [check] if check else []
    for found in _ABOVE.values():
        found.clear()


def _needs_interception(name: str) -> bool:
    """Return whether an op must arrive above autograd.

    Views go straight to autograd, and so do composite ops that the registry does not know, which are decomposed there.
    """
    schema = schema_named(name)
    if DECOMPOSITIONS["first"].find(name) or schema.is_mutable:
        return True
    if any(result.alias_info for result in schema.returns):
        return False
    return not is_composite(name) or bool(RULES.find(name)) or works_along_split_dims(name)


def _kernel(name: str) -> Callable[..., Any]:
    """Make the kernel that torch's dispatcher calls for this op, above autograd."""
    found: list[Any] = _ABOVE.setdefault(name, [])

    @never_compile
    def above_autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            op, step = found
        except ValueError:  # the first call, or the first since the tables changed
            found[:] = op, step = op_named(name), _checked(_step_above(op_named(name)))
        if LIVE_DEFERRALS and recording.involves_deferred(args, kwargs):
            result = recording.above_autograd(op, keys, args, kwargs)
            if result is not NotImplemented:
                return result
        if in_function_forward():
            keep_gradients_plain(function_inputs())
        if in_forward_ad() and not in_jvp():
            raise refusal(f"{op} got a ShardTensor under torch.autograd.forward_ad. Use torch.func.jvp or backward().")
        try:
            result = step(op, args, kwargs)
            return redispatch(op, keys, args, kwargs) if result is NotImplemented else result
        except Exception as error:
            _share_kernel_error(error, args, kwargs)
            raise

    return above_autograd


def _share_kernel_error(error: Exception, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Tell the other ranks of a kernel's error, which may depend on the values in this rank's piece.

    A ShardError follows from what all ranks know, so each of them raises it by itself.
    """
    spec = next((x._spec for x in tree_leaves((args, kwargs)) if type(x) is ShardTensor), None)
    if spec is not None and not spec.traced and not isinstance(error, ShardError):
        share_error(spec.layout.mesh, error)


def _pass_on(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return NotImplemented


def _checked(step: Step) -> Step:
    """Wrap `step`, so that the check of `check_ops` runs first, if there is one."""
    if not _CHECKS:
        return step
    check = _CHECKS[0]

    def checked(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        check(op, args, kwargs)
        return step(op, args, kwargs)

    return checked


def _step_above(op: OpOverload) -> Step:
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return _decomposed_first(op, _pass_on)
    return _decomposed_first(op, write_step_above(op) if op._schema.is_mutable else _cached(op, lower_functional))


def _step_below(op: OpOverload) -> Step:
    if is_distributed(op):
        return run_distributed
    if op is torch.ops.aten.size.default:  # C++ that takes no symbolic sizes, which so become constants of the graph
        return lambda op, args, kwargs: [int(n) for n in args[0].shape]
    if op.is_view:
        return _decomposed_first(op, _pass_on if is_composite(op) else _cached(op, lower_view))
    if op._schema.is_mutable:
        return _decomposed_first(op, _cached(op, lower_write))
    if is_composite(op) and not _needs_interception(op.name()):  # in inference mode, autograd has not taken it apart
        return _pass_on
    # Few such ops get here: custom ops without a rule, and what autograd calls inside a write.
    planned, custom = _decomposed_first(op, _cached(op, lower_functional)), op.namespace != "aten"

    def step(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if custom:
            keep_gradients_plain(x for _, _, x in tensor_arguments(op, args, kwargs))
        with torch.no_grad():
            return planned(op, args, kwargs)

    return step


def _decomposed_first(op: OpOverload, step: Step) -> Step:
    """Wrap `step`, so that the op's decomposition of the stage "first" is tried before it, if there is one."""
    found = DECOMPOSITIONS["first"].find(op)
    if found is None or out_names(op):
        return step
    handler, applies = found

    def try_decomposition(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if applies is None or applies(*args, **kwargs):
            result = handler(Call(op, args, kwargs))
            if result is not NotImplemented:
                return result
        return step(op, args, kwargs)

    return try_decomposition


def _cached(op: OpOverload, lower: Lowering) -> Step:
    """Make the step that finds a call's program in the cache, or has `lower` build it. Every op takes this hot path."""
    # The numbers of an elementwise op, a learning rate say, change often and decide no shape.
    by_type = (float, complex) if torch.Tag.pointwise in op.tags else ()
    types = [str(argument.type) for argument in op._schema.arguments]
    lists_of_ints = not any("List[" in kind and not ("int]" in kind or "bool]" in kind) for kind in types)
    number = id(op)

    def key_of(value: Any) -> Any:
        kind = type(value)
        if kind is ShardTensor:
            return value._spec, value.device
        if isinstance(value, Tensor):
            stride = value.stride() if value.layout is torch.strided else value.layout
            return value.shape, stride, value.dtype, value.device, kind
        if kind is list or kind is tuple:
            return tuple(map(key_of, value))
        return kind if kind in by_type or kind is torch.Generator else (kind, value)

    def step(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Besides the arguments, a program depends on the settings that decide dtypes. It reads all others as it runs.
        key: tuple[Any, ...] = (number, get_default_dtype())
        if is_any_autocast_enabled():
            key += (*map(is_autocast_enabled, _DEVICE_TYPES), *map(get_autocast_dtype, _DEVICE_TYPES))
        for a in args:
            kind = type(a)
            if kind is ShardTensor:
                key += (a._spec, a.device)
            elif kind is int or a is None:
                key += (a,)
            else:
                key += (tuple(a) if kind is list and lists_of_ints else key_of(a),)
        if kwargs:
            key += (*kwargs, *map(key_of, kwargs.values()))
        try:
            program = _PROGRAMS.get(key)
        except TypeError:  # a traced spec or a SymInt: the same lowering, with no cache and no guard
            key, program = (), None
        if program is None:
            program = lower(Call(op, args, kwargs))
            if key:
                _PROGRAMS.store(key, program)
        return program(*args, **kwargs)

    return step


IMPL.steps_below_autograd, IMPL.plan_step_below_autograd, IMPL.share_op_error = _BELOW, _step_below, _share_kernel_error
