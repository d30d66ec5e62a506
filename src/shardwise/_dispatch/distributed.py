"""Runs the ops behind `torch.distributed` on a ShardTensor, which stands for the whole tensor there, as everywhere.

Their schemas do not say what they write, and they return before they have written it. So the general fallback, which
gathers, would lose their results.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._dispatch.call import ArgumentSlot, Operand
from shardwise._dispatch.gather import ExternalCall, gather_warning_for
from shardwise._errors import ShardError
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import piece, whole
from shardwise._tensor.materialized import overwrite
from shardwise._torch.dispatcher import OpOverload, tree_leaves, tree_map_only
from shardwise._torch.dynamo import before_traced_collectives

_WRITING = ("allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_")
"""These write the same values to their first argument on every rank, so a ShardTensor can hold the result."""


def is_distributed(op: OpOverload) -> bool:
    return "c10d" in op.namespace or op.namespace == "symm_mem"


def run_distributed(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gather the ShardTensors, run the op, and put what it has written back into the pieces."""
    writes = op.namespace == "c10d" and op.overloadpacket.__name__ in _WRITING
    parameters = op._schema.arguments
    operands, tensors = [], []
    for i, parameter in enumerate(parameters):
        for x in tree_leaves(args[i] if i < len(args) else kwargs.get(parameter.name)):
            if type(x) is ShardTensor:
                if not (writes or _is_read_by_all(op, parameter)):
                    raise _cannot_take(str(op), x, parameter.name)
                operands.append(Operand(parameter.name, ArgumentSlot(i), x, x._spec.layout))
                tensors.append(x)
    caller = ExternalCall(str(op), tensors[0]._spec.traced)
    if warn := gather_warning_for(caller, [(operand, operand.layout.mesh.whole) for operand in operands]):
        warn()
    with torch.no_grad():
        wholes: dict[int, Tensor] = {id(x): whole(x).contiguous() for x in tensors}
        args, kwargs = tree_map_only(ShardTensor, lambda x: wholes[id(x)], (args, kwargs))
        result = op(*args, **kwargs)
        if written := [x for x, operand in zip(tensors, operands) if writes and operand.name == parameters[0].name]:
            if work := dist.Work.unbox(tree_leaves(result)[-1]):  # NCCL has none unless the call is asynchronous
                work.wait()
            for target in written:
                overwrite(target, piece(wholes[id(target)], target._spec.layout))
    return result


def _is_read_by_all(op: OpOverload, parameter: Any) -> bool:
    """Return whether the op only reads this argument, and does so on every rank, as the gather needs."""
    is_input = parameter.name.startswith("input") and parameter.alias_info is None
    return is_input and op.namespace != "symm_mem" and op.overloadpacket.__name__ != "scatter_"


def _cannot_take(call: str, x: Tensor, argument: str) -> ShardError:
    return refusal(
        f"torch.distributed's {call} cannot take {x!r} as `{argument}`. Pass x.to_local() to communicate this rank's "
        "piece, or x.full_tensor(), called on all ranks, for the whole tensor."
    )


def _refuse_traced_output(call: str, output: Tensor) -> None:
    """Refuse in compiled code what eager code does. Only reduce-scatters and all-to-alls have an `output`."""
    if type(output) is ShardTensor:
        raise _cannot_take(call, output, "output")


before_traced_collectives(_refuse_traced_output)
