"""The forward and the backward pass of a schedule. Each stage's traffic starts before the work of the one before."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise._collectives.send_plan import SendPlan, side_by_side, zero_rows
from shardwise._comm.transfer import Transfer
from shardwise._ops.attention.team import Queries, Schedule, Stage
from shardwise._ops.attention.tiles import Scores, Setup, Softmax
from shardwise._ops.pieces import accumulator
from shardwise._ops.ring import length_of

_IN_FLIGHT = 2
"""The stages whose keys a rank holds or waits for."""


def attend(setup: Setup, q: Tensor, k: Tensor, v: Tensor) -> Softmax:
    """This rank's queries to all the keys of its team."""
    schedule, wide = setup.masking.schedule, accumulator(q.dtype)
    loan, returning = schedule.loan, None
    lent = loan and loan.start(q, "balance")
    state = _nothing_seen(
        q.new_zeros(*q.shape[:-1], v.shape[-1], dtype=wide), *q.new_zeros(2, *q.shape[:-1], 1, dtype=wide)
    )
    sides, work = [(q, state)], dict[int, tuple[Scores, Softmax]]()
    if loan:
        for_owners = zero_rows(q, _rows_in(loan), v.shape[-1] + 2, wide)
    for number, (stage, keys) in enumerate(_with_keys(schedule, k, v)):
        if loan and lent and number == 1:
            sides.append((lent.wait(), _nothing_seen(*for_owners.split([v.shape[-1], 1, 1], -1))))
        if loan and stage is schedule.stages[-1]:
            returning = loan.start_back(for_owners, "balance")
        for visit in stage.visits:
            run = [x[..., visit.rows, :] for x in keys]
            for i, tile in visit.tiles:
                if i not in work:
                    part = schedule.queries[i]
                    rows, seen = sides[part.borrowed]
                    work[i] = _scores(setup, part, rows), Softmax(*(x[..., part.rows, :] for x in seen))
                work[i][0].attend(work[i][1], tile, visit.place, *run)
    if loan and returning:
        for place, found in loan.returned(returning.wait()):
            for target, x in zip(state, found.split([v.shape[-1], 1, 1], -1), strict=True):
                target[..., place, :] = x
    return state


def gradients(
    setup: Setup, q: Tensor, k: Tensor, v: Tensor, given: Sequence[Tensor], learned: dict[int, Tensor]
) -> Sequence[Tensor]:
    """Those of q, k and v, in the wide dtype. See `Scores.gradients` for the last two arguments."""
    schedule, wide, widths = setup.masking.schedule, accumulator(q.dtype), [k.shape[-1], v.shape[-1]]
    loan, returning = schedule.loan, None
    lent = loan and [loan.start(side_by_side(*part), "balance") for part in ([q, *given[:2]], given[2:])]
    q_grad, own_grads = torch.zeros_like(q, dtype=wide), [torch.zeros_like(x, dtype=wide) for x in (k, v)]
    sides, work = [[q, q_grad, *given]], dict[int, tuple[Scores, list[Tensor]]]()
    if loan:
        for_owners = zero_rows(q, _rows_in(loan), q.shape[-1], wide)
    coming_back: tuple[SendPlan, Transfer] | None = None
    for number, (stage, keys) in enumerate(_with_keys(schedule, k, v)):
        if lent and number == 1:
            rows, *results = lent[0].wait().split([q.shape[-1], *widths[1:] * 2], -1)
            sides.append([rows, for_owners, *results, *lent[1].wait().split(1, -1)])
        if loan and stage is schedule.stages[-1]:
            returning = loan.start_back(for_owners, "balance")
        terms = zero_rows(k, _rows_in(stage.fetch), sum(widths), wide) if stage.fetch else None
        for visit in stage.visits:
            run = [x[..., visit.rows, :] for x in (*keys, *(own_grads if terms is None else terms.split(widths, -1)))]
            for i, tile in visit.tiles:
                if i not in work:
                    part = schedule.queries[i]
                    rows, *others = sides[part.borrowed]
                    work[i] = _scores(setup, part, rows), [x[..., part.rows, :] for x in others]
                scores, (rows_grad, *rest) = work[i]
                scores.gradients(rest, tile, visit.place, run[0], run[1], [rows_grad, *run[2:]], learned)
        if stage.fetch and terms is not None:
            if coming_back:
                _add_returned(own_grads, *coming_back)
            coming_back = stage.fetch, stage.fetch.start_back(terms, "ring")
    if coming_back:
        _add_returned(own_grads, *coming_back)
    if loan and returning:
        _add_returned([q_grad], loan, returning)
    return q_grad, *own_grads


def _with_keys(schedule: Schedule, k: Tensor, v: Tensor) -> Iterator[tuple[Stage, Sequence[Tensor]]]:
    waiting, coming = deque(stage.fetch for stage in schedule.stages if stage.fetch), deque[Transfer]()
    both = side_by_side(k, v) if waiting else k
    for stage in schedule.stages:
        while waiting and len(coming) < _IN_FLIGHT:
            coming.append(waiting.popleft().start(both, "ring"))
        yield stage, coming.popleft().wait().split([k.shape[-1], v.shape[-1]], -1) if stage.fetch else (k, v)


def _scores(setup: Setup, part: Queries, q: Tensor) -> Scores:
    mask = setup.masking.masks[part.borrowed] if setup.masking.masks else None
    if mask is not None and mask.shape[-2] > 1:
        mask = mask[..., part.rows, :]
    return Scores(setup, part.place, q[..., part.rows, :], mask)


def _nothing_seen(values: Tensor, peak: Tensor, total: Tensor) -> Softmax:
    """Given zeros."""
    return Softmax(values, peak.fill_(-torch.inf), total)


def _rows_in(delivery: SendPlan) -> int:
    return sum(length_of(rows) for _, rows in delivery.got)


def _add_returned(totals: Sequence[Tensor], delivery: SendPlan, transfer: Transfer) -> None:
    for place, terms in delivery.returned(transfer.wait()):
        for total, term in zip(totals, terms.split([x.shape[-1] for x in totals], -1), strict=True):
            total[..., place, :] += term
