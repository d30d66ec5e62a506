"""This module runs a schedule, forward and backward, and merges the results of ranks that have split the keys.

Each stage's traffic starts before the previous stage's work, so that the two overlap.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise._collectives.move import move
from shardwise._collectives.send_plan import SendPlan, side_by_side, zero_rows
from shardwise._comm.exchange import one_row_to_each
from shardwise._comm.transfer import Transfer
from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._ops.attention.places import length_of
from shardwise._ops.attention.schedule import QueryRun, Schedule, Stage
from shardwise._ops.attention.tiles import Scores, SoftmaxState, TileContext, finite
from shardwise._ops.pieces import accumulation_dtype

_IN_FLIGHT = 2
"""A rank holds or waits for the keys of this many stages at a time."""


def forward_pass(context: TileContext, q: Tensor, k: Tensor, v: Tensor) -> SoftmaxState:
    """Attend with this rank's queries to all the keys of its ring group.

    Offloaded queries arrive during the first stage, and their results go back to their owners during the last.
    """
    schedule, wide = context.masking.schedule, accumulation_dtype(q.dtype)
    offload, returning = schedule.offload, None
    incoming = offload and offload.start(q, "balance")
    state = _nothing_seen(
        q.new_zeros(*q.shape[:-1], v.shape[-1], dtype=wide), *q.new_zeros(2, *q.shape[:-1], 1, dtype=wide)
    )
    sides, work = [(q, state)], dict[int, tuple[Scores, SoftmaxState]]()
    if offload:
        for_owners = zero_rows(q, _rows_in(offload), v.shape[-1] + 2, wide)
    for number, (stage, keys) in enumerate(_with_keys(schedule, k, v)):
        if offload and incoming and number == 1:
            sides.append((incoming.wait(), _nothing_seen(*for_owners.split([v.shape[-1], 1, 1], -1))))
        if offload and stage is schedule.stages[-1]:
            returning = offload.start_back(for_owners, "balance")
        for key_run in stage.key_runs:
            run = [x[..., key_run.rows, :] for x in keys]
            for i, tile in key_run.tiles:
                if i not in work:
                    part = schedule.queries[i]
                    rows, seen = sides[part.remote]
                    work[i] = _scores(context, part, rows), SoftmaxState(*(x[..., part.rows, :] for x in seen))
                work[i][0].attend(work[i][1], tile, key_run.place, *run)
    if offload and returning:
        for place, found in offload.returned(returning.wait()):
            for target, x in zip(state, found.split([v.shape[-1], 1, 1], -1), strict=True):
                target[..., place, :] = x
    return state


def backward_pass(
    context: TileContext, q: Tensor, k: Tensor, v: Tensor, given: Sequence[Tensor], trainable: dict[int, Tensor]
) -> Sequence[Tensor]:
    """Return the gradients of q, k and v in the accumulation dtype. `Scores.gradients` explains the last two arguments.

    The gradients of each stage's keys and values go back to their owners while the next stage runs.
    """
    schedule, wide, widths = context.masking.schedule, accumulation_dtype(q.dtype), [k.shape[-1], v.shape[-1]]
    offload, returning = schedule.offload, None
    incoming = offload and [offload.start(side_by_side(*part), "balance") for part in ([q, *given[:2]], given[2:])]
    q_grad, own_grads = torch.zeros_like(q, dtype=wide), [torch.zeros_like(x, dtype=wide) for x in (k, v)]
    sides, work = [[q, q_grad, *given]], dict[int, tuple[Scores, list[Tensor]]]()
    if offload:
        for_owners = zero_rows(q, _rows_in(offload), q.shape[-1], wide)
    returning_grads: tuple[SendPlan, Transfer] | None = None
    for number, (stage, keys) in enumerate(_with_keys(schedule, k, v)):
        if incoming and number == 1:
            rows, *results = incoming[0].wait().split([q.shape[-1], *widths[1:] * 2], -1)
            sides.append([rows, for_owners, *results, *incoming[1].wait().split(1, -1)])
        if offload and stage is schedule.stages[-1]:
            returning = offload.start_back(for_owners, "balance")
        kv_grads = zero_rows(k, _rows_in(stage.fetch), sum(widths), wide) if stage.fetch else None
        for key_run in stage.key_runs:
            run = [
                x[..., key_run.rows, :]
                for x in (*keys, *(own_grads if kv_grads is None else kv_grads.split(widths, -1)))
            ]
            for i, tile in key_run.tiles:
                if i not in work:
                    part = schedule.queries[i]
                    rows, *others = sides[part.remote]
                    work[i] = _scores(context, part, rows), [x[..., part.rows, :] for x in others]
                scores, (rows_grad, *rest) = work[i]
                scores.gradients(rest, tile, key_run.place, run[0], run[1], [rows_grad, *run[2:]], trainable)
        if stage.fetch and kv_grads is not None:
            if returning_grads:
                _add_returned(own_grads, *returning_grads)
            returning_grads = stage.fetch, stage.fetch.start_back(kv_grads, "ring")
    if returning_grads:
        _add_returned(own_grads, *returning_grads)
    if offload and returning:
        _add_returned([q_grad], offload, returning)
    return q_grad, *own_grads


def _with_keys(schedule: Schedule, k: Tensor, v: Tensor) -> Iterator[tuple[Stage, Sequence[Tensor]]]:
    """Yield each stage with its keys and values, prefetching those of the next."""
    waiting, coming = deque(stage.fetch for stage in schedule.stages if stage.fetch), deque[Transfer]()
    both = side_by_side(k, v) if waiting else k
    for stage in schedule.stages:
        while waiting and len(coming) < _IN_FLIGHT:
            coming.append(waiting.popleft().start(both, "ring"))
        yield stage, coming.popleft().wait().split([k.shape[-1], v.shape[-1]], -1) if stage.fetch else (k, v)


def _scores(context: TileContext, part: QueryRun, q: Tensor) -> Scores:
    mask = context.masking.masks[part.remote] if context.masking.masks else None
    if mask is not None and mask.shape[-2] > 1:
        mask = mask[..., part.rows, :]
    return Scores(context, part.place, q[..., part.rows, :], mask)


def _nothing_seen(values: Tensor, row_max: Tensor, row_sum: Tensor) -> SoftmaxState:
    """Turn three tensors of zeros into the state of rows that have seen no key yet."""
    return SoftmaxState(values, row_max.fill_(-torch.inf), row_sum)


def _rows_in(send_plan: SendPlan) -> int:
    return sum(length_of(rows) for _, rows in send_plan.got)


def _add_returned(totals: Sequence[Tensor], send_plan: SendPlan, transfer: Transfer) -> None:
    """Wait for gradients that peers have computed for this rank's rows, and add them to `totals`."""
    for place, kv_grads in send_plan.returned(transfer.wait()):
        for total, tile_grad in zip(totals, kv_grads.split([x.shape[-1] for x in totals], -1), strict=True):
            total[..., place, :] += tile_grad


MERGED_BYTES = 1 << 22
"""If all ranks' results together take no more bytes, one collective shares them. Others take two all-reduces."""


def fits_one_message(shape: Shape, dtype: torch.dtype, ranks: int) -> bool:
    """Tell whether one collective merges the results. `shape` is the whole result's, so that all ranks agree."""
    return math.prod(shape) * dtype.itemsize * ranks <= MERGED_BYTES


def stack_from_ranks(x: Tensor, mesh: MeshInfo, axes: tuple[int, ...]) -> Tensor:
    """Return the `x` of each rank along `axes`, stacked in the same order on all."""
    ranks = mesh.count(axes)
    if ranks == 1:
        return x.unsqueeze(0)
    return one_row_to_each(mesh, axes).start(x.expand(ranks, *x.shape), ("merge", str(tuple(x.shape)))).wait()


def merge_across_ranks(state: SoftmaxState, rows: Shape, partial: Layout) -> SoftmaxState:
    """Merge the states of ranks that have attended with the same queries to different keys.

    `rows` is the whole result's shape without its last dim.
    """
    mesh, axes, width = partial.mesh, tuple(axis for axis, _ in partial.partials), state.values.shape[-1]
    if fits_one_message((*rows, width), state.values.dtype, mesh.count(axes)):
        own = torch.cat([state.values, state.row_sum, state.row_max], -1)
        both, row_maxes = stack_from_ranks(own, mesh, axes).split_with_sizes([width + 1, 1], -1)
        row_max = row_maxes.amax(0)
        both = (both * (row_maxes - finite(row_max)).exp_()).sum(0)
    else:
        max_layout = partial._replace(partials=tuple((axis, "max") for axis in axes))
        state.rescale(row_max := move(state.row_max, (*rows, 1), max_layout, partial.reduced))
        both = move(torch.cat([state.values, state.row_sum], -1), (*rows, width + 1), partial, partial.reduced)
    return SoftmaxState(both[..., :-1], row_max, both[..., -1:])
