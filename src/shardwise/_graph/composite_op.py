"""Local work of many small ops as one node, since tracing costs milliseconds for each.

A backend that decomposes torch's own ops, as Inductor does, gets the small ops in its last pass, and fuses them.
"""

from collections.abc import Sequence

from torch import Tensor

from shardwise._graph.descriptors import descriptor_of, work_of
from shardwise._graph.library import define_op
from shardwise._graph.multi_step_op import MultiStepOp
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tracing import is_decomposing


def record_composite(label: str, work: MultiStepOp, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    """For traced tensors, outside autograd. The results must be new, and need not be contiguous."""
    if is_decomposing():
        with DisableAutocast():
            return work.run(list(tensors), list(numbers))
    return _composite_op(list(tensors), descriptor_of(label, work), list(numbers))


@never_compile
def _run(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    work = work_of(name)
    with DisableAutocast():
        pairs = zip(work.run(tensors, numbers), work.output_shapes(tensors, numbers), strict=True)
    return [result if result.stride() == blank.stride() else blank.copy_(result) for result, blank in pairs]


def _output_shapes(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return work_of(name).output_shapes(tensors, numbers)


_composite_op = define_op("composite(Tensor[] tensors, str name, SymInt[] numbers) -> Tensor[]", _run, _output_shapes)
