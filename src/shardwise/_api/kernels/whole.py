"""Running a kernel on whole tensors, where no rule says how to run it on pieces."""

from collections.abc import Sequence

from torch import Tensor

from shardwise._comm.collective_op import graph_call
from shardwise._lowering.call import Operand, Slot
from shardwise._lowering.gather import Caller, gather_warning, split_like
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import whole


def warn(kernel: str, tensors: Sequence[tuple[str, Tensor]], reason: str) -> None:
    """Announce the gather of those of the named `tensors` that are split."""
    split = [(name, x) for name, x in tensors if type(x) is ShardTensor and x._spec.layout.splits]
    if split:
        operands = [Operand(name, Slot(name), x, x._spec.layout) for name, x in split]
        gather_warning(Caller(kernel, split[0][1]._spec.traced, f"because {reason}"), operands)()


@graph_call
def enter(kernel: str, names: Sequence[str], reason: str, tensors: list[Tensor]) -> list[Tensor]:
    """The whole of each tensor. With a `reason`, that warns."""
    if reason:
        warn(kernel, list(zip(names, tensors, strict=True)), reason)
    return [whole(x) for x in tensors]


@graph_call
def leave(tensors: list[Tensor], wholes: list[Tensor], results: list[Tensor], written: Sequence[bool]) -> list[Tensor]:
    """Carry the `written` ones of `wholes` back to `tensors`, and split the results again where they can be."""
    targets = {id(value): x for x, value, is_written in zip(tensors, wholes, written, strict=True) if is_written}
    for x, value, is_written in zip(tensors, wholes, written, strict=True):
        if is_written and type(x) is ShardTensor:
            x.copy_(value)
    split = [(x.shape, x._spec.layout) for x in tensors if type(x) is ShardTensor]
    return [targets[id(y)] if id(y) in targets else split_like(y, split) for y in results]
