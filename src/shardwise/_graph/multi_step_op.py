"""Work of many steps on several tensors, as one call of a compiled graph.

`shardwise::multi_step` is for work that communicates. It runs eagerly when the graph does, so its messages may depend
on the data and on the peers' sizes.

`shardwise::composite` is for local work of many small ops, each of which would cost milliseconds to trace. A backend
that decomposes torch's own ops, as Inductor does, gets the small ops in its last pass, and fuses them.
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
    """The work of one call. It is pickled into the graph, so it holds no closure."""

    run: Callable[[list[Tensor], list[int]], list[Tensor]]
    """Compute the results from the call's tensors and integers. The results must be new tensors."""
    output_shapes: Callable[[list[Tensor], list[int]], list[Tensor]]
    """Return empty tensors like the results, from the same arguments. The integers may be symbolic."""


Work = Callable[[list[Tensor], list[int]], Tensor]


def run_multi_step(label: str, multi_step: MultiStepOp, tensors: Sequence[Tensor], ints: Sequence[int]) -> list[Tensor]:
    """Run work that communicates, outside autograd, or put a call of it into the graph. Results must be contiguous."""
    if not any(map(is_traced, tensors)):
        return _run(multi_step, tensors, ints)
    return record_ordered(_multi_step_op, list(tensors), descriptor_of(label, multi_step), list(ints))


def run_multi_step_single(
    label: str, work: Work, tensors: Sequence[Tensor], ints: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """Call `run_multi_step` for one result of `shape`, with the first tensor's dtype.

    Outside a graph the work is called directly, so that autograd sees it.
    """
    if not any(map(is_traced, tensors)):
        return work([waited(x) for x in tensors], list(ints))
    multi_step = MultiStepOp(partial(_one_result, work, len(shape)), partial(_one_shape, len(shape)))
    return run_multi_step(label, multi_step, tensors, [*shape, *ints])[0]


def _one_result(work: Work, ndim: int, tensors: list[Tensor], ints: list[int]) -> list[Tensor]:
    return [work(tensors, ints[ndim:])]


def _one_shape(ndim: int, tensors: list[Tensor], ints: list[int]) -> list[Tensor]:
    return [tensors[0].new_empty(ints[:ndim])]


def _run(multi_step: MultiStepOp, tensors: Sequence[Tensor], ints: Sequence[int]) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return multi_step.run([waited(x) for x in tensors], list(ints))


@never_compile
def _multi_step(tensors: list[Tensor], name: str, ints: list[int]) -> list[Tensor]:
    return _run(work_of(name), tensors, ints)


def record_composite(label: str, work: MultiStepOp, tensors: Sequence[Tensor], ints: Sequence[int]) -> list[Tensor]:
    """Put local work on traced tensors into the graph, outside autograd. Its results need not be contiguous."""
    if is_decomposing():
        with DisableAutocast():
            return work.run(list(tensors), list(ints))
    return _composite_op(list(tensors), descriptor_of(label, work), list(ints))


@never_compile
def _composite(tensors: list[Tensor], name: str, ints: list[int]) -> list[Tensor]:
    work = work_of(name)
    with DisableAutocast():
        pairs = zip(work.run(tensors, ints), work.output_shapes(tensors, ints), strict=True)
    return [result if result.stride() == empty.stride() else empty.copy_(result) for result, empty in pairs]


def _output_shapes(tensors: list[Tensor], name: str, ints: list[int]) -> list[Tensor]:
    return work_of(name).output_shapes(tensors, ints)


_SIGNATURE = "(Tensor[] tensors, str name, SymInt[] ints) -> Tensor[]"
_multi_step_op = define_ordered_op(f"multi_step{_SIGNATURE}", _multi_step, _output_shapes)
_composite_op = define_op(f"composite{_SIGNATURE}", _composite, _output_shapes)
