"""Interval arithmetic: computes the bounds of an elementwise op's result from the bounds of its operands.

The op itself runs on the bounds, in their dtype and on their device, so it rounds as it does for the real values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.deferred.nodes import OpNode

DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}

_SELECTING = {"where", "masked_fill"}
_ARITHMETIC = "add sub rsub mul neg abs square minimum maximum clamp clamp_min clamp_max floor ceil relu"
_LOGIC = "lt le gt ge logical_not logical_and logical_or logical_xor"
_MONOTONIC = {*_ARITHMETIC.split(), *_LOGIC.split(), *_SELECTING}
"""On either side of zero, these ops rise or fall with each operand while the others stay the same."""
_BITWISE = {"bitwise_not", *(kind + name for kind in ("", "i", "bitwise_") for name in ("and", "or", "xor"))}


class Bounds(NamedTuple):
    """No value is below `low` or above `high`. Where either is NaN, a value may be anything, including NaN."""

    low: Tensor
    high: Tensor

    def each(self, change: Callable[[Tensor], Tensor]) -> Bounds:
        return Bounds(change(self.low), change(self.high))


def unbounded(dtype: torch.dtype, device: torch.device) -> Bounds:
    """Return the bounds that hold for any value of `dtype`."""
    if dtype is torch.bool or dtype.is_floating_point:
        ends = (False, True) if dtype is torch.bool else (torch.nan, torch.nan)
    else:
        ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return Bounds(*(torch.full((), end, dtype=dtype, device=device) for end in ends))


def select_bounds(a: Bounds, b: Bounds, some: Tensor, every: Tensor) -> Bounds:
    """Return the bounds of blocks in which `some` or `every` element is within `b`, and the others are within `a`."""
    low, high = torch.minimum(a.low, b.low).where(some, a.low), torch.maximum(a.high, b.high).where(some, a.high)
    return Bounds(b.low.where(every, low), b.high.where(every, high))


def elementwise_rule(node: OpNode) -> Callable[[OpNode, Sequence[Bounds]], Bounds] | None:
    """Return the function that bounds this node's result, or None if its op has none."""
    name, step = _name_of(node), node.step
    if name in ("eq", "ne"):
        return _compared
    number = step.args[1] if len(step.args) > 1 and isinstance(step.args[1], int | float) else 0
    is_monotonic = (
        (name in _MONOTONIC and step.kwargs.get("alpha", 1) == 1)
        or (name in _BITWISE and node.dtype is torch.bool)
        or (name in ("div", "floor_divide") and 0 < number < torch.iinfo(torch.int32).max and _is_wide(node))
        or (name == "pow" and number == 2)
    )
    return _at_extremes if is_monotonic else None


def _is_wide(node: OpNode) -> bool:
    """Return whether the node's dtype holds a divisor without wrapping or overflowing."""
    return node.dtype.itemsize >= 4


def _name_of(node: OpNode) -> str:
    return node.step.op.overloadpacket.__name__.strip("_")


def cast(bounds: Bounds, dtype: torch.dtype, device: torch.device) -> Bounds:
    """Return the bounds of the values after they have been converted to `dtype` and `device`."""
    bounds = bounds.each(lambda x: x.to(device, non_blocking=device.type != "cpu"))
    if bounds.low.dtype is dtype:
        return bounds
    points = _points(bounds)
    found = _unbounded_if_nan([bounds], Bounds(points.to(dtype).amin(0), points.to(dtype).amax(0)))
    return _unbounded_where(_wraps(points.double(), dtype).any(0), found) if _is_integer(dtype) else found


def _points(bounds: Bounds) -> Tensor:
    """Stack the values at which a monotonic op may have an extreme: both ends, and the value closest to zero."""
    low, high = bounds
    return torch.stack([low, high] if low.dtype is torch.bool else [low, high, low.clamp(min=0).minimum(high)])


def _at_extremes(node: OpNode, operands: Sequence[Bounds]) -> Bounds:
    """Bound a monotonic op by running it on all combinations of its operands' extreme points.

    Each operand's points go along a dim of their own in front, so one call tries them all.
    """
    step, count, ndim = node.step, len(operands), len(node.shape)
    call, front = step.for_box([x.shape for x in node.operands], (None,) * ndim), tuple(range(count))

    def spread(i: int, bounds: Bounds) -> Tensor:
        if not bounds.low.ndim:  # this is exact, and more dims would change how its dtype is promoted
            return bounds.low
        return _points(bounds).view(*[1] * i, -1, *[1] * (count - 1 - i + ndim - bounds.low.ndim), *bounds.low.shape)

    def run(tensors: list[Tensor]) -> Tensor:
        with ExitStack() as stack:
            node.modes.enter(stack, node.device)
            if step.op._schema.is_mutable:
                tensors = [torch.broadcast_tensors(*tensors)[0].contiguous().clone(), *tensors[1:]]
            return step.run(call, tensors)

    points = [spread(i, bounds) for i, bounds in enumerate(operands)]
    values = run(points).to(node.dtype)
    found = Bounds(values.amin(front), values.amax(front))
    if _is_integer(node.dtype):
        exact = run([x if x.dtype is torch.bool and _name_of(node) in _SELECTING else x.double() for x in points])
        found = _unbounded_where(_wraps(exact, node.dtype).amax(front), found)
    return found if _name_of(node) in _SELECTING else _unbounded_if_nan(operands, found)


def _compared(node: OpNode, operands: Sequence[Bounds]) -> Bounds:
    """Bound the result of `eq` or `ne`."""
    a, (low, high) = operands[0], operands[1] if len(operands) > 1 else [node.step.args[1]] * 2
    must, may = (a.low >= high) & (a.high <= low), (a.low <= high) & (a.high >= low)
    found = Bounds(must, may) if _name_of(node) == "eq" else Bounds(~may, ~must)
    return _unbounded_if_nan(operands, found).each(lambda x: x.to(node.dtype))


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype is not torch.bool


def _wraps(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Return where these float64 values may not fit into `dtype`. Their own rounding needs a margin for int64."""
    info = torch.iinfo(dtype)
    return ~((exact >= max(info.min, -(2.0**62))) & (exact <= min(info.max, 2.0**62)))


def _unbounded_if_nan(operands: Sequence[Bounds], found: Bounds) -> Bounds:
    for low, high in operands:
        if low.is_floating_point():
            found = _unbounded_where((low.isnan() | high.isnan()).to(found.low.device), found)
    return found


def _unbounded_where(is_unknown: Tensor, found: Bounds) -> Bounds:
    low, high = unbounded(found.low.dtype, found.low.device)
    return Bounds(low.where(is_unknown, found.low), high.where(is_unknown, found.high))
