"""Work on several tensors that takes several collectives, as one call of a compiled graph.

The work runs eagerly when the graph does, so its messages may depend on the data and on the peers' sizes.
The calls are in the same chain of effects as those of `collective_op.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._graph.descriptors import descriptor_of, work_of
from shardwise._graph.library import define_op, define_ordered_op, record_ordered
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tracing import is_decomposing, is_traced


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
    return record_ordered(_multi_step_op, list(tensors), descriptor_of(label, multi_step), list(numbers))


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


def _run(multi_step: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return multi_step.run([waited(x) for x in tensors], list(numbers))


@never_compile
def _multi_step(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _run(work_of(name), tensors, numbers)


def record_composite(label: str, work: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    """For traced tensors, outside autograd. The results must be new, and need not be contiguous."""
    if is_decomposing():
        with DisableAutocast():
            return work.run(list(tensors), list(numbers))
    return _composite_op(list(tensors), descriptor_of(label, work), list(numbers))


@never_compile
def _composite(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    work = work_of(name)
    with DisableAutocast():
        pairs = zip(work.run(tensors, numbers), work.output_shapes(tensors, numbers), strict=True)
    return [result if result.stride() == empty.stride() else empty.copy_(result) for result, empty in pairs]


def _output_shapes(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return work_of(name).output_shapes(tensors, numbers)


_SIGNATURE = "(Tensor[] tensors, str name, SymInt[] numbers) -> Tensor[]"
_multi_step_op = define_ordered_op(f"multi_step{_SIGNATURE}", _multi_step, _output_shapes)
_composite_op = define_op(f"composite{_SIGNATURE}", _composite, _output_shapes)
