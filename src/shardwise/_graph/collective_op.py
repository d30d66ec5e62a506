"""One collective on one tensor as a call of a compiled graph: the op `shardwise::transfer`.

Inductor runs each call as a `start`, whose result is an empty handle that carries the transfer, and a `wait`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import AsyncTensor, waited
from shardwise._comm.in_flight import DROPPED, limit_dropped
from shardwise._comm.transfer import Transfer
from shardwise._graph.descriptors import descriptor_of, work_of
from shardwise._graph.library import StartAndWait, define_op, define_ordered_op, record_ordered
from shardwise._refusal import refuse_export
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tracing import new_unbacked_size


class CollectiveOp(NamedTuple):
    """The work of one call. It is pickled into the graph, so it holds no closure."""

    start: Callable[[Tensor, list[int]], Transfer]
    """Start the transfer from the input and the call's integers. Its result must be new and contiguous."""
    integers: bool = False
    """Whether the result is int64 on the CPU, and not of the input's dtype and device."""


def record_collective(
    label: str,
    collective: CollectiveOp,
    x: Tensor,
    ints: Sequence[int],
    shape: Sequence[int],
    on_refusal: Callable[[str], None] | None = None,
) -> Tensor:
    """Put a collective on `x`, whose result has `shape`, into the graph being traced.

    `ints` may be symbolic, and `collective.start` gets their values at run time. `label` names the call in the graph's
    code. If tracing ends in a refusal, `on_refusal(message)` takes the place of the collective on this rank.
    """
    refuse_export()
    return record_ordered(_transfer_op, x, descriptor_of(label, collective), ints, shape, on_refusal=on_refusal)


def result_of_transfer(transfer: Transfer, like: Tensor, shape: Sequence[int], wait: bool) -> Tensor:
    """Return the result of a transfer of `like` that has just started. Without `wait`, that is an AsyncTensor."""
    if wait:
        return transfer.wait()
    transfer.detach((like.numel() + math.prod(shape)) * like.itemsize, like.device)
    if DROPPED:
        limit_dropped()
    return AsyncTensor.of(transfer, tuple(shape), like.dtype, like.device)


def traceable_tolist(table: Tensor) -> list[int]:
    """Return `table.tolist()`, also under Dynamo, which must inline this function to learn of the new symbols."""
    if not torch.compiler.is_compiling():
        return table.tolist()
    return [_integer_op(table, index) for index in range(table.shape[0])]


@never_compile
def _transfer(x: Tensor, name: str, ints: list[int], shape: list[int]) -> Tensor:
    return work_of(name).start(waited(x), ints).wait()


@never_compile
def _start(x: Tensor, name: str, ints: list[int], shape: list[int]) -> Tensor:
    handle = x.new_empty(0)
    vars(handle)["transfer"] = work_of(name).start(x, ints)
    return handle


@never_compile
def _wait(handle: Tensor, x: Tensor, name: str, ints: list[int], shape: list[int]) -> Tensor:
    transfer: Transfer = vars(handle).pop("transfer")
    return transfer.wait()


def _result(x: Tensor, name: str, ints: list[int], shape: list[int]) -> Tensor:
    return x.new_empty(shape, dtype=torch.int64, device="cpu") if work_of(name).integers else x.new_empty(shape)


_CALL = "Tensor x, str name, SymInt[] ints, SymInt[] shape"
_start_op = define_op(f"start({_CALL}) -> Tensor", _start, lambda x, *_: x.new_empty(0))
_wait_op = define_op(f"wait(Tensor handle, {_CALL}) -> Tensor", _wait, lambda _, *call: _result(*call))
# The wait reads the input too, so that Inductor neither frees nor overwrites it while it is being sent.
_HALVES = StartAndWait(_start_op, _wait_op, lambda *args: args)
_transfer_op = define_ordered_op(f"transfer({_CALL}) -> Tensor", _transfer, _result, _HALVES)
# One node per symbol: the partitioner passes no other kind of binding on to the backward graph.
_integer_op = define_op(
    "integer(Tensor table, int index) -> SymInt", lambda t, i: int(t[i]), lambda *_: new_unbacked_size()
)
