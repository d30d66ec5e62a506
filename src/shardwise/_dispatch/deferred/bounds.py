"""Finds the lowest and the highest value that a record can have in each block of a grid, by interval arithmetic.

Vectors, such as positions and padding, are computed and reduced to their blocks. The record's ops then run on those
bounds instead of on matrices. For `abs(i - j) < w` with blocks of 256 tokens, that is 65,536 times fewer elements.
An op without a rule here may give any value, so bounds can be wider than the values, but never narrower.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise._dispatch.deferred import intervals
from shardwise._dispatch.deferred.evaluation import evaluate, largest_intermediate
from shardwise._dispatch.deferred.intervals import Bounds, select_bounds, unbounded
from shardwise._dispatch.deferred.nodes import ElementwiseNode, FillNode, OpNode, RecordNode, WriteNode
from shardwise._dispatch.deferred.ranges import BoxCall, slice_of
from shardwise._dispatch.registry import OpTable

MOST_VISITS = 2048
"""The search derives at most so many bounds, and takes the remaining nodes to have any value.

A limit is needed because shifted views of one node need bounds for each shift.
"""

Indices = NDArray[np.int64]
"""A table with a row for each block along one dim, which lists the block's indices. A short block repeats one."""


class _BlockIndices(NamedTuple):
    """The blocks along one dim of a node, as `scale * table + offset`. Indices outside the node do not count."""

    table: int
    scale: int = 1
    offset: int = 0


_Grid = tuple[_BlockIndices | None, ...]
"""The blocks along each dim of a node. With None, each index is a block of its own."""


def bounds_of(node: RecordNode, blocks: Sequence[Indices | None], small: int) -> Bounds:
    """Return bounds with one element for each block of `node`.

    Tensors of up to `small` elements on the way are computed.
    """
    search = _BoundsSearch(small)
    return search.bounds(node, tuple(None if table is None else search.added(table) for table in blocks))


class _BoundsSearch:
    """Walks a record from its root, and remembers the bounds that it has found for each node and grid."""

    def __init__(self, small: int) -> None:
        self.small, self._tables = small, list[Indices]()
        self._singles: dict[int, _BlockIndices] = {}
        self._found: dict[tuple[RecordNode, _Grid], Bounds] = {}

    def added(self, table: Indices) -> _BlockIndices:
        self._tables.append(table)
        return _BlockIndices(len(self._tables) - 1)

    def along(self, node: RecordNode, grid: _Grid, dim: int) -> _BlockIndices:
        """Return the blocks of `grid` along `dim`, as a table even if each index is its own block."""
        size = node.shape[dim]
        if grid[dim] is None and size not in self._singles:
            self._singles[size] = self.added(np.arange(size)[:, None])
        return grid[dim] or self._singles[size]

    def indices(self, blocks: _BlockIndices) -> Indices:
        return self._tables[blocks.table] * blocks.scale + blocks.offset

    def shape(self, node: RecordNode, grid: _Grid) -> list[int]:
        return [len(self._tables[x.table]) if x else size for x, size in zip(grid, node.shape, strict=True)]

    def is_small(self, node: RecordNode) -> bool:
        return (
            math.prod(node.shape) <= self.small and largest_intermediate(node, (None,) * len(node.shape)) <= self.small
        )

    def bounds(self, node: RecordNode, grid: _Grid) -> Bounds:
        shape, grid = self.shape(node, grid), _for_operand(grid, node)
        if (node, grid) not in self._found:
            # The rules for elements take a scalar's bounds to be its value.
            found = self._derived(node, grid) if len(self._found) < MOST_VISITS or not node.shape else None
            self._found[node, grid] = found or unbounded(node.dtype, node.device)
        return self._found[node, grid].each(lambda x: x.expand(shape))

    def broadcast(self, operand: RecordNode, grid: _Grid) -> Bounds:
        return self.bounds(operand, _for_operand(grid, operand))

    def _derived(self, node: RecordNode, grid: _Grid) -> Bounds | None:
        """Derive the node's bounds from those of its operands, or return None if there is no rule for that."""
        if not node.shape or self.is_small(node):
            return self._computed(node, grid)
        if isinstance(node, FillNode):
            return _constant(self, node, grid)
        if not node.operands or any(x.dtype not in intervals.DTYPES for x in (node, *node.operands)):
            return None
        if isinstance(node, ElementwiseNode):
            return self.bounds(node.operands[0], grid)
        if isinstance(node, WriteNode):
            return _written(self, node, grid)
        assert isinstance(node, OpNode)
        if rule := _RULES.find(node.step.op):
            return rule(self, node, grid)
        rule_for_elements = intervals.elementwise_rule(node)
        return rule_for_elements and rule_for_elements(node, [self.broadcast(x, grid) for x in node.operands])

    def _computed(self, node: RecordNode, grid: _Grid) -> Bounds:
        """Compute a small node, and reduce its values to the exact bounds of each block."""
        low = high = evaluate(node, (None,) * len(grid), keeps=False)
        for dim, blocks in enumerate(grid):
            if blocks is not None:
                at, size = self.indices(blocks), node.shape[dim]
                used = np.union1d(np.flatnonzero(((at >= 0) & (at < size)).any(1)), [0])
                index = _to_device_of(node, at[used].clip(0, size - 1).ravel())
                low, high = (x.index_select(dim, index).unflatten(dim, (len(used), -1)) for x in (low, high))
                low, high = low.amin(dim + 1), high.amax(dim + 1)
                if len(used) < len(at):
                    nearest = _to_device_of(node, used.searchsorted(np.arange(len(at))).clip(max=len(used) - 1))
                    low, high = low.index_select(dim, nearest), high.index_select(dim, nearest)
        return Bounds(low, high)

    def overlaid(self, base: Bounds, node: RecordNode, grid: _Grid, part: RecordNode, starts: dict[int, int]) -> Bounds:
        """Bound `node`, which has `part` from the indices `starts` on, and is within `base` elsewhere."""
        if not math.prod(part.shape):
            return base
        inner, some, every = list(grid), np.ones([1] * len(grid), bool), np.ones([1] * len(grid), bool)
        for dim, start in starts.items():
            blocks = self.along(node, grid, dim)
            inner[dim] = blocks = blocks._replace(offset=blocks.offset - start)
            at, shape = self.indices(blocks), [-1 if d == dim else 1 for d in range(len(grid))]
            inside = (at >= 0) & (at < part.shape[dim])
            some, every = some & inside.any(1).reshape(shape), every & inside.all(1).reshape(shape)
        found = self.bounds(part, tuple(inner)).each(lambda x: x.to(node.dtype))
        return select_bounds(base, found, _to_device_of(node, some), _to_device_of(node, every))


def _for_operand(grid: _Grid, operand: RecordNode) -> _Grid:
    """Return the grid of an operand that is broadcast to a result with `grid`."""
    own = grid[len(grid) - len(operand.shape) :]
    return tuple(None if size == 1 else blocks for blocks, size in zip(own, operand.shape, strict=True))


def _to_device_of(node: RecordNode, array: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(array).to(node.device, non_blocking=True)


def _call_of(node: OpNode) -> BoxCall:
    return node.step.for_box([x.shape for x in node.operands], (None,) * len(node.shape))


_RULES: OpTable[Callable[[_BoundsSearch, OpNode, _Grid], Bounds | None]] = OpTable()


def _constant(search: _BoundsSearch, node: RecordNode, grid: _Grid) -> Bounds:
    value = evaluate(node, ((0, 1),) * len(grid), keeps=False)
    return Bounds(value, value)


_RULES.add("fill fill_ zero_", _constant)


@_RULES("alias detach expand clone _to_copy copy_")
def _copied(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    return intervals.cast(search.broadcast(node.operands[-1], grid), node.dtype, node.device)


@_RULES("t transpose.int permute")
def _permuted(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    order = node.step.run(_call_of(node), [torch.empty(tuple(range(len(grid))), device="meta")]).shape
    inner = tuple(grid[order.index(dim)] for dim in range(len(grid)))
    return search.bounds(node.operands[0], inner).each(lambda x: x.permute(order))


@_RULES("view.default")
def _reshaped(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds | None:
    """Bound a reshape, if it regroups only dims that have no blocks."""

    def places(shape: Sequence[int]) -> list[tuple[int, int]]:
        return [(math.prod(shape[:dim]), size) for dim, size in enumerate(shape)]

    old, wanted = places(node.operands[0].shape), {at: x for at, x in zip(places(node.shape), grid, strict=True) if x}
    if not wanted.keys() <= set(old):
        return None
    found = search.bounds(node.operands[0], tuple(map(wanted.get, old)))
    return found.each(lambda x: x.reshape(search.shape(node, grid)))


def _moved(search: _BoundsSearch, node: OpNode, grid: _Grid, moves: dict[int, tuple[int, int]]) -> Bounds:
    """Bound a node whose index `i` is index `first + step * i` of its operand, along each dim of `moves`."""
    inner = list(grid)
    for dim, (first, step) in moves.items():
        table, scale, offset = search.along(node, grid, dim)
        inner[dim] = _BlockIndices(table, step * scale, first + step * offset)
    return search.bounds(node.operands[0], tuple(inner))


@_RULES("slice.Tensor")
def _sliced(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    dim, first, step = slice_of(_call_of(node))
    is_all = node.shape[dim] == node.operands[0].shape[dim]
    return _moved(search, node, grid, {} if is_all else {dim: (first, step)})


@_RULES("flip")
def _flipped(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    return _moved(search, node, grid, {dim: (node.shape[dim] - 1, -1) for dim in _call_of(node)["dims"]})


@_RULES("repeat")
def _repeated(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds | None:
    repeats = _call_of(node)["repeats"]
    if any(blocks and count not in (1, size) for blocks, count, size in zip(grid, repeats, node.shape, strict=True)):
        return None
    repeats = [1 if blocks else count for blocks, count in zip(grid, repeats, strict=True)]
    return search.broadcast(node.operands[0], grid).each(lambda x: x.repeat(repeats))


@_RULES("tril triu tril_ triu_")
def _triangle(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    rows, columns = (search.indices(search.along(node, grid, dim)) for dim in (-2, -1))
    rows = rows + _call_of(node)["diagonal"]
    if "triu" in node.step.op.name():
        rows, columns = -rows, -columns
    some = _to_device_of(node, columns.min(1)) <= _to_device_of(node, rows.max(1))[:, None]
    every = _to_device_of(node, columns.max(1)) <= _to_device_of(node, rows.min(1))[:, None]
    zero = torch.zeros((), dtype=node.dtype, device=node.device)
    return select_bounds(Bounds(zero, zero), search.bounds(node.operands[0], grid), some, every)


@_RULES("cat")
def _concatenated(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    dim, parts = _call_of(node)["dim"] % len(grid), [x for x in node.operands if math.prod(x.shape)]
    inner = *grid[:dim], search.along(node, grid, dim), *grid[dim + 1 :]
    found = search.bounds(parts[0], inner).each(lambda x: x.to(node.dtype))
    for part, start in zip(parts[1:], accumulate(x.shape[dim] for x in parts), strict=False):
        found = search.overlaid(found, node, grid, part, {dim: start})
    return found


@_RULES("constant_pad_nd")
def _padded(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds:
    call = _call_of(node)
    value = torch.full((), call["value"], dtype=node.dtype, device=node.device)
    starts = {len(grid) - 1 - i: before for i, before in enumerate(call["pad"][::2])}
    return search.overlaid(Bounds(value, value), node, grid, node.operands[0], starts)


@_RULES("index.Tensor index_select embedding gather")
def _looked_up(search: _BoundsSearch, node: OpNode, grid: _Grid) -> Bounds | None:
    """Bound a look-up in a small table by the extremes of the whole table."""
    table = node.operands[0]
    if not search.is_small(table):
        return None
    low, high = search.bounds(table, (None,) * len(table.shape))
    return Bounds(low.amin(), high.amax())


def _written(search: _BoundsSearch, node: WriteNode, grid: _Grid) -> Bounds | None:
    base, value = node.operands
    if node.step.op is not torch.ops.aten.slice.Tensor:
        return None
    dim, first, step = slice_of(node.step.for_box([node.shape], (None,) * len(grid)))
    return search.overlaid(search.bounds(base, grid), node, grid, value, {dim: first}) if step == 1 else None
