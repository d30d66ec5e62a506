"""Sets up the context in which a split model runs in eager code.

No dispatch key sees an op on plain tensors, so a function mode does. The mode only picks the calls that may be
deferred. It then has their ops sent to shardwise's dispatch key, where they are recorded one by one.

A model runs on all ranks and knows nothing of pieces. So it may also read a split tensor's values, which gathers them.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from types import BuiltinFunctionType, FrameType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from shardwise._cache import BoundedCache
from shardwise._dispatch.call import ArgumentSlot, Operand
from shardwise._dispatch.deferred.aliases import is_heavy_on_all_ranks
from shardwise._dispatch.deferred.recording import deferring
from shardwise._dispatch.gather import ExternalCall, gather_warning
from shardwise._layout import Layout, guessing
from shardwise._ops.indexing.index_cache import begin_model_call
from shardwise._ops.math.elementwise import has_split_dims_of
from shardwise._refusal import refusal
from shardwise._tensor.core import NEEDS_WHOLE, ShardTensor
from shardwise._tensor.deferred import Deferred, as_ordinary
from shardwise._tensor.gathered_arrays import refusing_writes
from shardwise._tensor.local import whole
from shardwise._tensor.nests import leaves_of
from shardwise._tensor.scope import SCOPE
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.checkpoints import wrap_recomputations
from shardwise._torch.dispatcher import (
    OpOverload,
    OpOverloadPacket,
    aten_names,
    is_any_autocast_enabled,
    tree_map_only,
    without_function_mode,
)
from shardwise._torch.dynamo import never_compile
from shardwise._torch.functions import in_function_forward
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import is_about_missing_memory
from shardwise._torch.transforms import are_functorch_transforms_active, in_forward_ad, only_in_vmap

_PASS_THROUGH_MODULES = {
    "torch.overrides",
    "torch._tensor",
    "torch.functional",
    "torch.nn.functional",
    "torch.utils._device",
}
_PASS_THROUGH_MODULES |= {
    "torch._dynamo._trace_wrapped_higher_order_op"
}  # its mode lets a mask function index under vmap
"""These modules' frames lie between a caller and the mode."""
NEW_METHODS = frozenset([Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full])
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "eq ne lt le gt ge neg invert abs getitem setitem"
_CASTS = "bool byte char short int long half bfloat16 float double cfloat cdouble type cuda"
_NAMES = {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i")}
_NAMES |= {*(f"__{name}__" for name in _OTHER_OPERATORS.split()), *_CASTS.split()}
"""The names of the operators and casts that may be deferred, beside the methods that are named like aten's ops."""
_WIDEST = 16
"""The bytes of the widest dtype."""
_NOT_DEFERRED: BoundedCache[tuple[Any, ...], None] = BoundedCache(4096)
"""The calls whose results have turned out to be small, such as a layer's on a time step, or to be an operand itself."""
_SIMPLE = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size}


class _DeferringMode(TorchFunctionMode):
    """Sees every torch function that a split model calls, and defers those on plain tensors that may be large."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if type(function) is MethodWrapperType:  # an attribute is read or set
            if len(args) > 1 and function == _SET_DATA:
                args = args[0], as_ordinary(args[1])
            return function(*args, **kwargs)
        if args and type(args[0]) is ShardTensor:
            if function not in NEW_METHODS or takes_its_split(args, kwargs):
                return function(*args, **kwargs)
            name, bound = function.__name__, _size_bound(args[1:]) * _size_bound(kwargs.values())
        else:
            name = deferrable_name(function)
            if not name:
                if function is Tensor.__dlpack__ and type(args[0]) is not Deferred:
                    storage_state(args[0]).is_address_exposed = True
                return function(*args, **kwargs)
            bound = (
                _size_bound_in_transform(args, kwargs)
                if are_functorch_transforms_active()
                else _size_bound(args) * _size_bound(kwargs.values())
            )
        if bound * _WIDEST < guessing.LARGE:
            return function(*args, **kwargs)
        key = _key_of(function, args, kwargs)
        if key in _NOT_DEFERRED or not _may_defer(sys._getframe(1), kwargs):
            return function(*args, **kwargs)
        result = deferred_call(function, name, args, kwargs)
        if key and type(result) is Tensor:
            _NOT_DEFERRED.store(key, None)
        return result


never_compile(_DeferringMode.__torch_function__)


def deferred_call(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call one of torch's functions on plain tensors, and defer those of its ops whose results are large."""
    if function in NEW_METHODS and type(args[0]) is ShardTensor:
        args = torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:]
    try:
        with deferring(name):
            result = function(*args, **kwargs)
    except RuntimeError as error:
        if not is_about_missing_memory(error):
            raise
        # A few of torch's composite ops read memory by themselves, as `tensor_split` does that of its indices.
        args, kwargs = tree_map_only(Deferred, as_ordinary, (args, kwargs))
        return function(*args, **kwargs)
    if args and type(args[0]) is Deferred:
        args[0]._record.make_all_ordinary()
    return result


@contextmanager
def model_scope(like: Layout | None) -> Iterator[None]:
    """The context of a model whose input has the layout `like`. With None, nothing is deferred, and the mode is off."""
    _follow_checkpoints()
    before = SCOPE.in_model, SCOPE.like
    if (
        not SCOPE.in_model and current_autograd_node() is None
    ):  # a checkpoint's second run belongs to the call that it repeats
        begin_model_call()
    SCOPE.in_model, SCOPE.like = True, like
    has_mode = before[0] and before[1] is not None
    try:
        with (
            gathering_on_read(),
            without_function_mode(_DeferringMode) if like is None else nullcontext() if has_mode else _DeferringMode(),
        ):
            yield
    finally:
        SCOPE.in_model, SCOPE.like = before


def materialize_results(result: Any) -> Any:
    """Give memory to the deferred tensors in a model's result, unless they need a gradient. Return the result."""
    for x in leaves_of(result, Deferred):
        if type(x) is Deferred and not x.requires_grad:
            x._record.memory(x)
    return result


@cache
def _follow_checkpoints() -> None:
    """Have a checkpoint's second run enter `model_scope` again.

    It must save what the first did, although backward runs outside the model.
    """

    def change(recompute: Callable[..., Any]) -> Callable[..., Any]:
        return model_scope(SCOPE.like)(recompute) if SCOPE.in_model else recompute

    wrap_recomputations(change)


@lru_cache(maxsize=4096)
def deferrable_name(function: Any) -> str:
    """Return the function's name if it is torch's own arithmetic, which reads tensors through ops alone, or else ""."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or "torch"
    if isinstance(function, OpOverload | OpOverloadPacket):
        return name if str(function).startswith("aten.") else ""
    if module in ("torch.nn.functional", "torch.functional"):
        return name
    is_builtin = isinstance(function, BuiltinFunctionType | MethodDescriptorType | WrapperDescriptorType)
    is_torchs = module == "torch._tensor" or (is_builtin and module.partition(".")[0] == "torch")
    return name if is_torchs and (name in _NAMES or name in _op_names()) else ""


@cache
def _op_names() -> set[str]:
    return {name.removeprefix("aten::").partition(".")[0] for name in aten_names()} - {"size", "stride"}


def _size_bound(values: Any) -> float:
    """Return a cheap estimate that the elements of a call's result hardly ever exceed, or 0 if an argument is split."""
    bound: float = 1
    for value in values:
        kind = type(value)
        if kind is int:
            bound *= abs(value) + 1
        elif kind is ShardTensor:
            return 0
        elif kind is Deferred:
            bound *= guessing.LARGE
        elif isinstance(value, Tensor):
            bound *= value.numel() + 1
        elif isinstance(value, list | tuple):
            bound *= _size_bound(value)
        bound = min(bound, guessing.LARGE + 1)
    return bound


def _key_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return a key with all that decides whether a call is deferred, or () for a call that is not worth remembering."""
    key: tuple[Any, ...] = function, guessing.LARGE, is_any_autocast_enabled(), torch.get_default_dtype(), *kwargs
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if (kind is Tensor or kind is Parameter) and value.layout is torch.strided and not value.is_nested:
            if (
                kind is Tensor
                and value.nbytes >= guessing.LARGE
                and not are_functorch_transforms_active()
                and is_heavy_on_all_ranks(value)
            ):
                return ()
            key += kind, value.shape, value.stride(), value.dtype, value.device
        elif kind in _SIMPLE or (kind is tuple and _SIMPLE.issuperset(map(type, value))):
            key += kind, value
        else:
            return ()
    return () if are_functorch_transforms_active() or in_forward_ad() else key


def _size_bound_in_transform(args: Sequence[Any], kwargs: dict[str, Any]) -> float:
    """Return `_size_bound` with the batch dims that `vmap` hides.

    Models make masks by mapping a function of one query and one key.
    """
    return _size_bound(tree_map_only(Tensor, torch.func.debug_unwrap, (*args, *kwargs.values())))


def takes_its_split(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call such as `x.new_zeros(2, 3)` gives a tensor that is split as `x` is."""
    size = kwargs.get("size", args[1] if len(args) > 1 else ())
    return has_split_dims_of(args[0], size if isinstance(size, list | tuple) else args[1:])


def _may_defer(frame: FrameType | None, kwargs: dict[str, Any]) -> bool:
    """Return whether the caller is the model's own code.

    FSDP2, a compiled graph, a user's autograd Function and shardwise need buffers that have memory.
    """
    if SCOPE.like is None or kwargs.get("requires_grad") or in_function_forward():
        return False
    if are_functorch_transforms_active() and not only_in_vmap():
        return False
    while frame and (module := frame.f_globals.get("__name__") or "torch.") in _PASS_THROUGH_MODULES:
        frame = frame.f_back
    if module == "torch.nn.modules.module":  # `Module.to` makes its results the weights' data
        return False
    return not module.startswith(("torch.", "shardwise.")) or module.startswith(
        ("torch.nn.modules.", "torch.nn.utils.")
    )


@contextmanager
def gathering_on_read() -> Iterator[None]:
    """Within this context, `tolist()` and `numpy()` of a split tensor gather it."""
    before, SCOPE.read = SCOPE.read, _gather_for_read
    try:
        with refusing_writes():
            yield
    finally:
        SCOPE.read = before


def _gather_for_read(x: Any, use: str) -> Tensor:
    """Gather `x` for `use`, such as "numpy()".

    Only a model gets a warning, since a pipeline's own code reads just its finished pictures, which its caller has
    asked for whole.
    """
    if SCOPE.attempt is not None and use != "tolist()":  # a Function may write to the array, so it runs whole
        raise refusal(f"{use} {NEEDS_WHOLE} a part of {x!r}.")
    if x._spec.layout.splits and SCOPE.in_model:
        gather_warning(ExternalCall(use, False), [Operand("self", ArgumentSlot(0), x, x._spec.layout)])()
    return whole(x)
