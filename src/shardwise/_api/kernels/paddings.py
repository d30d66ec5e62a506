"""This module has the rule `pads=True`, for a function that pads a tensor with its own elements, as on a cubed sphere.

The function's body never runs on split tensors. The call's other arguments, and a module's attributes, are frozen into
nested tuples. They name the padding in a cache or a graph, and it is made again from them alone, so it cannot be out of
date. Dynamo traces this file, up to the calls that it is told to record.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._dispatch.pattern import Pattern
from shardwise._graph.library import graph_call
from shardwise._layout.sizes import guard_or_false, known
from shardwise._ops.spatial.custom_padding import PADDINGS, PaddingMargins, apply_padding, margins_of
from shardwise._ops.spatial.padding_map import NotAPadding
from shardwise._torch.dynamo import never_compile
from shardwise._torch.transforms import are_functorch_transforms_active
from shardwise._torch.versions import before

_CONSTANTS = bool, str, type(None), torch.dtype, torch.memory_format, Enum, type, FunctionType
_OF_EVERY_MODULE = frozenset([*vars(nn.Module()), "forward", "_compiled_call_impl"])
_INPUT, _UNKNOWN = "input", "unknown"
_HIDES_ATTRIBUTES = before("2.14")
"""This is true where Dynamo cannot list a module's attributes."""


class PaddingRule(KernelRule):
    """Under this rule, elements move along the dims that have `_`, which may be split too.

    All rows of the other dims are padded alike.
    """

    def __init__(self, dims: str, **options: Any) -> None:
        super().__init__(dims, **options)
        self.dims = dims

    def find_error(self, parameters: Sequence[str] | None, tensors: Sequence[str] | None) -> str:
        forms, has_options = Pattern(self.dims).alternatives, any((*self.rule_labels[1:], self.halo, self.unread))
        if has_options or tensors is not None or any(len(f.inputs) != 1 or "_" not in f.inputs[0] for f in forms):
            return (
                "has pads=True, which is for a Python function or a module that takes one tensor, and goes with no "
                'option but `when`. Give `_` to the dims along which elements move, as in "batch _ channels _ _".'
            )
        return super().find_error(parameters, tensors)

    def run(self, call: KernelCall) -> Any:
        positional, given = call.kernel.positional, call.arguments
        if call.kernel.is_open or any(name not in given for name in positional):
            return call.run()
        if _HIDES_ATTRIBUTES and torch.compiler.is_compiling() and "self" in given:
            return call.run()
        keywords = {name: value for name, value in given.items() if name not in positional}
        return pad_by_exchange(call, self.dims, call.kernel.original, [given[name] for name in positional], keywords)


def pad_by_exchange(call: KernelCall, dims: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Compute `call` by one halo exchange. It must equal `function(*args, **kwargs)`, which pads its one tensor."""
    tensors: list[Any] = []
    name = _name_of(call.kernel.name, function, _freeze((tuple(args), kwargs), tensors))
    if torch.compiler.is_dynamo_compiling():
        # As constants of the graph, the margins are in its cache key.
        numbers = tuple([int(n) for n in _margins_as_shape(tensors[0], name, dims).shape[1:]])
    else:
        numbers = _flat_margins(tensors[0], name, dims)
    return _padded(tensors[0], name, dims, numbers) if numbers else call.run()


def _freeze(value: Any, tensors: list[Any]) -> tuple[Any, Any]:
    """Turn `value` into a hashable pair of its kind and its contents. The first tensor goes into `tensors` instead."""
    if isinstance(value, _CONSTANTS):
        return None, value
    if isinstance(value, (int, float)):
        return None, guard_scalar(value)
    if isinstance(value, Tensor) and not tensors:
        tensors.append(value)
        return _INPUT, None
    if type(value) in (tuple, list, torch.Size):
        return type(value), tuple([_freeze(item, tensors) for item in value])
    if type(value) is dict:
        return dict, tuple([_freeze((key, item), tensors) for key, item in value.items()])
    if isinstance(value, nn.Module) and not value._parameters and not value._buffers:
        own = {key: item for key, item in value.__dict__.items() if key not in _OF_EVERY_MODULE}
        return type(value), (_freeze({"training": value.training, **own, **dict(value.named_children())}, [None]),)
    return _UNKNOWN, "weights or buffers" if isinstance(value, nn.Module) else f"a {type(value).__name__}"


def _thaw(frozen: tuple[Any, Any], x: Tensor) -> Any:
    """Rebuild what `_freeze` was given, with `x` as the tensor."""
    kind, contents = frozen
    if kind == _UNKNOWN:
        raise NotAPadding(f"has {contents} among its settings, which may only be numbers, text, lists and such modules")
    if kind is None or kind == _INPUT:
        return x if kind else contents
    items = [_thaw(item, x) for item in contents]
    if not issubclass(kind, nn.Module):
        return kind(items)
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for key, item in items[0].items():
        setattr(module, key, item)
    return module


def _call_frozen(function: Callable[..., Any], frozen: tuple[Any, Any], x: Tensor) -> Any:
    args, kwargs = _thaw(frozen, x)
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
@never_compile
def _name_of(kernel: str, function: Callable[..., Any], frozen: tuple[Any, Any]) -> str:
    """Return the name under which this padding is registered, as a constant of the graph."""
    return _register_padding(kernel, function, frozen)


@cache
def _register_padding(kernel: str, function: Callable[..., Any], frozen: tuple[Any, Any]) -> str:
    name = f"{kernel} {len(PADDINGS)}"
    PADDINGS[name] = partial(_call_frozen, function, frozen)
    return name


@cache
def _moving_dims(dims: str, ndim: int) -> tuple[int, ...]:
    pattern = Pattern(dims)
    name = pattern.alternatives[0].names[0] or "x"
    match = pattern.match([name], [(name, ndim)])
    return tuple(dim for dim, label in enumerate(match.inputs[0]) if label is None) if match else ()


@never_compile
def _flat_margins(x: Any, name: str, dims: str) -> tuple[int, ...]:
    """Return the fields of `PaddingMargins` as one tuple, which is empty for a call that is left to run op by op."""
    moving = _moving_dims(dims, x.ndim)
    if (
        are_functorch_transforms_active()
        or not (moving and hasattr(x, "_spec") and known(*x.shape))
        or guard_or_false(x.numel() == 0)
    ):
        return ()
    margins = margins_of(name, moving, x)
    return sum(margins, ()) if x._spec.layout.splits and any(margins.before + margins.after) else ()


@graph_call
def _margins_as_shape(x: Tensor, name: str, dims: str) -> Tensor:
    """Encode the margins in an empty tensor's shape, since Dynamo takes only tensors from a call that it records."""
    return torch.empty(0, *_flat_margins(x, name, dims), device="cpu")


@graph_call
def _padded(x: Any, name: str, dims: str, numbers: tuple[int, ...]) -> Tensor:
    ndim, numbers = x.ndim, tuple(numbers)
    return apply_padding(
        x, name, _moving_dims(dims, ndim), PaddingMargins(numbers[:ndim], numbers[ndim:-ndim], numbers[-ndim:])
    )
