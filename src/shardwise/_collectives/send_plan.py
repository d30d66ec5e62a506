"""Sends blocks of rows between the ranks of a ring, for attention.

Rows, which are tokens there, lie along the last dim but one. All sizes are plain ints, never symbols.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.async_tensor import waited
from shardwise._comm.exchange import Counts, Exchange
from shardwise._comm.transfer import Transfer
from shardwise._layout import MeshInfo
from shardwise._torch.functions import make_apply

PeerRows = tuple[int, slice]
"""This is a peer's position along the axes, and a range of rows in the sender's piece."""


class SendPlan(NamedTuple):
    """The rows that this rank sends and receives in one exchange, with the peers in rising order.

    Every rank along the axes must take part, even if it has no rows in either list.
    """

    mesh: MeshInfo
    axes: tuple[int, ...]
    sent: Sequence[PeerRows]
    got: Sequence[PeerRows]

    def start(self, piece: Tensor, purpose: str) -> Transfer:
        """Start the exchange, whose result has the rows of `got` one after another.

        `piece` must not change meanwhile.
        """
        runs = [piece[..., rows, :].movedim(-2, 0) for _, rows in self.sent or [(0, slice(0))]]
        return self._start(runs[0] if len(runs) == 1 else torch.cat(runs), self.sent, self.got, purpose)

    def start_back(self, rows: Tensor, purpose: str) -> Transfer:
        """Start the reverse exchange: `rows` correspond to those of `got`, and the result to those of `sent`."""
        return self._start(rows.movedim(-2, 0), self.got, self.sent, purpose)

    def returned(self, rows: Tensor) -> list[tuple[slice, Tensor]]:
        """Split the result of `start_back` into its blocks, each with its place in this rank's piece."""
        places = [place for _, place in self.sent]
        return list(zip(places, rows.split_with_sizes([p.stop - p.start for p in places], -2), strict=True))

    def _start(self, rows_first: Tensor, sent: Sequence[PeerRows], got: Sequence[PeerRows], purpose: str) -> Transfer:
        shape = sum(rows.stop - rows.start for _, rows in got), *rows_first.shape[1:]
        width = math.prod(shape[1:])
        exchange = Exchange(self.mesh, self.axes, _counts(sent, width), _counts(got, width), few_peers=True)
        return exchange.start(rows_first.reshape(-1), (purpose, "")).then(lambda flat: flat.view(shape).movedim(0, -2))


def _counts(plan: Sequence[PeerRows], width: int) -> Counts:
    counts: dict[int, int] = {}
    for peer, rows in plan:
        counts[peer] = counts.get(peer, 0) + (rows.stop - rows.start) * width
    return counts


def side_by_side(*pieces: Tensor) -> Tensor:
    """Join the pieces along their last dim, laid out so that a range of rows can be sent without a copy."""
    return torch.cat([piece.movedim(-2, 0) for piece in pieces], -1).contiguous().movedim(0, -2)


def zero_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Return zeros with the batch dims of `like`, laid out as `side_by_side` would."""
    return like.new_zeros(rows, *like.shape[:-2], width, dtype=dtype).movedim(0, -2)


def all_gather_rows(rows: Tensor, counts: Sequence[int], mesh: MeshInfo, axes: tuple[int, ...], purpose: str) -> Tensor:
    """Join the few `rows` of every rank along `axes`. `counts` has the number of rows of each."""
    if len(counts) == 1:
        return rows
    own = slice(0, rows.shape[-2])
    sent, got = [(peer, own) for peer in range(len(counts))], [(peer, slice(0, n)) for peer, n in enumerate(counts)]
    # Not with `few_peers`, since a rank cannot post a message to itself.
    exchange = Exchange(mesh, axes, _counts(sent, 1), _counts(got, 1))
    return exchange.start(rows.repeat(len(counts), 1), (purpose, "")).wait()


def start_shift(
    x: Tensor, mesh: MeshInfo, axes: tuple[int, ...], steps: int, rows: int, snapshot: bool, purpose: str = "exchange"
) -> Transfer:
    """Start sending `x` to the rank `steps` ahead, and receiving `rows` rows from the rank as far behind."""
    count, here, shape = mesh.count(axes), mesh.index(axes), (*x.shape[:-2], rows, x.shape[-1])
    sent, got = {(here + steps) % count: x.numel()}, {(here - steps) % count: math.prod(shape)}
    exchange = Exchange(mesh, axes, sent, got, few_peers=True)
    return exchange.start(x.reshape(-1), (purpose, ""), snapshot).then(lambda flat: flat.view(shape))


class _Shift(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: MeshInfo, axes: tuple[int, ...], steps: int, rows: int) -> Tensor:
        ctx.reverse = mesh, axes, -steps, x.shape[-2]
        return start_shift(waited(x), mesh, axes, steps, rows, snapshot=False).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return shift(grad, *ctx.reverse), None, None, None, None


shift = make_apply(_Shift)
"""`shift(x, mesh, axes, steps, rows)` is `start_shift` with a wait and a backward."""
