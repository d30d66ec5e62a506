"""What a box of an op's result reads of its operands.

Most of that follows from the labels of the op's rule. The ops here also read a range along a dim that their rule wants
whole. Along any other such dim, the result is computed whole and then cut.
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
"""A start and a stop along one dim. None is all of it."""
Box = tuple[Range, ...]


def lengths(box: Sequence[Range], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size if part is None else part[1] - part[0] for part, size in zip(box, shape, strict=True))


class BoxCall(Arguments):
    """One call, as it is changed to give a box. At first it reads all of each operand, and gives the whole result."""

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
        """Takes the op's place. Its arguments are the boxes that are read."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.slot(name).put(self.args, self.kwargs, value)

    def give(self, dim: int) -> tuple[int, int]:
        """Give no more of `dim` than is asked for. Returns that range."""
        self.given[dim] = self.asked[dim]
        return self.asked[dim] or (0, self.shape[dim])


RANGES: OpTable[Callable[[BoxCall], None]] = OpTable()


def by_labels(work: BoxCall, follows: Sequence[DimSources]) -> None:
    for dim, (part, places) in enumerate(zip(work.asked, follows, strict=True)):
        if part is not None and places is not None:
            work.given[dim] = part
            for operand, own in places:
                if not guard_or_false(work.shapes[operand][own] == 1):
                    work.reads[operand][own] = part


def slice_of(work: BoxCall) -> tuple[int, int, int]:
    """The dim, start and step of a call of `slice`."""
    dim, start = work["dim"] % len(work.shape), work["start"] or 0
    size = work.shapes[0][dim]
    return dim, bounded(start + size if guard_or_false(start < 0) else start, 0, size), work["step"]


@RANGES("slice.Tensor")
def _sliced(work: BoxCall) -> None:
    dim, first, step = slice_of(work)
    start, stop = work.give(dim)
    is_empty = guard_or_false(start == stop)
    work.reads[0][dim] = (0, 0) if is_empty else (first + start * step, first + (stop - 1) * step + 1)
    work.run = lambda x: torch.ops.aten.slice.Tensor(x, dim, None, None, step)


def written_through(work: BoxCall, follows: Sequence[DimSources], box: Box) -> tuple[Box, Box]:
    """For a write through a view: the box of the base that can be given for `box`, and that of the view within it."""
    given: list[Range] = [None] * len(box)
    inside: list[Range] = [None] * len(follows)
    for dim, places in enumerate(follows):
        for _, own in places or ():
            given[own] = inside[dim] = box[own]
    if work.op is torch.ops.aten.slice.Tensor:
        dim, first, step = slice_of(work)
        start, stop = given[dim] = box[dim] or (0, work.shapes[0][dim])
        low, high = inside[dim] = tuple(bounded(ceil_div(n - first, step), 0, work.shape[dim]) for n in (start, stop))  # type: ignore[assignment]
        begin = bounded(first + low * step - start, 0, stop - start)
        work.run = lambda x: torch.ops.aten.slice.Tensor(x, dim, begin, begin + (high - low) * step, step)
    return tuple(given), tuple(inside)


@RANGES("view.default")
def _reshaped(work: BoxCall) -> None:
    """Dims are regrouped in runs. A range of a run's first dim lies within a range of the first dim that it had."""
    old, new = work.shapes[0], work.shape
    runs: list[tuple[int, int, int]] = []
    """For each: how many elements are read, and the start and length of those that are wanted."""
    for (i, j), (i_end, j_end) in pairwise(_common_cuts(old, new)):
        total = math.prod(new[j:j_end])
        i, j = _first_wide(old, i, i_end), _first_wide(new, j, j_end)
        if i is None or j is None or work.asked[j] is None:
            runs.append((total, 0, total))
            continue
        per_old, per_new = math.prod(old[i + 1 : i_end]), math.prod(new[j + 1 : j_end])
        start, stop = (n * per_new for n in work.give(j))
        first, last = work.reads[0][i] = start // per_old, ceil_div(stop, per_old)
        runs.append(((last - first) * per_old, start - first * per_old, stop - start))
    shape = lengths(work.given, new)

    def run(x: Tensor) -> Tensor:
        if not all(statically_known_true(read == wanted) for read, _, wanted in runs):
            x = x.reshape([read for read, _, _ in runs])
            for dim, (_, start, length) in enumerate(runs):
                x = x.narrow(dim, start, length)
        return x.reshape(shape)

    work.run = run


def _common_cuts(old: Sequence[int], new: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of positions before which both shapes have as many elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        later = range(cuts[-1][1] + 1, len(new))
        j = next((j for j in later if statically_known_true(math.prod(old[:i]) == math.prod(new[:j]))), None)
        cuts += [] if j is None else [(i, j)]
    return [*cuts, (len(old), len(new))]


def _first_wide(shape: Sequence[int], start: int, stop: int) -> Any:
    return next((dim for dim in range(start, stop) if not statically_known_true(shape[dim] == 1)), None)


@RANGES("arange")
def _counted(work: BoxCall) -> None:
    """Only for integers, since other values are rounded from the start of the whole range."""
    first, step = (work[name] if name in parameters_of(work.op) else n for name, n in (("start", 0), ("step", 1)))
    dtype, device = work["dtype"], work["device"] or "cpu"
    if dtype in (None, torch.int64) and all(type(n) is int for n in (first, work["end"], step)):
        start, stop = work.give(0)
        work.run = lambda: torch.arange(first + start * step, first + stop * step, step, device=device)


@RANGES("cat")
def _concatenated(work: BoxCall) -> None:
    dim = work["dim"] % len(work.shape)
    if work.asked[dim] is not None and all(len(shape) == len(work.shape) for shape in work.shapes):
        start, stop = work.give(dim)
        for read, (first, last) in zip(work.reads, pairwise(cuts_of(shape[dim] for shape in work.shapes)), strict=True):
            read[dim] = bounded(start, first, last) - first, bounded(stop, first, last) - first


@RANGES("constant_pad_nd")
def _padded(work: BoxCall) -> None:
    pad = work["pad"] = list(work["pad"])
    for i in range(0, len(pad), 2):
        dim = len(work.shape) - 1 - i // 2
        if work.asked[dim] is not None:
            start, stop = work.give(dim)
            first, last = (bounded(n - pad[i], 0, work.shapes[0][dim]) for n in (start, stop))
            work.reads[0][dim], pad[i] = (first, last), bounded(pad[i] - start, 0, stop - start)
            pad[i + 1] = stop - start - pad[i] - (last - first)


@RANGES("tril triu tril_ triu_")
def _triangle(work: BoxCall) -> None:
    row, column = work.give(-2)[0], work.give(-1)[0]
    work.reads[0][-2:] = work.asked[-2:]
    work["diagonal"] += row - column


@RANGES("flip")
def _flipped(work: BoxCall) -> None:
    for dim in work["dims"] if work.shape else ():
        start, stop = work.give(dim)
        work.reads[0][dim] = work.shape[dim] - stop, work.shape[dim] - start


@RANGES("repeat")
def _repeated(work: BoxCall) -> None:
    repeats = work["repeats"] = list(work["repeats"])
    for dim, size in enumerate([1] * (len(repeats) - len(work.shapes[0])) + [*work.shapes[0]]):
        if statically_known_true(size == 1):
            start, stop = work.give(dim)
            repeats[dim] = stop - start


@RANGES("unfold")
def _unfolded(work: BoxCall) -> None:
    if work.shapes[0]:
        dim = work["dimension"] % len(work.shapes[0])
        start, stop = work.give(dim)
        work.reads[0][dim] = start * work["step"], (stop - 1) * work["step"] + work["size"]
