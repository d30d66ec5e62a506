"""Describes which view of a record's value a deferred tensor is, and what a write through that view changes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import ArgumentSlot, Geometry
from shardwise._dispatch.deferred.inference import CallInfo, DimSources
from shardwise._dispatch.deferred.nodes import OpNode, RecordedCall, RecordNode, WriteNode
from shardwise._dispatch.views import RESHAPES
from shardwise._layout.sizes import dense_strides, guard_or_false
from shardwise._torch.dispatcher import OpOverload

aten = torch.ops.aten

_RESHAPES = {*RESHAPES, aten.unsqueeze.default}
_PARTS = {aten.split.Tensor, aten.split_with_sizes.default}
_PICKS = {aten.select.int, aten.unbind.int}
_OVERLAPPING = {aten.expand.default, aten.unfold.default}
_OTHERS = {aten.alias.default, aten.detach.default, aten.slice.Tensor, aten.diagonal.default}
_OTHERS |= {aten.t.default, aten.transpose.int, aten.permute.default}
RECORDED = _RESHAPES | _PARTS | _PICKS | _OVERLAPPING | _OTHERS
"""The view ops that can be recorded. Any other view depends on how the elements lie in memory."""


class ViewChain:
    """The view ops that lead from a record's value to one tensor: `step`, applied to the view `parent`.

    Without a parent, it is the value itself. Unless `tracks` is set, no gradient goes through the step.
    """

    def __init__(self, parent: ViewChain | None = None, step: RecordedCall | None = None, tracks: bool = True) -> None:
        self.parent, self.step, self._tracks = parent, step, tracks
        self._node: RecordNode | None = None
        self.depth: int = 1 + parent.depth if parent else 0
        self.tracks: bool = tracks and (parent is None or parent.tracks)
        """Whether a gradient goes through all steps of the chain."""
        self.is_writable: bool = not (parent and step) or (parent.is_writable and step.op not in _OVERLAPPING)

    def node(self, root: RecordNode) -> RecordNode:
        """Return the node for this view of `root`. It is the same each time, so that all uses share its history."""
        if self.parent is None or self.step is None:
            return root
        base = self.parent.node(root)
        if self._node is None or self._node.operands[0] is not base:
            self._node = OpNode(self.step, base.device, [base], self._tracks)
        return self._node

    def written(self, root: RecordNode, value: RecordNode) -> RecordNode:
        """Return the node for `root` after `value` has been written to this view of it."""
        if self.parent is None or self.step is None:
            return value
        base = self.parent.node(root)
        if self.step.op is aten.view.default:
            return self.parent.written(root, reshaped(value, base.shape))
        return self.parent.written(root, WriteNode(base, self.step, value))

    def dim_of_root(self, dim: int) -> int | None:
        """Return the value's dim along which `dim` of this view runs, or None if a step has merged or divided it."""
        if self.parent is None or self.step is None:
            return dim
        if self.step.op is not aten.slice.Tensor:
            places = self.step.inferred.dim_sources[self.step.result][dim]
            if not places:
                return None
            dim = places[0][1]
        return self.parent.dim_of_root(dim)

    def views(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], inferred: CallInfo) -> list[ViewChain]:
        """Return the chain of each result of one of the `RECORDED` ops on this view."""
        x, results = args[0], inferred.results
        tracks = torch.is_grad_enabled() and op is not aten.detach.default
        if op in _RESHAPES:
            return [ViewChain(self, _reshape(results[0]), tracks)]
        if op in _PARTS:
            dim = (args[2] if len(args) > 2 else 0) % x.ndim
            starts = accumulate((out.shape[dim] for out in results), initial=0)
            return [ViewChain(self, _slice(x, dim, a, out.shape[dim]), tracks) for a, out in zip(starts, results)]
        if op in _PICKS:
            dim = (args[1] if len(args) > 1 else 0) % x.ndim
            first = args[2] if op is aten.select.int else 0
            first = first + x.shape[dim] if guard_or_false(first < 0) else first
            rows = [ViewChain(self, _slice(x, dim, first + i, 1), tracks) for i in range(len(results))]
            return [ViewChain(row, _reshape(out)) for row, out in zip(rows, results, strict=True)]
        return [ViewChain(self, RecordedCall.of(op, args, kwargs, inferred), tracks)]


def reshaped(node: RecordNode, shape: Sequence[int]) -> RecordNode:
    return OpNode(_reshape(Geometry(tuple(shape), dense_strides(shape), 0, node.dtype)), node.device, [node], True)


def _reshape(result: Geometry) -> RecordedCall:
    return _step(aten.view.default, [list(result.shape)], result, [None] * len(result.shape))


def _slice(x: Tensor, dim: int, start: int, length: int) -> RecordedCall:
    result = Geometry((*x.shape[:dim], length, *x.shape[dim + 1 :]), x.stride(), 0, x.dtype)
    dim_sources: list[DimSources] = [None if d == dim else ((0, d),) for d in range(x.ndim)]
    return _step(aten.slice.Tensor, [dim, start, start + length, 1], result, dim_sources)


def _step(op: OpOverload, args: list[Any], result: Geometry, dim_sources: list[DimSources]) -> RecordedCall:
    return RecordedCall(op, [None, *args], {}, CallInfo([ArgumentSlot(0)], [result], [dim_sources], None, None, True))
