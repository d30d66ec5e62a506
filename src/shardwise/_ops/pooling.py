"""Pooling with windows of a fixed size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.reduce import neutral
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import Reach, sliding
from shardwise._layout.sizes import holds
from shardwise._ops.forms import rule
from shardwise._ops.pieces import accumulator, along_dim
from shardwise._ops.windows import Windows, per_dim, splits_of
from shardwise._tensor.call import Call
from shardwise._tensor.rules import across

_AVERAGES, _MAXIMA = "avg_pool{0}d", "max_pool{0}d max_pool{0}d_with_indices"

for _n in (1, 2, 3):
    _window = " _" * _n
    rule(f"{_AVERAGES} {_MAXIMA}".format(_n), f"...{_window}")
    rule(f"max_unpool{_n}d", f"...{_window}, ...{_window}")
    rule(f"fractional_max_pool{_n}d", f"...{_window}, ... _")


def in_all_dims(names: str) -> list[str]:
    return [names.format(n) for n in (1, 2, 3)]


def pooled_dims(call: Call) -> range:
    """The op's name tells how many."""
    return range(call.x.ndim - int(next(filter(str.isdigit, call.op.name()))), call.x.ndim)


def _windows(call: Call, fill: Any, edge: str) -> tuple[Windows, list[int]]:
    """With the padding that is left to the local op."""
    dims = pooled_dims(call)
    kernel = per_dim(call["kernel_size"], len(dims))
    stride, padding = per_dim(call["stride"], len(dims), kernel), per_dim(call["padding"], len(dims))
    dilation = per_dim(call.get("dilation"), len(dims), 1)
    layout, reaches = in_ranges(call.layout, call.x.shape, dims), []
    for i, split in splits_of(layout, dims):
        span = (kernel[i] - 1) * dilation[i] + 1
        reach = sliding(split, call.output.shape[split.dim], span, stride[i], padding[i])
        reaches.append(reach._replace(edge=edge, period=dilation[i]))
        padding[i] = 0
    return Windows(call, layout, reaches, fill), padding


def _local_op(call: Call, padding: list[int], dtype: torch.dtype) -> Callable[[Tensor], Any]:
    """It lives until backward, so it must not hold the call, whose input a checkpoint is to free."""
    op, (args, kwargs) = call.op, call.mapped(lambda operand: None)
    call.slot("padding").put(args, kwargs, padding)
    return lambda x: op(x.to(dtype), *args[1:], **kwargs)


@across(in_all_dims(_AVERAGES))
def average(call: Call) -> Any:
    if not call.x.is_floating_point() or holds(call.x.numel() == 0):
        return NotImplemented
    windows, padding = _windows(call, 0, "constant")
    counts_pad = call["count_include_pad"]
    short = [r for r in windows.halo.reaches if call["ceil_mode"] or not (counts_pad or holds(r.before == 0))]
    short = [] if call.get("divisor_override") else short
    dtype = accumulator(call.result_dtype) if short else call.result_dtype
    y = windows.run(_local_op(call, padding, dtype))
    for reach in short:  # the local op has counted rows that lie outside
        span, margin, dim = reach.span(0, 1), -reach.before if counts_pad else 0, reach.source.dim
        first = reach.first(torch.arange(y.shape[dim], device=y.device) + reach.result.start(call.grid))  # type: ignore[arg-type]
        rows = (first + span).clamp(max=reach.source.total + margin) - first.clamp(min=-margin)  # type: ignore[attr-defined]
        y = y * along_dim(span / rows.clamp(min=1).to(dtype), dim, y.ndim)
    return windows.joined(y.to(call.result_dtype), call.output.stride)


@across(in_all_dims(_MAXIMA))
def maximum(call: Call) -> Any:
    """The padding repeats rows of the same window, so that even a window of -inf picks a real element."""
    if holds(call.x.numel() == 0):
        return NotImplemented
    windows, padding = _windows(call, neutral(call.x.dtype, "max"), "replicate")
    found = windows.run(_local_op(call, padding, call.x.dtype))
    if isinstance(found, Tensor):
        return windows.joined(found, call.output.stride)
    dims, reaches = pooled_dims(call), {reach.source.dim: reach for reach in windows.halo.reaches}
    places = unravelled(found[1], [windows.halo.extended[dim] for dim in dims])
    places = [_source_row(at, reaches[d], call) if d in reaches else at for d, at in zip(dims, places, strict=True)]
    index = ravelled(places, [call.x.shape[dim] for dim in dims])
    return windows.joined(found[0], call.output.stride), windows.joined(index, call.output.stride)


def _source_row(at: Tensor, reach: Reach, call: Call) -> Tensor:
    at, last = at + reach.first(reach.result.start(call.grid)), reach.source.total - 1
    return torch.where(at < 0, at % reach.period, torch.where(at > last, last - (last - at) % reach.period, at))


def unravelled(index: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [index // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape)]


def ravelled(places: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return sum(at * math.prod(shape[i + 1 :]) for i, at in enumerate(places))  # type: ignore[return-value]
