"""The calls of the backend that move data. Each tells the observers first."""

import math
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.buffers import as_bytes
from shardwise._comm.groups import Communicator
from shardwise._comm.observers import OBSERVERS, Collective, call_backend, doing, tell
from shardwise._comm.refusal import lost_rank
from shardwise._comm.transfer import Transfer

_TAG = 0x5357
_NATIVE = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8}

Label = tuple[str, str]
"""The `kind` and `what` of a `Collective`."""
UNNAMED = "exchange", ""


def all_to_all(
    got: Tensor, sent: Tensor, counts_got: list[int], counts_sent: list[int], comm: Communicator, label: Label = UNNAMED
) -> Any:
    """Start an `all_to_all_single` of the rows of contiguous tensors of any dtype."""
    if OBSERVERS:
        _tell(label, comm, sent, math.prod(sent.shape[1:]) * sent.itemsize, counts_sent, counts_got)
    if sent.dtype not in _NATIVE:
        width = math.prod(sent.shape[1:]) * sent.itemsize
        counts_got, counts_sent = ([n * width for n in c] for c in (counts_got, counts_sent))
        got, sent = as_bytes(got), as_bytes(sent)
    return call_backend(comm.group.alltoall_base, got, sent, counts_got, counts_sent)


def gather_objects(value: Any, comm: Communicator) -> list[Any]:
    """Every rank's small Python `value`, in the group's order."""
    if OBSERVERS:
        tell(Collective("objects", "", comm.ranks, len(pickle.dumps(value)) * (len(comm.ranks) - 1)))
    values: list[Any] = [None] * len(comm.ranks)
    group = comm.group
    try:
        with doing("objects"):
            call_backend(dist.all_gather_object, values, value, group)
    except RuntimeError as error:
        raise lost_rank(error) from error
    return values


def broadcast_in_place(x: Tensor, root: int, comm: Communicator) -> None:
    """Give the contiguous `x` the values that it has on the world rank `root`."""
    if OBSERVERS:
        sent = x.nbytes * (len(comm.ranks) - 1) if comm.ranks[comm.rank] == root else 0
        tell(Collective("broadcast", f"{x.numel()} {x.dtype}".replace("torch.", ""), comm.ranks, sent))
    options = dist.BroadcastOptions()
    options.rootRank = comm.ranks.index(root)
    Transfer([call_backend(comm.group.broadcast, [as_bytes(x)], options)], lambda: x).wait()


def connect(comm: Communicator, like: Tensor) -> None:
    """Call before `post`. NCCL needs all ranks in a group's first call, and an idle rank posts nothing."""
    if not comm.connected:
        if OBSERVERS:
            tell(Collective("connect", "", comm.ranks, 4))
        Transfer([call_backend(comm.group.allreduce, [like.new_zeros(1, dtype=torch.int32)])], lambda: like).wait()
        comm.connected = True


def post(calls: list[tuple[Any, Tensor, int]], comm: Communicator) -> list[Any]:
    """One batch, so that NCCL cannot deadlock. It has no tags: messages between two ranks pair up in order."""
    batch = [dist.P2POp(call, as_bytes(run), peer, comm.group, _TAG) for call, run, peer in calls]
    try:
        return call_backend(dist.batch_isend_irecv, batch) if batch else []
    except RuntimeError as error:
        raise lost_rank(error) from error


def report_post(
    comm: Communicator, x: Tensor, sent: dict[int, int], got: dict[int, int], label: Label = UNNAMED
) -> None:
    """Tell the observers of a `post`, given the elements of `x` for and from each world rank."""
    _tell(label, comm, x, x.itemsize, [sent.get(r, 0) for r in comm.ranks], [got.get(r, 0) for r in comm.ranks])


def _tell(label: Label, comm: Communicator, x: Tensor, unit: int, sent: list[int], got: list[int]) -> None:
    sent, got = [n * unit for n in sent], [n * unit for n in got]
    what = f"{label[1]} {x.dtype}".replace("torch.", "").strip()
    tell(Collective(label[0], what, comm.ranks, sum(sent) - sent[comm.rank], sent, got))
