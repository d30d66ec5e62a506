"""An all-to-all of rows in which each rank knows only its own counts."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise._comm.async_tensor import waited
from shardwise._comm.backend import UNNAMED
from shardwise._comm.call_log import Label
from shardwise._comm.exchange import Exchange
from shardwise._comm.groups import device_for_counts
from shardwise._comm.transfer import Transfer, finished
from shardwise._graph.collective_op import CollectiveOp, record_collective, result_of_transfer
from shardwise._layout import MeshInfo
from shardwise._torch.tracing import is_traced


def as_rows(x: Tensor) -> Tensor:
    """Return `x`, or one row if it is a scalar."""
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
        return record_collective("rows", CollectiveOp(start), x, numbers, shape)
    return result_of_transfer(start(waited(x), numbers, snapshot=not wait), x, shape, wait)


def swap_counts(like: Tensor, mesh: MeshInfo, axes: tuple[int, ...], counts: Sequence[int]) -> Tensor:
    """Tell the i-th rank along `axes` the number `counts[i]`. Returns what each told us, on the CPU."""
    start = partial(_start_counts, mesh, axes)
    if is_traced(like):
        return record_collective("counts", CollectiveOp(start, integers=True), like.detach(), counts, [len(counts)])
    return start(like, list(counts)).wait()


def _start_counts(mesh: MeshInfo, axes: tuple[int, ...], like: Tensor, counts: list[int]) -> Transfer:
    mine = torch.tensor(counts, device=device_for_counts(mesh, like.device))
    return finished(start_rows(mesh, axes, mine, [1] * (2 * len(counts))).wait().cpu())


def start_rows(
    mesh: MeshInfo, axes: tuple[int, ...], x: Tensor, numbers: list[int], snapshot: bool = False, label: Label = UNNAMED
) -> Transfer:
    """Start the exchange of `send_rows`. `numbers` has the rows to send to each rank, and then those to receive."""
    if not x.ndim:
        return start_rows(mesh, axes, as_rows(x), numbers, snapshot, label).then(lambda rows: rows[0].clone())
    count, width = mesh.count(axes), math.prod(x.shape[1:])
    sent, got = ({i: n * width for i, n in enumerate(side)} for side in (numbers[:count], numbers[count:]))
    shape = (sum(numbers[count:]), *x.shape[1:])
    return Exchange(mesh, axes, sent, got).start(x.reshape(-1), label, snapshot).then(lambda flat: flat.view(shape))
