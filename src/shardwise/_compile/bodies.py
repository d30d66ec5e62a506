"""What `torch.cond` and `torch.while_loop` do with ShardTensors: run their bodies as any other code.

Dynamo has made each body a graph of calls on whole tensors. A predicate is whole, so all ranks take the same path.
The code after the op is traced once for all paths, so each result has a *home*: one layout, whichever path is taken.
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
Home = Callable[[Any, Sequence[Any]], Any]
"""Moves a result to its layout, given the op's operands. It holds no sizes, so it serves traced and real tensors."""

_HOMES: WeakKeyDictionary[Body, list[Home]] = WeakKeyDictionary()
"""By an op's first body. Even in eager code, torch traces these ops before it runs them."""


@dataclass
class Branches:
    """`cond` or `switch`. The first operand chooses the branch, whose position is the path."""

    name: str
    bodies: Sequence[Body]
    position: Callable[[Any], int]
    """Reads the first operand."""

    def settle(self, operands: Sequence[Any]) -> list[Any]:
        """Choose the homes, from traced operands. Returns stand-ins for the results."""
        found = list(zip(*(tree_leaves(body(*operands[1:])) for body in self.bodies), strict=True))
        homes = _HOMES[self.bodies[0]] = [self._home(options, operands) for options in found]
        return [home(_merged(options), operands) for home, options in zip(homes, found, strict=True)]

    def _home(self, options: Sequence[Any], operands: Sequence[Any]) -> Home:
        first = options[0]
        if not any(isinstance(x, Tensor) for x in options):
            return _anywhere
        if not all(isinstance(x, Tensor) and x.dtype == first.dtype and _same_shape(x, first) for x in options):
            raise refusal(
                f"The branches of {self.name} give {' and '.join(map(described, options))} as one result. With "
                "ShardTensors they must agree in shape and dtype. Pad or cast the results, or use a Python `if`."
            )
        return _anywhere if all(_lie_alike(first, x) for x in options) else _common_home(options, operands)

    def run(self, operands: Sequence[Any], path: int | None = None) -> tuple[list[Any], int]:
        """The results, and the path that was taken. A given `path` is taken again."""
        if path is None:
            path = min(max(int(self.position(whole(operands[0]))), 0), len(self.bodies) - 1)
        results = tree_leaves(self.bodies[path](*operands[1:]))
        homes = _HOMES.get(self.bodies[0], [_anywhere] * len(results))
        return [home(x, operands) for home, x in zip(homes, results, strict=True)], path


@dataclass
class Loop:
    """`while_loop`. The first `count` operands are carried, and the path is the number of iterations."""

    name: str
    bodies: Sequence[Body]
    """The condition and the step."""
    count: int

    def settle(self, operands: Sequence[Any]) -> list[Any]:
        """A carried ShardTensor keeps its layout. A plain tensor is split from the start if a step would split it."""
        condition, step = self.bodies
        homes, rest = self._as_at_start(), operands[self.count :]
        while True:
            carried = [home(x, operands) for home, x in zip(homes, operands, strict=False)]
            carried = [x if isinstance(x, Tensor) else new_unbacked_symint() for x in carried]
            condition(*carried, *rest)
            results = tree_leaves(step(*carried, *rest))
            spreading = [i for i, x in enumerate(carried) if type(x) is not ShardTensor and _is_split(results[i])]
            if not spreading:
                _HOMES[condition] = homes
                return carried
            for i in spreading:
                homes[i] = _common_home([results[i]], operands)

    def _as_at_start(self) -> list[Home]:
        return [partial(_like_operand, i) for i in range(self.count)]

    def run(self, operands: Sequence[Any], path: int | None = None) -> tuple[list[Any], int]:
        condition, step = self.bodies
        homes, rest = _HOMES.get(condition) or self._as_at_start(), operands[self.count :]

        def at_home(values: Sequence[Any]) -> list[Any]:
            return [home(x, operands) for home, x in zip(homes, values, strict=True)]

        carried, steps = at_home(operands[: self.count]), 0
        while whole(condition(*carried, *rest)) if path is None else steps < path:
            carried, steps = at_home(tree_leaves(step(*carried, *rest))), steps + 1
        return carried if steps else [x.clone() if isinstance(x, Tensor) else x for x in carried], steps


Flow = Branches | Loop


def described(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    return f"a {'ShardTensor' if type(x) is ShardTensor else 'tensor'} {tuple(map(size_hint, x.shape))} of {x.dtype}"


def _merged(options: Sequence[Any]) -> Any:
    return options[0] if options[0] is None or isinstance(options[0], Tensor) else new_unbacked_symint()


def _is_split(x: Any) -> bool:
    return type(x) is ShardTensor and bool(x._spec.layout.splits)


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim and equal(a.shape, b.shape)


def _lie_alike(a: Any, b: Any) -> bool:
    if type(a) is not ShardTensor or type(b) is not ShardTensor:
        return type(a) is not ShardTensor and type(b) is not ShardTensor
    return a._spec.layout.mesh is b._spec.layout.mesh and a._spec.layout.matches(b._spec.layout)


def _common_home(options: Sequence[Any], operands: Sequence[Any]) -> Home:
    """Split if any option is: as an operand, if one of them lies so, and otherwise in chunks."""
    split = [x for x in options if _is_split(x)]
    if not split:
        return lambda x, operands: whole(x)
    for x in split:
        for i, operand in enumerate(operands):
            if _lie_alike(x, operand) and _same_shape(x, operand):
                return partial(_like_operand, i)
    layout = split[0]._spec.layout
    return partial(_in_chunks, layout.mesh, {dim: tuple(sorted(axes_of(layout.on(dim)))) for dim in layout.split_dims})


def _anywhere(x: Any, operands: Sequence[Any]) -> Any:
    return x


def _like_operand(position: int, x: Any, operands: Sequence[Any]) -> Any:
    operand = operands[position]
    if _lie_alike(x, operand):
        return x
    return redistributed(x, operand._spec.layout) if type(operand) is ShardTensor else whole(x)


def _in_chunks(mesh: MeshInfo, axes: dict[int, tuple[int, ...]], x: Tensor, operands: Sequence[Any]) -> Tensor:
    return redistributed(x, Layout(mesh, tuple(Split.chunked(dim, axes[dim], x.shape[dim], mesh) for dim in axes)))


def needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
