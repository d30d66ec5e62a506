"""Inside a split model in eager code. No dispatch key sees an op on plain tensors, so a function mode does."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._api.split import made
from shardwise._api.split.reading import reading
from shardwise._comm.groups import device_mesh_of
from shardwise._compat.checkpoints import wrap_recomputations
from shardwise._compat.dispatcher import in_function_forward, never_compile, tree_leaves, tree_map_only, without_modes
from shardwise._compat.transforms import in_transform
from shardwise._sharding import Layout
from shardwise._sharding.guessing import is_large
from shardwise._tensor.scope import SCOPE

_PLAIN = Tensor, nn.Parameter
_ON_THE_WAY = "torch.overrides", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.utils._device"
"""These modules' frames lie between a caller and the mode."""
_FUNCTIONS = made.FUNCTIONS


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and function in _FUNCTIONS:
            return _call(function, args, kwargs)
        return function(*args, **kwargs)


never_compile(_Mode.__torch_function__)


@contextmanager
def inside(like: Layout | None) -> Iterator[None]:
    _follow_checkpoints()
    before = SCOPE.in_model, SCOPE.like
    SCOPE.in_model, SCOPE.like = True, like
    try:
        with reading(), nullcontext() if before[0] else _Mode():
            yield
    finally:
        SCOPE.in_model, SCOPE.like = before


@cache
def _follow_checkpoints() -> None:
    """A second run must save what the first did, although backward runs outside the model."""

    def change(recompute: Callable[..., Any]) -> Callable[..., Any]:
        return inside(SCOPE.like)(recompute) if SCOPE.in_model else recompute

    wrap_recomputations(change)


class _Form(NamedTuple):
    """Of a plain tensor."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype


class _NotPlain(Exception):
    pass


def _form_of(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN and value.layout is torch.strided and not value.is_nested:
        return _Form(value.shape, value.stride(), value.dtype)
    if kind is tuple or kind is list or kind is torch.Size:
        return tuple([_form_of(item) for item in value])
    if kind is slice or isinstance(value, Tensor) or kind.__hash__ is None:
        raise _NotPlain
    return value


@lru_cache(maxsize=4096)
def _result_of(function: Any, args: Any, kwargs: Any, *_: object) -> Tensor | None:
    """On the meta device. The other arguments only tell calls apart."""

    def on_meta(value: Any) -> Any:
        if type(value) is _Form:
            return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
        return tuple(map(on_meta, value)) if type(value) is tuple else value

    options = dict(on_meta(kwargs)) | ({"device": "meta"} if _FUNCTIONS[function] in made.FACTORIES else {})
    try:
        with without_modes():
            result = function(*on_meta(args), **options)
    except Exception:  # the call itself raises the same, or its result depends on values
        return None
    return result if type(result) is Tensor else None


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    like, name = SCOPE.like, _FUNCTIONS[function]
    if like is None or (args and isinstance(args[0], Tensor) and type(args[0]) not in _PLAIN) or "out" in kwargs:
        return function(*args, **kwargs)
    try:
        forms = _form_of(args), _form_of(tuple(kwargs.items()))
    except _NotPlain:
        return function(*args, **kwargs)
    kinds = tuple(map(type, (*args, *kwargs.values())))  # 1, 1.0 and True are equal, but give other dtypes
    result = _result_of(function, *forms, kinds, torch.get_default_dtype())
    if result is None or not is_large(result.shape, result.itemsize) or not _is_called_by_the_model():
        return function(*args, **kwargs)
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if name not in made.FACTORIES:
        place = made.operand_to_cut(operands, result, like)
        if place is not None and _is_on(like, operands[place].device):
            rest = iter([made.cut(x, like) if i == place else x for i, x in enumerate(operands)])
            args, kwargs = tree_map_only(Tensor, lambda _: next(rest), (args, kwargs))
    elif len(operands) == name.startswith("new_") and made.is_worth_making_split(name, result, args, kwargs, like):
        device = torch.device(kwargs.get("device") or (operands[0].device if operands else torch.get_default_device()))
        if _is_on(like, device):
            return made.filled(name, made.values_of(name, args, kwargs), result.shape, result.dtype, device, like)
    return function(*args, **kwargs)


def _is_on(like: Layout, device: torch.device) -> bool:
    return device.type == device_mesh_of(like.mesh).device_type


def _is_called_by_the_model() -> bool:
    """Not by FSDP2, a compiled graph, a user's autograd Function or shardwise, whose buffers must be plain."""
    frame: Any = inspect.currentframe().f_back.f_back.f_back  # type: ignore[union-attr]
    while (module := frame.f_globals.get("__name__") or "torch.") in _ON_THE_WAY:
        frame = frame.f_back
    is_library = module.startswith(("torch.", "shardwise.")) and not module.startswith("torch.nn.modules.")
    return not (is_library or in_function_forward() or in_transform())
