"""Reductions over ranks that give the same answer for every dtype and backend."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.backend import all_reduce, all_to_all
from shardwise._comm.call_log import Label
from shardwise._comm.groups import Communicator, communicator_of
from shardwise._comm.transfer import Transfer, finished
from shardwise._layout import MeshInfo
from shardwise._torch.tensors import flatten_dense_tensors, unflatten_dense_tensors

OPS = ("sum", "avg", "min", "max")
STACKED_BYTES = 1 << 17
"""On the CPU, an all-reduce that sends no more than this is one exchange and a local sum, at half the latency."""
PAIRED_BYTES = 1 << 24
"""This replaces `STACKED_BYTES` for a sum between two gloo ranks.

The exchange needs a second buffer, but saves the call of the store that gloo's all-reduce costs in `backend._begin`.
"""

_BACKEND_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_STORAGE_ONLY = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.complex32: torch.complex64}
"""Torch has no reductions for these dtypes, nor for 8-bit floats, so they are reduced in a wider one."""
_SAME_WIDTH = {torch.float32: torch.int32, torch.float64: torch.int64}


def neutral_element(dtype: torch.dtype, op: str) -> Any:
    """Return the value that leaves a "sum", "avg", "prod", "min" or "max" unchanged."""
    if op not in ("min", "max"):
        return int(op == "prod")
    if dtype is torch.bool:
        return op == "min"
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return high if op == "min" else low


def reduce_stack(stack: Tensor, op: str, divisor: int) -> Tensor:
    """Reduce `stack` along dim 0. Half-precision values are added in float32 and rounded once."""
    dtype = stack.dtype
    if dtype is torch.uint64:
        return _unsigned(reduce_stack(_signed(stack, op), op, divisor), op)
    if dtype in _STORAGE_ONLY or (dtype.is_floating_point and dtype.itemsize == 1):
        return reduce_stack(stack.to(_computable(dtype)), op, divisor).to(dtype)
    if op != "sum":
        return stack.amax(0) if op == "max" else stack.amin(0)
    if divisor == 1:
        return stack.sum(0, dtype=dtype)
    return (stack.to(_computable(dtype)).sum(0) / divisor).to(dtype)


def start_sum(x: Tensor, mesh: MeshInfo, axes: tuple[int, ...], label: Label, for_buckets: bool = False) -> Transfer:
    """Start summing the ranks' `x`, which must be contiguous. The sum may overwrite `x`."""
    comm = communicator_of(mesh, axes, x.device, for_buckets)
    count, size = len(comm.ranks), x.numel()
    if count == 1 or not size:
        return finished(x)
    if not x.is_cpu or x.nbytes * (count - 1) > (PAIRED_BYTES if count == 2 and comm.has_tags else STACKED_BYTES):
        return start_all_reduce(x, "sum", 1, comm, label, in_place=True)
    if count == 2:
        flat, got, counts = x.view(-1), torch.empty_like(x), [0, size] if comm.rank == 0 else [size, 0]
        return Transfer([all_to_all(got.view(-1), flat, counts, counts, comm, label)], lambda: x.add_(got))
    sent, counts = x.expand(count, *x.shape).contiguous(), [1] * count
    got = torch.empty_like(sent)
    return Transfer([all_to_all(got, sent, counts, counts, comm, label)], lambda: got.sum(0))


def start_bucket(
    flat: Tensor, mesh: MeshInfo, axes: tuple[int, ...], channels_last: int = 0, purpose: str = ""
) -> Transfer:
    """Start summing a bucket of flattened gradients, of which `channels_last` are in that memory format.

    That count goes into the label, so that ranks whose buckets differ in it raise. A `purpose` sets the call apart from
    those of a backward pass in the same way.
    """
    label = "bucket", f"sum of {flat.numel()}{purpose}", f"with {channels_last} channels-last weights"
    return start_sum(flat, mesh, axes, label, for_buckets=True)


def start_sums_in_place(
    tensors: list[Tensor], mesh: MeshInfo, axes: tuple[int, ...], divisor: int = 1, purpose: str = ""
) -> Transfer:
    """Start replacing each of `tensors`, which have one dtype, by its sum over the ranks. They go as one bucket."""

    def write_back(total: Tensor) -> Tensor:
        torch._foreach_copy_(tensors, unflatten_dense_tensors(total if divisor == 1 else total.div_(divisor), tensors))
        return total

    return start_bucket(flatten_dense_tensors(tensors), mesh, axes, purpose=purpose).then(write_back)


def batches_of(tensors: Iterable[Tensor], limit: int) -> list[list[Tensor]]:
    """Group the tensors into batches of one dtype, each of at most `limit` bytes unless it is a single tensor."""
    batches: list[list[Tensor]] = []
    filled = 0
    for x in sorted((x for x in tensors if x.numel()), key=lambda x: str(x.dtype)):
        if not batches or x.dtype is not batches[-1][0].dtype or filled + x.nbytes > limit:
            batches.append([])
            filled = 0
        batches[-1].append(x)
        filled += x.nbytes
    return batches


def start_all_reduce(
    x: Tensor, op: str, divisor: int, comm: Communicator, label: Label, in_place: bool = False
) -> Transfer:
    """Start the backend's own all-reduce, on `x` or on a copy in a form that every backend reduces correctly."""
    dtype = x.dtype
    if dtype is torch.uint64:
        return start_all_reduce(_signed(x, op), op, divisor, comm, label).then(lambda total: _unsigned(total, op))
    wide = _computable(dtype)
    if op == "sum" and divisor == 1 and len(comm.ranks) == 2 and dtype in (torch.float16, torch.bfloat16):
        wide = dtype  # one addition is rounded once anyway
    buffer = x.to(wide, copy=not in_place, memory_format=torch.contiguous_format)
    sent = torch.view_as_real(buffer) if wide.is_complex else buffer
    ordered = op != "sum" and wide.is_floating_point
    if ordered:
        # Backends drop NaN from a min or max. Integers in the order of the floats keep it.
        bounds, nan = torch.iinfo(_SAME_WIDTH[wide]), buffer.isnan()
        sent = _flip_negatives(buffer).masked_fill_(nan, bounds.max if op == "max" else bounds.min)

    def finish() -> Tensor:
        if ordered:
            _flip_negatives(buffer)
        return (buffer if divisor == 1 else buffer.div_(divisor)).to(dtype)

    return Transfer([all_reduce(sent, _BACKEND_OPS[op], comm, label, dtype)], finish, comm.on_stream)


def _signed(x: Tensor, op: str) -> Tensor:
    """Return uint64 values, which nothing reduces, as int64 values that reduce alike.

    Their sums wrap round in the same way, and with the top bit flipped they have the same order.
    """
    return x.view(torch.int64) if op == "sum" else x.view(torch.int64) ^ torch.iinfo(torch.int64).min


def _unsigned(x: Tensor, op: str) -> Tensor:
    return _signed(x, op).view(torch.uint64)


def _computable(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are reduced."""
    if dtype in _STORAGE_ONLY:
        return _STORAGE_ONLY[dtype]
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _flip_negatives(x: Tensor) -> Tensor:
    """Turn floats into integers with the same order, in place. A second call turns them back."""
    bits = x.view(_SAME_WIDTH[x.dtype])
    return bits.bitwise_xor_((bits >> (8 * x.itemsize - 1)).bitwise_and_(torch.iinfo(bits.dtype).max))
