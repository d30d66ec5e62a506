"""All calls of torch.distributed that move data. Each is told to the observers and entered in the call log first.

Gloo ends the process if a message is longer than its receiver expects, so on gloo calls that differ must never pair up.
Its sends and receives are therefore tagged with the log's hash and their length, and an all-to-all is made of those.
Its other collectives take no tag, so before them the ranks compare their logs through the store.
"""

import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.buffers import as_bytes
from shardwise._comm.call_log import Label, LogEntry, Sizes, describe_tensor
from shardwise._comm.groups import Communicator, communicator_of, transport_device
from shardwise._comm.in_flight import Messages
from shardwise._comm.observers import OBSERVERS, Collective, activity, call_backend, notify_collective
from shardwise._comm.threads import waits_for_peers
from shardwise._comm.transfer import Transfer
from shardwise._comm.watchdog import lost_rank
from shardwise._layout import MeshInfo
from shardwise._torch.distributed import timeout_in

T = TypeVar("T")

_NATIVE = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8}
"""Every backend sends these dtypes. Tensors of any other travel as bytes."""

UNNAMED = "exchange", ""
"""The label of an exchange whose caller gives none."""


def all_to_all(
    got: Tensor, sent: Tensor, counts_got: list[int], counts_sent: list[int], comm: Communicator, label: Label = UNNAMED
) -> Any:
    """Start an `all_to_all_single` of the rows of contiguous tensors of any dtype, and return its handle."""
    if OBSERVERS:
        unit = math.prod(sent.shape[1:]) * sent.itemsize
        _notify_exchange(label, comm, sent, [n * unit for n in counts_sent], [n * unit for n in counts_got])
    if comm.has_tags:
        return call_backend(all_to_all_by_tags, got, sent, counts_got, counts_sent, comm, label)
    _begin(comm, label, sent.dtype)
    if sent.dtype not in _NATIVE:
        width = math.prod(sent.shape[1:]) * sent.itemsize
        counts_got, counts_sent = ([n * width for n in c] for c in (counts_got, counts_sent))
        got, sent = as_bytes(got), as_bytes(sent)
    return call_backend(comm.group.alltoall_base, got, sent, counts_got, counts_sent)


def all_to_all_by_tags(
    got: Tensor, sent: Tensor, counts_got: list[int], counts_sent: list[int], comm: Communicator, label: Label
) -> Messages:
    """Start an all-to-all on gloo, as one tagged message to each peer that gets any rows."""
    arriving, leaving = (
        _rows_by_peer(got, counts_got),
        _rows_by_peer(sent.detach() if sent.requires_grad else sent, counts_sent),
    )
    own, kept, ranks = arriving.pop(comm.rank, None), leaving.pop(comm.rank, None), comm.ranks
    sizes = {ranks[i]: x.nbytes for i, x in leaving.items()}, {ranks[i]: x.nbytes for i, x in arriving.items()}
    entry, group = comm.log.add(label, sent.dtype, sizes), comm.group
    try:
        works = [group.recv([x], peer, _tag(entry, x)) for peer, x in arriving.items()]
        works += [group.send([x], peer, _tag(entry, x)) for peer, x in leaving.items()]
    except RuntimeError as error:
        raise lost_rank(error) from error
    messages = Messages(works, timeout_in(comm.source_options))
    if own is not None and kept is not None:
        own.copy_(kept)
    return messages


def _rows_by_peer(x: Tensor, counts: list[int]) -> dict[int, Tensor]:
    """Split `x` into the rows of each position in the group, and leave out the positions that have none."""
    if not x.numel():
        return {}
    if (most := max(counts)) == x.shape[0]:
        return {counts.index(most): x}
    return {i: part for i, part in enumerate(x.split_with_sizes(counts)) if counts[i]}


def _tag(entry: LogEntry, message: Tensor) -> int:
    """Return a tag that is equal on two ranks only if they have made the same calls and expect the same length."""
    return (entry.hash + message.nbytes * 0x9E3779B1) & 0x7FFFFFFF


def _begin(comm: Communicator, label: Label, dtype: torch.dtype | None = None, text: str = "", at: str = "") -> None:
    """Enter a collective that has no tag in the log. On gloo, raise if a peer has begun another in its place."""
    entry = comm.log.add(label, dtype, None, text, at)
    if comm.watchdog and comm.backend == "gloo":
        comm.watchdog.compare_with_first(f"collectives/{comm.log.name}", entry)


def all_reduce(x: Tensor, op: Any, comm: Communicator, label: Label, dtype: torch.dtype | None) -> Any:
    """Start the backend's all-reduce of `x` in place. `dtype` is that of the values before they were widened."""
    if OBSERVERS:
        notify_collective(Collective(label[0], describe_tensor(label, dtype), comm, x.nbytes))
    _begin(comm, label, dtype)
    options = dist.AllreduceOptions()
    options.reduceOp = op
    return call_backend(comm.group.allreduce, [x], options)


def all_gather_object(mesh: MeshInfo, value: T) -> list[T]:
    """Return every rank's small Python `value`, in the mesh's order."""
    comm = communicator_of(mesh, mesh.axes, transport_device(mesh, torch.device("cpu")))
    values = gather_objects(value, comm)
    by_rank = dict(zip(comm.ranks, values, strict=True))
    return [by_rank[rank] for rank in mesh.ranks]


def gather_objects(value: Any, comm: Communicator) -> list[Any]:
    """Return every rank's small Python `value`, in the order of `comm.ranks`."""
    if OBSERVERS:
        notify_collective(Collective("objects", "", comm, len(pickle.dumps(value)) * (len(comm.ranks) - 1)))
    return gather_unobserved(value, comm, ("objects", ""))


@waits_for_peers
def gather_unobserved(value: Any, comm: Communicator, label: Label, text: str = "", at: str = "") -> list[Any]:
    """Run `gather_objects` without telling the observers, for their own use. `text` and `at` go into the log."""
    _begin(comm, label, None, text, at)
    values: list[Any] = [None] * len(comm.ranks)
    group = comm.group
    try:
        with activity("objects"):
            call_backend(dist.all_gather_object, values, value, group)
    except RuntimeError as error:
        raise lost_rank(error) from error
    return values


def broadcast_in_place(x: Tensor, root: int, comm: Communicator) -> None:
    """Give the contiguous `x` the values that it has on the world rank `root`."""
    label = "broadcast", str(x.numel())
    if OBSERVERS:
        sent = x.nbytes * (len(comm.ranks) - 1) if comm.ranks[comm.rank] == root else 0
        notify_collective(Collective("broadcast", describe_tensor(label, x.dtype), comm, sent))
    _begin(comm, label, x.dtype)
    options = dist.BroadcastOptions()
    options.rootRank = comm.ranks.index(root)
    Transfer([call_backend(comm.group.broadcast, [as_bytes(x)], options)], lambda: x).wait()


def announce_post(
    comm: Communicator, x: Tensor, sent: Mapping[int, int], got: Mapping[int, int], label: Label
) -> LogEntry:
    """Log a batch of sends and receives before its buffers are made, and return the entry to pass to `post`.

    `sent` and `got` give the number of elements for and from each world rank. `x` gives their dtype and device.
    """
    # NCCL needs all ranks in a group's first call, and an idle rank posts nothing.
    if not comm.connected:
        work = all_reduce(x.new_zeros(1, dtype=torch.int32), dist.ReduceOp.SUM, comm, ("connect", ""), None)
        Transfer([work], lambda: x).wait()
        comm.connected = True
    unit = x.itemsize
    sizes: Sizes = {r: n * unit for r, n in sent.items()}, {r: n * unit for r, n in got.items()}
    if OBSERVERS:
        _notify_exchange(label, comm, x, *([side.get(r, 0) for r in comm.ranks] for side in sizes))
    return comm.log.add(label, x.dtype, sizes)


def post(
    calls: list[tuple[Any, Tensor, int]], comm: Communicator, entry: LogEntry, finish: Callable[[], Tensor]
) -> Transfer:
    """Start `calls`, each of which is `dist.isend` or `dist.irecv`, a contiguous tensor and a world rank.

    They go as one batch, so that NCCL cannot deadlock. NCCL ignores the tags: its messages between two ranks pair up in
    order.
    """
    batch = [dist.P2POp(call, as_bytes(run), peer, comm.group, _tag(entry, run)) for call, run, peer in calls]
    try:
        works = call_backend(dist.batch_isend_irecv, batch) if batch else []
    except RuntimeError as error:
        raise lost_rank(error) from error
    return Transfer(
        [Messages(works, timeout_in(comm.source_options))] if comm.has_tags else works, finish, comm.on_stream
    )


def _notify_exchange(label: Label, comm: Communicator, x: Tensor, sent: list[int], got: list[int]) -> None:
    notify_collective(
        Collective(label[0], describe_tensor(label, x.dtype), comm, sum(sent) - sent[comm.rank], sent, got)
    )
