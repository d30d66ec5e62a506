"""An exchange of rows in which each rank knows only its own counts."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.collective_op import CollectiveOp, deliver, record
from shardwise._comm.exchange import PACKED_BYTES, UNNAMED, Label, all_to_all
from shardwise._comm.groups import communicator_of
from shardwise._comm.objects import device_for_counts
from shardwise._comm.transfer import ShortTransfer, Transfer, finished
from shardwise._compat.dispatcher import is_traced
from shardwise._sharding import MeshInfo


def as_rows(x: Tensor) -> Tensor:
    """A scalar travels as one row."""
    return x.unsqueeze(0) if isinstance(x, Tensor) and not x.ndim else x


def send_rows(
    x: Tensor,
    mesh: MeshInfo,
    axes: tuple[int, ...],
    sent: Sequence[int],
    got: Sequence[int],
    wait: bool = True,
    label: Label = UNNAMED,
) -> Tensor:
    """Send the next `sent[i]` rows of `x` to the i-th rank along `axes`, and join the `got[i]` from each."""
    shape, numbers = (sum(got), *x.shape[1:]) if x.ndim else (), [*sent, *got]
    start = partial(start_rows, mesh, axes, label=label)
    if is_traced(x):
        return record(f"rows {mesh.key} {axes}", CollectiveOp(start), x, numbers, shape)
    return deliver(start(waited(x), numbers, snapshot=not wait), x, shape, wait)


def swap_counts(like: Tensor, mesh: MeshInfo, axes: tuple[int, ...], counts: Sequence[int]) -> Tensor:
    """Tell the i-th rank along `axes` the number `counts[i]`. Returns what each told us, on the CPU."""

    def start(like: Tensor, counts: list[int]) -> Transfer:
        mine = torch.tensor(counts, device=device_for_counts(mesh, like.device))
        return finished(start_rows(mesh, axes, mine, [1] * (2 * len(counts))).wait().cpu())

    if is_traced(like):
        return record(
            f"counts {mesh.key} {axes}", CollectiveOp(start, integers=True), like.detach(), counts, [len(counts)]
        )
    return start(like, list(counts)).wait()


def start_rows(
    mesh: MeshInfo, axes: tuple[int, ...], x: Tensor, numbers: list[int], snapshot: bool = False, label: Label = UNNAMED
) -> Transfer:
    if not x.ndim:
        return start_rows(mesh, axes, as_rows(x), numbers, snapshot, label).then(lambda rows: rows[0].clone())
    comm = communicator_of(mesh, axes, x.device)
    count, width = len(comm.ranks), math.prod(x.shape[1:])
    sent, got = numbers[:count], numbers[count:]
    order = _group_order(mesh, axes, tuple(comm.ranks))
    in_order = order == sorted(order)
    if not in_order:
        parts = x.split(sent)
        x = torch.cat([parts[i] for i in order])
    elif snapshot:
        x = x.clone(memory_format=torch.contiguous_format)
    x = without_lazy_signs(x).contiguous()
    result = x.new_empty(sum(got), *x.shape[1:])
    counts_got, counts_sent = ([rows[i] * width for i in order] for rows in (got, sent))
    work = all_to_all(result.view(-1), x.view(-1), counts_got, counts_sent, comm, label)

    def finish(leaving: Tensor = x) -> Tensor:
        # The backend holds on to what leaves. So does this, for `shardwise.plan` to see.
        if in_order:
            return result
        parts = dict(zip(order, result.split([got[i] for i in order]), strict=True))
        return torch.cat([parts[i] for i in range(count)])

    return (ShortTransfer if x.is_cpu and x.nbytes <= PACKED_BYTES else Transfer)([work], finish, comm.on_stream)


@lru_cache(maxsize=256)
def _group_order(mesh: MeshInfo, axes: tuple[int, ...], ranks: tuple[int, ...]) -> list[int]:
    """The backend wants the rows in its group's order, which need not be the mesh's."""
    position = {mesh.rank_at(at): i for i, at in enumerate(mesh.along(axes))}
    return [position[rank] for rank in ranks]
