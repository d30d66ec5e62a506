"""What `torch.cond` and `torch.while_loop` do with ShardTensors: run their bodies as any other code.

Dynamo has made each body a graph of calls on whole tensors. A predicate is whole, so all ranks take the same path. The
code after the op is traced once for all paths, so each result has one target layout, whichever path is taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.layout import axes_of
from shardwise._layout.sizes import equal
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._torch.dispatcher import tree_leaves
from shardwise._torch.tracing import new_unbacked_symint, size_hint

Body = Callable[..., Any]
ToTarget = Callable[[Any, Sequence[Any]], Any]
"""A function that moves a result to its target layout, given the op's operands.

It holds no sizes, so it serves both traced and real tensors.
"""

_TARGETS: WeakKeyDictionary[Body, list[ToTarget]] = WeakKeyDictionary()
"""The targets of each op's results, by its first body.

Even in eager code, torch traces these ops before it runs them.
"""


@dataclass
class Branches:
    """A call of `cond` or `switch`. The first operand chooses the branch, whose position is the path."""

    name: str
    bodies: Sequence[Body]
    position: Callable[[Any], int]
    """The function that turns the first operand into the position of a branch."""

    def infer_results(self, operands: Sequence[Any]) -> list[Any]:
        """Choose the target layouts by running all branches on fake operands, and return fake results."""
        found = list(zip(*(tree_leaves(body(*operands[1:])) for body in self.bodies), strict=True))
        targets = _TARGETS[self.bodies[0]] = [self._choose_target(options, operands) for options in found]
        return [to_target(_fake_result(options), operands) for to_target, options in zip(targets, found, strict=True)]

    def _choose_target(self, options: Sequence[Any], operands: Sequence[Any]) -> ToTarget:
        """Choose the target of one result, for which each branch gives one of the `options`."""
        first = options[0]
        if not any(isinstance(x, Tensor) for x in options):
            return _unchanged
        if not all(isinstance(x, Tensor) and x.dtype == first.dtype and _same_shape(x, first) for x in options):
            raise refusal(
                f"The branches of {self.name} give {' and '.join(map(describe_value, options))} as one result. With "
                "ShardTensors they must agree in shape and dtype. Pad or cast the results, or use a Python `if`."
            )
        return _unchanged if all(_same_layout(first, x) for x in options) else _common_target(options, operands)

    def run(self, operands: Sequence[Any], path: int | None = None) -> tuple[list[Any], int]:
        """Return the results, and the path that was taken. If a `path` is given, that one is taken again."""
        if path is None:
            path = min(max(int(self.position(whole(operands[0]))), 0), len(self.bodies) - 1)
        results = tree_leaves(self.bodies[path](*operands[1:]))
        targets = _TARGETS.get(self.bodies[0], [_unchanged] * len(results))
        return [to_target(x, operands) for to_target, x in zip(targets, results, strict=True)], path


@dataclass
class Loop:
    """A call of `while_loop`. The first `count` operands are carried, and the path is the number of iterations."""

    name: str
    bodies: Sequence[Body]
    """The condition and the step."""
    count: int

    def infer_results(self, operands: Sequence[Any]) -> list[Any]:
        """Choose the target layouts by running a step on fake operands, and return fake results.

        A carried ShardTensor keeps its layout. A plain tensor is split from the start if a step would split it.
        """
        condition, step = self.bodies
        targets, rest = self._as_at_start(), operands[self.count :]
        while True:
            carried = [to_target(x, operands) for to_target, x in zip(targets, operands, strict=False)]
            carried = [x if isinstance(x, Tensor) else new_unbacked_symint() for x in carried]
            condition(*carried, *rest)
            results = tree_leaves(step(*carried, *rest))
            becoming_split = [i for i, x in enumerate(carried) if type(x) is not ShardTensor and _is_split(results[i])]
            if not becoming_split:
                _TARGETS[condition] = targets
                return carried
            for i in becoming_split:
                targets[i] = _common_target([results[i]], operands)

    def _as_at_start(self) -> list[ToTarget]:
        return [partial(_like_operand, i) for i in range(self.count)]

    def run(self, operands: Sequence[Any], path: int | None = None) -> tuple[list[Any], int]:
        """Return the results, and the number of iterations. If a `path` is given, the loop runs that many."""
        condition, step = self.bodies
        targets, rest = _TARGETS.get(condition) or self._as_at_start(), operands[self.count :]

        def to_targets(values: Sequence[Any]) -> list[Any]:
            return [to_target(x, operands) for to_target, x in zip(targets, values, strict=True)]

        carried, steps = to_targets(operands[: self.count]), 0
        while whole(condition(*carried, *rest)) if path is None else steps < path:
            carried, steps = to_targets(tree_leaves(step(*carried, *rest))), steps + 1
        return carried if steps else [x.clone() if isinstance(x, Tensor) else x for x in carried], steps


ControlFlow = Branches | Loop


def describe_value(x: Any) -> str:
    """Describe an operand or a result for an error message."""
    if not isinstance(x, Tensor):
        return repr(x)
    return f"a {'ShardTensor' if type(x) is ShardTensor else 'tensor'} {tuple(map(size_hint, x.shape))} of {x.dtype}"


def _fake_result(options: Sequence[Any]) -> Any:
    """Return one value that stands for the results of all branches. An integer becomes a new symbol."""
    return options[0] if options[0] is None or isinstance(options[0], Tensor) else new_unbacked_symint()


def _is_split(x: Any) -> bool:
    return type(x) is ShardTensor and bool(x._spec.layout.splits)


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim and equal(a.shape, b.shape)


def _same_layout(a: Any, b: Any) -> bool:
    if type(a) is not ShardTensor or type(b) is not ShardTensor:
        return type(a) is not ShardTensor and type(b) is not ShardTensor
    return a._spec.layout.mesh is b._spec.layout.mesh and a._spec.layout.matches(b._spec.layout)


def _common_target(options: Sequence[Any], operands: Sequence[Any]) -> ToTarget:
    """Return one target for results whose layouts differ.

    It is whole if none of them is split. Otherwise it is the layout of an operand, if a result has that, or else
    chunks.
    """
    split = [x for x in options if _is_split(x)]
    if not split:
        return lambda x, operands: whole(x)
    for x in split:
        for i, operand in enumerate(operands):
            if _same_layout(x, operand) and _same_shape(x, operand):
                return partial(_like_operand, i)
    layout = split[0]._spec.layout
    return partial(_in_chunks, layout.mesh, {dim: tuple(sorted(axes_of(layout.on(dim)))) for dim in layout.split_dims})


def _unchanged(x: Any, operands: Sequence[Any]) -> Any:
    return x


def _like_operand(position: int, x: Any, operands: Sequence[Any]) -> Any:
    operand = operands[position]
    if _same_layout(x, operand):
        return x
    return redistributed(x, operand._spec.layout) if type(operand) is ShardTensor else whole(x)


def _in_chunks(mesh: MeshInfo, axes: dict[int, tuple[int, ...]], x: Tensor, operands: Sequence[Any]) -> Tensor:
    return redistributed(x, Layout(mesh, tuple(Split.chunked(dim, axes[dim], x.shape[dim], mesh) for dim in axes)))


def needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
