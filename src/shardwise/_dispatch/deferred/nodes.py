"""The nodes of a record. A node's value never changes, and it can compute any box of that value."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Geometry
from shardwise._dispatch.deferred.inference import CallInfo
from shardwise._dispatch.deferred.ranges import RANGES, Box, BoxCall, boxes_for_write, lengths, narrow_by_labels
from shardwise._layout.guessing import is_large
from shardwise._layout.sizes import dense_strides
from shardwise._plan_seam import in_plan_returns
from shardwise._tensor.spec import order_of, without_repeats
from shardwise._torch.checkpoints import saved_tensor_hooks
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import OpOverload, cpp_binding_of, is_any_autocast_enabled
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import lazy_clone
from shardwise._torch.tracing import active_fake_mode, is_traced, traced_snapshot

Run = Callable[..., Tensor]
"""Computes a box of a node from the boxes that it reads of its operands."""

COPIED_BYTES = 1 << 18
"""A source of fewer bytes is copied at once, not lazily.

It so keeps its address when it is written, and stays fit for any kernel.
"""

_NUMBERS = count()


class BoxPlan(NamedTuple):
    """How a node computes a box of its value."""

    given: Box
    """The box that `run` returns, which may be larger than the one that was asked for."""
    reads: Sequence[Box]
    """The box that it needs of each operand."""
    run: Run


class CallModes(NamedTuple):
    """The autocast and inference modes under which a call was made, and under which it is therefore computed."""

    autocast: torch.dtype | None
    inference: bool

    @staticmethod
    def now(device: torch.device) -> CallModes:
        casts = (
            is_any_autocast_enabled()
            and torch.amp.is_autocast_available(device.type)
            and torch.is_autocast_enabled(device.type)
        )
        return CallModes(torch.get_autocast_dtype(device.type) if casts else None, torch.is_inference_mode_enabled())

    def enter(self, stack: ExitStack, device: torch.device) -> None:
        now = CallModes.now(device)
        if now.inference != self.inference:
            stack.enter_context(torch.inference_mode(self.inference))
        if now.autocast != self.autocast:
            stack.enter_context(torch.autocast(device.type, self.autocast, self.autocast is not None, False))


class RecordNode:
    """A value that is yet to be computed. Nodes are numbered as they are made, so operands have lower numbers."""

    is_view = False
    """Whether computing this node takes no memory."""

    def __init__(
        self, geometry: Geometry, device: torch.device, operands: Sequence[RecordNode], needs_grad: bool
    ) -> None:
        self.shape, self.stride, _, self.dtype = geometry
        self.device, self.operands, self.number = device, operands, next(_NUMBERS)
        self.needs_grad = needs_grad and (self.dtype.is_floating_point or self.dtype.is_complex)
        self.modes, self.hooks = CallModes.now(device), None if active_fake_mode() else saved_tensor_hooks()
        self.depth: int = 1 + max((x.depth for x in operands), default=0)
        self.is_heavy: bool = is_large(self.shape, self.dtype.itemsize) or any(x.is_heavy for x in operands)
        """Whether computing this node whole makes a large tensor, as its result or on the way."""
        self.edge: Tensor | None = None
        """If the gradient leaves the record here, a tensor of this shape into whose history the gradient goes."""
        self.kept: dict[Hashable, tuple[Box, Tensor]] = {}
        """The boxes that have been computed. The key is the layout of the sources' gradients, or None without any."""
        self.summed: dict[Hashable, Tensor] = {}
        """For each of those layouts, `edge` behind the `to_local` that sums the ranks' gradients."""
        self.is_held = False
        """Whether the program has a tensor of this value."""
        self.keeps_whole = False
        self.was_asked = self.was_whole = False
        """Whether it has been asked for whole, and whether it has been computed whole for any reason."""
        self.times_cut = 0
        """The number of times that its op had to compute a larger box than was asked for."""

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.shape, self.stride, 0, self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def plan(self, box: Box) -> BoxPlan:
        """Plan how to compute `box` of this node's value."""
        raise NotImplementedError

    def release(self) -> None:
        """Note that the program has no tensor of this value any more, and drop the box that was kept for it."""
        self.is_held = False
        if not self.keeps_whole:
            self.kept.pop(None, None)

    def record(self) -> set[RecordNode]:
        """Return this node, and all nodes that it is computed from."""
        found, nodes = {self}, [self]
        while nodes:
            new = [x for x in nodes.pop().operands if x not in found]
            found.update(new)
            nodes += new
        return found


class SourceNode(RecordNode):
    """A snapshot of a real tensor, which keeps its values whatever is written to the tensor later."""

    is_view = True

    def __init__(self, x: Tensor, edge: Tensor | None, was_deferred: bool = False) -> None:
        super().__init__(Geometry(tuple(x.shape), x.stride(), 0, x.dtype), x.device, (), edge is not None)
        self.edge, self.value = edge, _snapshot(x.detach())
        self.is_heavy = self.is_heavy and was_deferred  # other ranks may still have its record
        self._weight = (x, x._version) if isinstance(x, torch.nn.Parameter) and not x.is_inference() else None

    @property
    def extra_bytes(self) -> int:
        """The bytes that may be alive only for the record's sake. Those of a weight are not, until it is updated."""
        if self._weight and self._weight[0]._version == self._weight[1]:
            return 0
        return without_repeats(self.value).nbytes

    def plan(self, box: Box) -> BoxPlan:
        return BoxPlan((None,) * len(box), (), lambda: self.value)


class MaterializedNode(SourceNode):
    """The memory that this rank, perhaps alone, has given to a value which keeps its record.

    It counts for nothing in what is deferred next, so that all ranks decide alike.
    """

    @property
    def extra_bytes(self) -> int:
        return 0


def _snapshot(x: Tensor) -> Tensor:
    """Copy `x`, lazily where that is safe.

    Torch copies a lazy clone's memory only if either tensor is written, but it cannot see a write by NumPy.
    """
    if is_traced(x):
        return traced_snapshot(x)
    storage, own = x.untyped_storage(), without_repeats(x)
    is_torchs = _is_allocated_by_torch(storage)
    sees_writes = is_torchs and not storage_state(x).is_address_exposed and not is_capturing(x.device)
    clone = lazy_clone(x) if sees_writes and own.nbytes >= COPIED_BYTES else None
    return own.clone().expand(x.shape) if clone is None else clone


@in_plan_returns(True)  # the tensors of a plan have no memory to resize
def _is_allocated_by_torch(storage: torch.UntypedStorage) -> bool:
    return storage.resizable()


class FillNode(RecordNode):
    """A tensor that has one value throughout, or that is uninitialised if `value` is None."""

    def __init__(self, geometry: Geometry, device: torch.device, value: Any) -> None:
        super().__init__(geometry, device, (), False)
        self.value = value

    def plan(self, box: Box) -> BoxPlan:
        shape = lengths(box, self.shape)

        def run() -> Tensor:
            stride = dense_strides(shape, order_of(self.shape, self.stride))
            x = torch.empty_strided(shape, stride, dtype=self.dtype, device=self.device)
            return x if self.value is None else x.fill_(self.value)

        return BoxPlan(box, (), run)


class RecordedCall(NamedTuple):
    """An aten call without its tensors, and the index of the one of its results that a node stands for."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inferred: CallInfo
    result: int = 0

    @staticmethod
    def of(
        op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], inferred: CallInfo, result: int = 0
    ) -> RecordedCall:
        args, kwargs = list(args), dict(kwargs)
        for slot in inferred.slots:
            slot.put(args, kwargs, None)
        return RecordedCall(op, args, kwargs, inferred, result)

    def for_box(self, shapes: Sequence[Sequence[int]], box: Box) -> BoxCall:
        """Change the call, whose operands have these shapes, so that it gives `box` of its result."""
        op, inferred = self.op, self.inferred
        call = BoxCall(op, list(self.args), dict(self.kwargs), shapes, inferred.results[self.result].shape, box)
        narrow_by_labels(call, inferred.dim_sources[self.result])
        if across := RANGES.find(op):
            across(call)
        if inferred.size:
            inferred.size.put(call.args, call.kwargs, lengths(call.given, call.shape))
        return call

    def run(self, call: BoxCall, tensors: Sequence[Tensor]) -> Tensor:
        """Run what `for_box` has returned, on the boxes that it reads."""
        if call.run:
            return call.run(*tensors)
        args, kwargs = list(call.args), dict(call.kwargs)
        for slot, x in zip(self.inferred.slots, tensors, strict=True):
            slot.put(args, kwargs, x)
        result = cpp_binding_of(self.op)(*args, **kwargs)
        return result[self.result] if self.inferred.container else result


class OpNode(RecordNode):
    """The result of an op. An op that works in place is applied to a copy."""

    def __init__(self, step: RecordedCall, device: torch.device, operands: Sequence[RecordNode], tracks: bool) -> None:
        super().__init__(step.inferred.results[step.result], device, operands, tracks and _any_needs_grad(operands))
        self.step, self.is_view = step, step.op.is_view
        if self.is_view:  # its node may be made long after the view
            self.modes, self.hooks = operands[0].modes, operands[0].hooks
        if step.op is torch.ops.aten.slice.Tensor:
            self.is_heavy = is_large(self.shape, self.dtype.itemsize)

    def plan(self, box: Box) -> BoxPlan:
        call = self.step.for_box([x.shape for x in self.operands], box)

        def run(*tensors: Tensor) -> Tensor:
            if self.step.op._schema.is_mutable:
                tensors = tensors[0].clone(), *tensors[1:]
            return self.step.run(call, tensors).to(self.dtype)  # the default dtype may have changed

        return BoxPlan(tuple(call.given), [tuple(read) for read in call.reads], run)


class WriteNode(RecordNode):
    """The value of `base` after `value` has been written to the view of it that `step` takes."""

    def __init__(self, base: RecordNode, step: RecordedCall, value: RecordNode) -> None:
        super().__init__(base.geometry, base.device, (base, value), _any_needs_grad([base, value]))
        self.step = step

    def plan(self, box: Box) -> BoxPlan:
        step, (_, value) = self.step, self.operands
        call = step.for_box([self.shape], (None,) * len(value.shape))
        given, read = boxes_for_write(call, step.inferred.dim_sources[0], box)

        def run(base: Tensor, value: Tensor) -> Tensor:
            base = base.clone()
            step.run(call, [base]).copy_(value)
            return base

        return BoxPlan(given, [given, read], run)


class ElementwiseNode(RecordNode):
    """An elementwise function of nodes that have one shape. It gives the first one's values another history."""

    is_view = True

    def __init__(self, run: Run, operands: Sequence[RecordNode], tracks: bool = True) -> None:
        super().__init__(operands[0].geometry, operands[0].device, operands, tracks and _any_needs_grad(operands))
        self.run = run

    def plan(self, box: Box) -> BoxPlan:
        return BoxPlan(box, [box] * len(self.operands), self.run)


def _any_needs_grad(nodes: Sequence[RecordNode]) -> bool:
    return any(node.needs_grad for node in nodes)
