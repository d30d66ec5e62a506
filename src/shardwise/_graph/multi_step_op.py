"""Work on several tensors that takes several collectives, as one call of a compiled graph.

The work runs eagerly when the graph does, so its messages may depend on the data and on the peers' sizes.
The calls are in the same chain of effects as those of `collective_op.py`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._graph.collective_op import prepare
from shardwise._graph.descriptors import descriptor_of, work_of
from shardwise._graph.library import define_op
from shardwise._refusal import note_traced_collective
from shardwise._torch.checkpoints import never_recomputed
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tracing import is_traced


class MultiStepOp(NamedTuple):
    """What a call does. Its results must be new and contiguous. Like a `CollectiveOp`, it holds no closure."""

    run: Callable[[list[Tensor], list[int]], list[Tensor]]
    output_shapes: Callable[[list[Tensor], list[int]], list[Tensor]]
    """Tensors like the results, from the same arguments. The numbers may be symbolic."""


Work = Callable[[list[Tensor], list[int]], Tensor]


def run_multi_step(
    label: str, multi_step: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]
) -> list[Tensor]:
    """Run a multi-step op outside autograd, or put a call into the graph."""
    if not any(map(is_traced, tensors)):
        return _run(multi_step, tensors, numbers)
    _prepare()
    note_traced_collective(None)
    with never_recomputed():
        return _multi_step_op(list(tensors), descriptor_of(label, multi_step), list(numbers))


def run_multi_step_single(
    label: str, work: Work, tensors: Sequence[Tensor], numbers: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """`perform` for one result of `shape`, with the first tensor's dtype. Eager work is open to autograd."""
    if not any(map(is_traced, tensors)):
        return work([waited(x) for x in tensors], list(numbers))
    multi_step = MultiStepOp(partial(_one_result, work, len(shape)), partial(_one_shape, len(shape)))
    return run_multi_step(label, multi_step, tensors, [*shape, *numbers])[0]


def _one_result(work: Work, ndim: int, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    return [work(tensors, numbers[ndim:])]


def _one_shape(ndim: int, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    return [tensors[0].new_empty(numbers[:ndim])]


@cache
def _prepare() -> None:
    from shardwise._torch.inductor import lower_as_collective

    lower_as_collective(_multi_step_op)
    prepare()


def _run(multi_step: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return multi_step.run([waited(x) for x in tensors], list(numbers))


@never_compile
def _multi_step(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _run(work_of(name), tensors, numbers)


def _output_shapes(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return work_of(name).output_shapes(tensors, numbers)


_multi_step_op = define_op(
    "multi_step(Tensor[] tensors, str name, SymInt[] numbers) -> Tensor[]", _multi_step, _output_shapes, ordered=True
)
