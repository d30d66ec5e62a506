"""Computes a box of a record's value, on this rank alone.

A pass from the result to the sources finds the boxes of each node that its users read. A pass the other
way computes those, and drops each as soon as it has been used.

If the ranks compute different boxes, a source's gradient is the sum of theirs. Each source therefore passes through
`to_local` once, and every rank reaches it, even for a box that is empty. So all make the same collectives in backward.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise._dispatch.deferred.nodes import RecordNode, Run
from shardwise._dispatch.deferred.ranges import Box, Range, lengths
from shardwise._layout import Layout
from shardwise._layout.sizes import bounded, guard_or_false, statically_known_true, sym_max, sym_min
from shardwise._tensor.local import to_local
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.checkpoints import outside_checkpoints, saved_tensor_hooks
from shardwise._torch.dispatcher import skipping_interception
from shardwise._torch.functions import make_apply
from shardwise._torch.state import tensor_state
from shardwise._torch.tracing import TRACED_TYPES, size_hint

MERGE_OVERHEAD = 1.25
"""Two boxes are merged if the box around both has at most so many times their elements."""
MAX_BOXES = 4
"""One evaluation computes at most so many boxes of a node, since each may lead to several boxes of an operand."""
MAX_CUTS = 2
"""Once a node has computed more than was read so many times, it keeps all of it, as suits a loop over its rows."""


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, value: list[Tensor], history: Tensor) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


_with_history = make_apply(_WithHistory, direct=True)


def with_history(value: Tensor, history: Tensor) -> Tensor:
    """Return a tensor with the memory of `value`, whose gradient goes to `history`."""
    return _with_history([value], history)


def edge_to(x: Tensor) -> Tensor:
    """Return a tensor without memory whose gradient goes where that of `x` goes now, even if `x` is written later."""
    with skipping_interception(), torch.inference_mode(False), torch.enable_grad():
        if type(x) in TRACED_TYPES:  # a graph drops the copy, and its buckets follow torch's own nodes to a weight
            state = tensor_state(x)
            if state.gradient_edge is None or state.gradient_edge[0] is not x.grad_fn:
                state.gradient_edge = x.grad_fn, x.clone()
            return state.gradient_edge[1]
        return with_history(torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape), x)


@dataclass(eq=False)
class _Task:
    """The work of computing one box of a node."""

    node: RecordNode
    tracks: bool
    """Whether the box is computed with its autograd history."""
    box: Box
    users: list[_Read] = field(default_factory=list)
    reads: list[_Read] = field(default_factory=list)
    given: Box = ()
    """The box that `run` gives, which contains `box`."""
    run: Run = Tensor.detach


@dataclass(eq=False)
class _Read:
    """A box that one task needs of another. The task that computes it fills in `value`."""

    box: Box
    value: Tensor | None = None
    empty: RecordNode | None = None
    """This is the node if the box has no elements and needs no gradient, so that nothing is computed for it."""

    def tensor(self) -> Tensor | None:
        if (node := self.empty) is None:
            return self.value
        return torch.empty(lengths(self.box, node.shape), dtype=node.dtype, device=node.device)


def evaluate(root: RecordNode, box: Box, grad: Layout | None = None, keeps: bool = True) -> Tensor:
    """Compute `box` of `root`. Never write to the result, which may share memory with a source or a kept box.

    With `grad`, the result has a history, and the gradients of the sources are partial values in that layout. Without
    `keeps`, no part of a tensor is kept for the next call.
    """
    result, hooks = _Read(box), saved_tensor_hooks()
    tasks = _plan_tasks(root, result, grad)
    with skipping_interception():
        while tasks:
            task = tasks.pop()
            with ExitStack() as stack:
                task.node.modes.enter(stack, task.node.device)
                stack.enter_context(torch.set_grad_enabled(task.tracks))
                if hooks != task.node.hooks:  # a checkpoint's second run would find the value kept, and save less
                    stack.enter_context(outside_checkpoints())
                _run_task(task, grad, keeps)
    assert result.value is not None
    return result.value


def evaluate_whole(node: RecordNode) -> Tensor:
    """Compute all of `node` for the program. If that happens again, the node keeps the value."""
    node.was_asked = True
    return evaluate(node, (None,) * len(node.shape))


def largest_intermediate(root: RecordNode, box: Box) -> int:
    """Return the number of elements of the largest tensor that computing this box makes."""
    tasks = [task for task in _plan_tasks(root, _Read(box), None) if task.reads or not task.node.kept]
    shapes = [lengths(task.given, task.node.shape) for task in tasks if not task.node.is_view]
    return max((math.prod(map(size_hint, shape)) for shape in shapes), default=0)


def _plan_tasks(root: RecordNode, result: _Read, grad: Layout | None) -> list[_Task]:
    """Plan the tasks that give `result`, from the root towards the sources. The last task is the first to run."""
    tasks: list[_Task] = []
    waiting: list[tuple[int, bool, RecordNode]] = []
    reads: dict[tuple[RecordNode, bool], list[_Read]] = {}

    def ask(node: RecordNode, tracks: bool, read: _Read) -> None:
        if (node, tracks) not in reads:
            heapq.heappush(waiting, (-node.number, not tracks, node))
        reads.setdefault((node, tracks), []).append(read)

    ask(root, grad is not None and root.needs_grad, result)
    while waiting:
        _, is_untracked, node = heapq.heappop(waiting)
        for task in _merge_reads(node, not is_untracked, reads.pop((node, not is_untracked))):
            for operand, tracks, box in _prepare_task(task, grad):
                task.reads.append(_Read(box))
                if tracks or not any(part and guard_or_false(part[0] == part[1]) for part in box):
                    ask(operand, tracks, task.reads[-1])
                else:  # as for a write that misses the box
                    task.reads[-1].empty = operand
            tasks.append(task)
    return tasks


def _merge_reads(node: RecordNode, tracks: bool, reads: list[_Read]) -> list[_Task]:
    """Make the tasks for the reads of one node.

    Boxes that lie close together are computed as one. The largest task comes first, and so is the one whose box is
    kept.
    """

    def volume(box: Box) -> int:
        return math.prod(map(size_hint, lengths(box, node.shape)))

    tasks: list[_Task] = []
    for read in reads:
        task = _Task(node, tracks, _nonempty_box(read.box, node.shape), [read])
        for other in list(tasks):
            hull = _bounding_box(task.box, other.box)
            if volume(hull) <= MERGE_OVERHEAD * (volume(task.box) + volume(other.box)) or len(tasks) >= MAX_BOXES:
                tasks.remove(other)
                task.box, task.users = hull, other.users + task.users
        tasks.append(task)
    return sorted(tasks, key=lambda task: -volume(task.box))


def _prepare_task(task: _Task, grad: Layout | None) -> Sequence[tuple[RecordNode, bool, Box]]:
    """Decide how to compute the task's box. Return what it reads: each node, whether with history, and the box."""
    node, tracks, box = task.node, task.tracks, task.box
    for kind, (kept_box, kept) in node.kept.items():
        if (kind == grad or not tracks) and _contains(kept_box, box):
            task.box = task.given = kept_box
            task.run = lambda: kept if tracks else kept.detach()  # noqa: B023
            return ()
    if tracks and grad and node.edge is not None:
        task.given, task.run = box, lambda value: with_history(value, _edge(node, box, grad))
        return [(node, False, box)]
    task.given, boxes, task.run = node.plan(box)
    return [(x, tracks and x.needs_grad, read) for x, read in zip(node.operands, boxes, strict=True)]


def _run_task(task: _Task, grad: Layout | None, keeps: bool) -> None:
    value = task.run(*[read.tensor() for read in task.reads])
    task.reads.clear()
    box, value = _keep_or_trim(task, value, grad, keeps)
    for read in task.users:
        read.value = _cut(box, value, read.box)


def _edge(node: RecordNode, box: Box, grad: Layout) -> Tensor:
    """Return `box` of the tensor through which the gradient leaves the record, to be summed over the ranks."""
    assert node.edge is not None
    if grad not in node.summed:
        is_frozen = not node.edge.requires_grad  # a weight, since the call that was recorded
        node.summed[grad] = to_local(node.edge.requires_grad_() if is_frozen else node.edge, grad.reduced, grad)
        if is_frozen:
            node.edge.requires_grad_(False)
    return _cut((None,) * len(box), node.summed[grad], box)


def _keep_or_trim(task: _Task, value: Tensor, grad: Layout | None, keeps: bool) -> tuple[Box, Tensor]:
    """Keep a task's value if it is likely to be used again, and cut it to what is needed if not."""
    node, tracks, box = task.node, task.tracks, task.given
    is_whole = not any(box)
    if not tracks and is_whole and not node.is_view:
        # A second reading shows that the program uses it as one process would, and memory is then cheaper than time.
        # In backward, the operands' own nodes come next.
        if (node.was_whole and (node.is_held or node.was_asked)) or (
            node.needs_grad and current_autograd_node() is not None
        ):
            node.kept[None], node.keeps_whole = (box, value), True
            node.operands = node.operands if node.needs_grad else ()
            return box, value
        node.was_whole = True
    has_surplus = not node.is_view and not _contains(task.box, box)
    keeps_surplus = has_surplus and node.times_cut >= MAX_CUTS
    if has_surplus and not keeps_surplus:
        node.times_cut += 1
        box, value = task.box, _cut(box, value, task.box).clone()
    if tracks or keeps_surplus or (keeps and node.is_held and any(box)):
        node.kept[grad if tracks else None] = box, value
    return box, value


def _nonempty_box(box: Box, shape: Sequence[int]) -> Box:
    """Return `box` with one row where it has none, since kernels may cut an empty tensor off from autograd."""

    def solid(part: Range, size: int) -> Range:
        if part is None or guard_or_false(size <= 1) or statically_known_true(part[1] - part[0] == size):
            return None
        if guard_or_false(part[0] == part[1]):
            start = bounded(part[0], 0, size - 1)
            return start, start + 1
        return part

    return tuple(solid(part, size) for part, size in zip(box, shape, strict=True))


def _bounding_box(a: Box, b: Box) -> Box:
    return tuple(x and y and (sym_min(x[0], y[0]), sym_max(x[1], y[1])) for x, y in zip(a, b, strict=True))


def _contains(outer: Box, inner: Box) -> bool:
    return all(
        x is None or (y is not None and statically_known_true(x[0] <= y[0]) and statically_known_true(y[1] <= x[1]))
        for x, y in zip(outer, inner, strict=True)
    )


def _cut(held: Box, value: Tensor, wanted: Box) -> Tensor:
    """Return the box `wanted` of a tensor, given `value`, which is its box `held`."""
    for dim, (have, want) in enumerate(zip(held, wanted, strict=True)):
        if want is not None and not statically_known_true(want[1] - want[0] == value.shape[dim]):
            is_empty = guard_or_false(want[0] == want[1])
            value = value.narrow(dim, 0 if is_empty else want[0] - (have[0] if have else 0), want[1] - want[0])
    return value
