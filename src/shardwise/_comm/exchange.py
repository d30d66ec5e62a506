"""The one uneven exchange, run: blocks of a piece go to peers, and blocks from peers make the new piece.

Small pieces are packed into one `all_to_all_single`, because each message costs a fixed time. Large ones
travel as contiguous runs straight from the input into the output, because there the temporaries are the cost.
"""

import math
import pickle
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.buffers import as_bytes, in_huge_pages
from shardwise._comm.groups import Communicator, communicator_of
from shardwise._comm.observers import OBSERVERS, Collective, call_backend, doing, tell
from shardwise._comm.packing import packing_for
from shardwise._comm.refusal import lost_rank
from shardwise._comm.transfer import PairwiseTransfer, ShortTransfer, Transfer, finished
from shardwise._sharding import MeshInfo, Shape
from shardwise._sharding.route import Block, Route, offset_of

PACKED_BYTES = 1 << 19
"""Pieces up to this size are packed."""
RUN_BYTES = 1 << 17
"""The shortest run that is worth a message of its own."""
DEVICE_RUNS = 128
"""So many times longer on a GPU, which stages 16 MiB in about the time that Python takes to post a message."""

_TAG = 0x5357
_NATIVE = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8}

Label = tuple[str, str]
"""The `kind` and `what` of a `Collective`."""
UNNAMED = "exchange", ""


def start_exchange(
    x: Tensor, route: Route, mesh: MeshInfo, shape: Shape, snapshot: bool, label: Label = UNNAMED
) -> Transfer:
    """Start moving `x`. The result has `shape`, and is new. With `snapshot`, `x` may be overwritten at once."""
    if not route.axes:
        result = x.new_empty(shape)
        _copy(route.kept, x.reshape(route.source_shape), result.view(route.target_shape))
        return finished(result)
    comm = communicator_of(mesh, route.axes, x.device)
    # Both tests read only what all ranks know, so all choose alike.
    if route.largest * x.itemsize <= PACKED_BYTES or not comm.pairwise:
        return _packed(x, route, comm, shape, snapshot, label)
    connect(comm, x)
    if OBSERVERS:
        sent, got = (
            {rank: sum(math.prod(block.size) for block in blocks) for rank, blocks in side.items()}
            for side in (route.sent, route.received)
        )
        report_post(comm, x, sent, got, label)
    return _pairwise(x.reshape(route.source_shape), route, comm, shape, snapshot)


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


def report_post(
    comm: Communicator, x: Tensor, sent: dict[int, int], got: dict[int, int], label: Label = UNNAMED
) -> None:
    """Tell the observers of a `post`, given the elements of `x` for and from each world rank."""
    _tell(label, comm, x, x.itemsize, [sent.get(r, 0) for r in comm.ranks], [got.get(r, 0) for r in comm.ranks])


def _tell(label: Label, comm: Communicator, x: Tensor, unit: int, sent: list[int], got: list[int]) -> None:
    sent, got = [n * unit for n in sent], [n * unit for n in got]
    what = f"{label[1]} {x.dtype}".replace("torch.", "").strip()
    tell(Collective(label[0], what, comm.ranks, sum(sent) - sent[comm.rank], sent, got))


def _box(x: Tensor, corner: Shape, size: Shape) -> Tensor:
    stride = x.stride()
    return x.as_strided(size, stride, x.storage_offset() + offset_of(corner, stride))


def _copy(blocks: list[Block], source: Tensor, target: Tensor) -> None:
    for block in blocks:
        _box(target, block.target, block.size).copy_(_box(source, block.source, block.size))


def _packed(x: Tensor, route: Route, comm: Communicator, shape: Shape, snapshot: bool, label: Label) -> Transfer:
    pack, unpack, counts_sent, counts_got, rows, width = packing_for(route, comm.ranks, x.device)
    sent, got = x.reshape(-1, width), x.new_empty(rows, width)
    if pack:
        sent = pack(sent.contiguous())
    elif snapshot or not sent.is_contiguous():
        sent = sent.clone(memory_format=torch.contiguous_format)
    work = all_to_all(got, sent, counts_got, counts_sent, comm, label)
    kind = ShortTransfer if x.is_cpu else Transfer
    return kind([work], lambda: (unpack(got) if unpack else got).view(shape), comm.on_stream)


def _pairwise(x: Tensor, route: Route, comm: Communicator, shape: Shape, snapshot: bool) -> Transfer:
    incoming = [(peer, block) for peer, blocks in route.received.items() for block in blocks]
    direct = all(_in_runs(block, x) or _fills(block, route.target_shape) for _, block in incoming)
    # If blocks must be staged, the result is made only once the outgoing ones are freed, to bound the peak.
    result = _large(x, shape) if direct else None
    if result is None:
        landing = [_large(x, block.size) for _, block in incoming]
    else:
        landing = [_box(result.view(route.target_shape), block.target, block.size) for _, block in incoming]

    calls: list[tuple[Any, Tensor, int]] = [
        (dist.irecv, run, peer)
        for (peer, block), box in zip(incoming, landing, strict=True)
        for run in _runs(box, block)
    ]
    leaving: dict[tuple[Shape, Shape], Tensor] = {}  # a gather sends one block to every peer
    for peer, blocks in route.sent.items():
        for block in blocks:
            box = leaving.get((block.source, block.size))
            if box is None:
                box = _box(x, block.source, block.size)
                if snapshot or not all(run.is_contiguous() for run in _runs(box, block)):
                    box = box.clone(memory_format=torch.contiguous_format)
                leaving[block.source, block.size] = box
            calls += [(dist.isend, run, peer) for run in _runs(box, block)]
    works = post(calls, comm)

    if result is not None:
        _copy(route.kept, x, result.view(route.target_shape))

        def release() -> Tensor:
            leaving.clear()
            return result

        return PairwiseTransfer(works, release, comm, x.device)
    kept = [_box(x, block.source, block.size) for block in route.kept]
    boxes = [*(box.clone() if snapshot else box for box in kept), *landing]
    blocks, like = [*route.kept, *(block for _, block in incoming)], x.new_empty(0)

    def join_blocks() -> Tensor:
        leaving.clear()
        joined = _large(like, shape)
        for block in reversed(blocks):
            _box(joined.view(route.target_shape), block.target, block.size).copy_(boxes.pop())
        return joined

    return PairwiseTransfer(works, join_blocks, comm, x.device)


def _large(like: Tensor, shape: Shape) -> Tensor:
    return in_huge_pages(like.new_empty(shape))


def _in_runs(block: Block, like: Tensor) -> bool:
    return math.prod(block.size[-block.run :]) * like.itemsize >= RUN_BYTES * (1 if like.is_cpu else DEVICE_RUNS)


def _fills(block: Block, shape: Shape) -> bool:
    """Whether the block is one contiguous run in a piece of this shape."""
    first = next((dim for dim, n in enumerate(block.size) if n > 1), len(shape))
    return block.size[first + 1 :] == shape[first + 1 :]


def _runs(box: Tensor, block: Block) -> list[Tensor]:
    """The messages that carry a block. Sender and receiver cut it alike."""
    if not _in_runs(block, box):
        return [box]
    return [box[index] for index in product(*map(range, block.size[: -block.run]))]


def post(calls: list[tuple[Any, Tensor, int]], comm: Communicator) -> list[Any]:
    """One batch, so that NCCL cannot deadlock. It has no tags: messages between two ranks pair up in order."""
    batch = [dist.P2POp(call, as_bytes(run), peer, comm.group, _TAG) for call, run, peer in calls]
    try:
        return call_backend(dist.batch_isend_irecv, batch) if batch else []
    except RuntimeError as error:
        raise lost_rank(error) from error
