"""Works out which boxes of its operands an op reads to give a box of its result.

Most of that follows from the labels of the op's rule. The ops in `RANGES` also read just a range along a dim that their
rule needs whole. Along any other such dim, the result is computed whole and then cut.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Arguments, parameters_of
from shardwise._dispatch.deferred.inference import DimSources
from shardwise._dispatch.registry import OpTable
from shardwise._layout.sizes import bounded, ceil_div, cuts_of, guard_or_false, statically_known_true
from shardwise._torch.dispatcher import OpOverload

Range = tuple[int, int] | None
"""A start and a stop along one dim, or None for the whole dim."""
Box = tuple[Range, ...]
"""A part of a tensor, with a range for each dim. `((2, 5), None)` is `x[2:5, :]`."""


def lengths(box: Sequence[Range], shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of `box` within a tensor of `shape`."""
    return tuple(size if part is None else part[1] - part[0] for part, size in zip(box, shape, strict=True))


class BoxCall(Arguments):
    """A call that is being changed to give only the box `asked` of its result.

    At first it reads all of each operand and gives the whole result. The functions below narrow `reads` and `given`,
    and change its arguments to match.
    """

    args: list[Any]

    def __init__(
        self,
        op: OpOverload,
        args: list[Any],
        kwargs: dict[str, Any],
        shapes: Sequence[Sequence[int]],
        shape: Sequence[int],
        asked: Box,
    ) -> None:
        self.op, self.args, self.kwargs, self.shapes, self.shape, self.asked = op, args, kwargs, shapes, shape, asked
        self.given: list[Range] = [None] * len(shape)
        self.reads: list[list[Range]] = [[None] * len(operand) for operand in shapes]
        self.run: Callable[..., Tensor] | None = None
        """If set, this runs in place of the op. Its arguments are the boxes that are read."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.slot(name).put(self.args, self.kwargs, value)

    def give(self, dim: int) -> tuple[int, int]:
        """Give no more of `dim` than is asked for, and return that range."""
        self.given[dim] = self.asked[dim]
        return self.asked[dim] or (0, self.shape[dim])


RANGES: OpTable[Callable[[BoxCall], None]] = OpTable()


def narrow_by_labels(call: BoxCall, dim_sources: Sequence[DimSources]) -> None:
    """Narrow the call along the dims in which a range of the result reads the same range of the operands."""
    for dim, (part, places) in enumerate(zip(call.asked, dim_sources, strict=True)):
        if part is not None and places is not None:
            call.given[dim] = part
            for operand, own in places:
                if not guard_or_false(call.shapes[operand][own] == 1):
                    call.reads[operand][own] = part


def slice_of(call: BoxCall) -> tuple[int, int, int]:
    """Return the dim, start and step of a call of `slice`."""
    dim, start = call["dim"] % len(call.shape), call["start"] or 0
    size = call.shapes[0][dim]
    return dim, bounded(start + size if guard_or_false(start < 0) else start, 0, size), call["step"]


@RANGES("slice.Tensor")
def _sliced(call: BoxCall) -> None:
    dim, first, step = slice_of(call)
    start, stop = call.give(dim)
    is_empty = guard_or_false(start == stop)
    call.reads[0][dim] = (0, 0) if is_empty else (first + start * step, first + (stop - 1) * step + 1)
    call.run = lambda x: torch.ops.aten.slice.Tensor(x, dim, None, None, step)


def boxes_for_write(call: BoxCall, dim_sources: Sequence[DimSources], box: Box) -> tuple[Box, Box]:
    """For a write through a view, return the box of the base to give for `box`, and the view's box within that."""
    given: list[Range] = [None] * len(box)
    inside: list[Range] = [None] * len(dim_sources)
    for dim, places in enumerate(dim_sources):
        for _, own in places or ():
            given[own] = inside[dim] = box[own]
    if call.op is torch.ops.aten.slice.Tensor:
        dim, first, step = slice_of(call)
        start, stop = given[dim] = box[dim] or (0, call.shapes[0][dim])
        low, high = (bounded(ceil_div(n - first, step), 0, call.shape[dim]) for n in (start, stop))
        inside[dim] = low, high
        begin = bounded(first + low * step - start, 0, stop - start)
        call.run = lambda x: torch.ops.aten.slice.Tensor(x, dim, begin, begin + (high - low) * step, step)
    return tuple(given), tuple(inside)


@RANGES("view.default")
def _reshaped(call: BoxCall) -> None:
    """Narrow a reshape, which regroups runs of adjacent dims.

    A range of a run's first new dim lies within a range of its first old dim.
    """
    old, new = call.shapes[0], call.shape
    # For each run: how many elements are read, and the start and length of those that are wanted.
    runs: list[tuple[int, int, int]] = []
    for (i, j), (i_end, j_end) in pairwise(_common_cuts(old, new)):
        total = math.prod(new[j:j_end])
        i, j = _first_wide(old, i, i_end), _first_wide(new, j, j_end)
        if i is None or j is None or call.asked[j] is None:
            runs.append((total, 0, total))
            continue
        per_old, per_new = math.prod(old[i + 1 : i_end]), math.prod(new[j + 1 : j_end])
        start, stop = (n * per_new for n in call.give(j))
        first, last = call.reads[0][i] = start // per_old, ceil_div(stop, per_old)
        runs.append(((last - first) * per_old, start - first * per_old, stop - start))
    shape = lengths(call.given, new)

    def run(x: Tensor) -> Tensor:
        if not all(statically_known_true(read == wanted) for read, _, wanted in runs):
            x = x.reshape([read for read, _, _ in runs])
            for dim, (_, start, length) in enumerate(runs):
                x = x.narrow(dim, start, length)
        return x.reshape(shape)

    call.run = run


def _common_cuts(old: Sequence[int], new: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs of positions before which both shapes have equally many elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        later = range(cuts[-1][1] + 1, len(new))
        j = next((j for j in later if statically_known_true(math.prod(old[:i]) == math.prod(new[:j]))), None)
        cuts += [] if j is None else [(i, j)]
    return [*cuts, (len(old), len(new))]


def _first_wide(shape: Sequence[int], start: int, stop: int) -> Any:
    """Return the first dim from `start` to `stop` whose size is not 1, or None."""
    return next((dim for dim in range(start, stop) if not statically_known_true(shape[dim] == 1)), None)


@RANGES("arange")
def _counted(call: BoxCall) -> None:
    """Narrow an `arange` of integers. Other values are rounded from the start of the whole range, and would differ."""
    first, step = (call[name] if name in parameters_of(call.op) else n for name, n in (("start", 0), ("step", 1)))
    dtype, device = call["dtype"], call["device"] or "cpu"
    if dtype in (None, torch.int64) and all(type(n) is int for n in (first, call["end"], step)):
        start, stop = call.give(0)
        call.run = lambda: torch.arange(first + start * step, first + stop * step, step, device=device)


@RANGES("cat")
def _concatenated(call: BoxCall) -> None:
    dim = call["dim"] % len(call.shape)
    if call.asked[dim] is not None and all(len(shape) == len(call.shape) for shape in call.shapes):
        start, stop = call.give(dim)
        for read, (first, last) in zip(call.reads, pairwise(cuts_of(shape[dim] for shape in call.shapes)), strict=True):
            read[dim] = bounded(start, first, last) - first, bounded(stop, first, last) - first


@RANGES("constant_pad_nd")
def _padded(call: BoxCall) -> None:
    pad = call["pad"] = list(call["pad"])
    for i in range(0, len(pad), 2):
        dim = len(call.shape) - 1 - i // 2
        if call.asked[dim] is not None:
            start, stop = call.give(dim)
            first, last = (bounded(n - pad[i], 0, call.shapes[0][dim]) for n in (start, stop))
            call.reads[0][dim], pad[i] = (first, last), bounded(pad[i] - start, 0, stop - start)
            pad[i + 1] = stop - start - pad[i] - (last - first)


@RANGES("tril triu tril_ triu_")
def _triangle(call: BoxCall) -> None:
    row, column = call.give(-2)[0], call.give(-1)[0]
    call.reads[0][-2:] = call.asked[-2:]
    call["diagonal"] += row - column


@RANGES("flip")
def _flipped(call: BoxCall) -> None:
    for dim in call["dims"] if call.shape else ():
        start, stop = call.give(dim)
        call.reads[0][dim] = call.shape[dim] - stop, call.shape[dim] - start


@RANGES("repeat")
def _repeated(call: BoxCall) -> None:
    repeats = call["repeats"] = list(call["repeats"])
    for dim, size in enumerate([1] * (len(repeats) - len(call.shapes[0])) + [*call.shapes[0]]):
        if statically_known_true(size == 1):
            start, stop = call.give(dim)
            repeats[dim] = stop - start


@RANGES("unfold")
def _unfolded(call: BoxCall) -> None:
    if call.shapes[0]:
        dim = call["dimension"] % len(call.shapes[0])
        start, stop = call.give(dim)
        call.reads[0][dim] = start * call["step"], (stop - 1) * call["step"] + call["size"]
