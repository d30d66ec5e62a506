"""Work on several tensors that takes several collectives, as one call of a compiled graph.

The work runs eagerly when the graph does, so its messages may depend on the data and on the peers' sizes.
The calls are in the same chain of effects as those of `collective_op.py`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._comm.collective_op import define_op, prepare
from shardwise._comm.refusal import if_refused
from shardwise._compat.dispatcher import is_traced, never_compile
from shardwise._compat.nodes import never_recomputed


class MultiStepOp(NamedTuple):
    """What a call does. Its results must be new and contiguous."""

    run: Callable[[list[Tensor], list[int]], list[Tensor]]
    output_shapes: Callable[[list[Tensor], list[int]], list[Tensor]]
    """Tensors like the results, from the same arguments. The numbers may be symbolic."""


Work = Callable[[list[Tensor], list[int]], Tensor]

_MULTI_STEP_OPS: dict[str, MultiStepOp] = {}


def perform(name: str, multi_step: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    """Run a multi-step op outside autograd, or put a call into the graph. `name` must tell it from any other."""
    if not any(map(is_traced, tensors)):
        return _run(multi_step, tensors, numbers)
    name = f"{name} {_prepare()}"
    _MULTI_STEP_OPS[name] = multi_step
    if_refused(None)
    with never_recomputed():
        return _multi_step_op(list(tensors), name, list(numbers))  # type: ignore[no-any-return]


def in_steps(name: str, work: Work, tensors: Sequence[Tensor], numbers: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`perform` for one result of `shape`, with the first tensor's dtype. Eager work is open to autograd."""
    if not any(map(is_traced, tensors)):
        return work([waited(x) for x in tensors], list(numbers))
    ndim = len(shape)
    multi_step = MultiStepOp(lambda xs, ns: [work(xs, ns[ndim:])], lambda xs, ns: [xs[0].new_empty(ns[:ndim])])
    return perform(f"{name} {ndim}", multi_step, tensors, [*shape, *numbers])[0]


@cache
def _prepare() -> str:
    from shardwise._compat.inductor import lower_as_collective

    lower_as_collective(_multi_step_op)
    return prepare()


def _run(multi_step: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return multi_step.run([waited(x) for x in tensors], list(numbers))


@never_compile
def _multi_step(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _run(_MULTI_STEP_OPS[name], tensors, numbers)


def _output_shapes(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _MULTI_STEP_OPS[name].output_shapes(tensors, numbers)


_multi_step_op = define_op(
    "multi_step(Tensor[] tensors, str name, SymInt[] numbers) -> Tensor[]", _multi_step, _output_shapes, ordered=True
)
