"""Give each rank the rows that its windows read, in one exchange for all dims. Backward adds them to their owners."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.buffers import memory_format_of, without_lazy_signs
from shardwise._comm.graph import Errand, record
from shardwise._comm.neighbours import start_swap
from shardwise._comm.pending import arrived
from shardwise._comm.transfer import Transfer, finished
from shardwise._layout import Grid, Shape
from shardwise._layout.halo import HaloPlan, Part, Reach, plan_halo
from shardwise._layout.sizes import holds, most
from shardwise._torch.dispatcher import applier, is_traced, without_autocast

ByPeer = dict[int, list[Part]]

_planned = lru_cache(maxsize=1024)(plan_halo)


class Halo:
    """From a piece of `shape` to the rows that this rank reads. A rank without results reads one window of `fill`."""

    def __init__(self, grid: Grid, reaches: Sequence[Reach], shape: Sequence[int], fill: Any = 0) -> None:
        self.grid, self.reaches, self.shape, self.fill = grid, tuple(reaches), tuple(shape), fill
        extended = list(shape)
        for reach in reaches:
            count = reach.result.size(grid)
            extended[reach.source.dim] = reach.span(
                reach.result.start(grid), count if holds(count > 0) else most(count, 1)
            )
        self.extended: Shape = tuple(extended)

    @cached_property
    def plan(self) -> HaloPlan:
        return _planned(self.grid, self.reaches, self.shape, self.extended)

    def fetch(self, x: Tensor) -> Transfer:
        """Start getting the peers' rows. They arrive as one flat tensor."""
        parts = [x[part.source] for parts in self.plan.sent.values() for part in parts]
        return self._swap(x, parts, self.plan.sent, self.plan.received)

    def arrivals(self, rows: Tensor) -> Iterator[tuple[Part, Tensor]]:
        return _unpacked(rows, self.plan.received)

    def join(self, x: Tensor, rows: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        joined = torch.empty(self.extended, dtype=x.dtype, device=x.device, memory_format=memory_format)
        for dim, gap in self.plan.gaps:
            joined.narrow(dim, gap.start, gap.stop - gap.start).fill_(self.fill)
        for part, value in (*((part, x[part.source]) for part in self.plan.kept), *self.arrivals(rows)):
            joined[part.target] = value.flip(part.flips) if part.flips else value
        return joined

    def give_back(self, like: Tensor, parts: Sequence[Tensor]) -> Transfer:
        """Start sending a gradient for each of the `arrivals` to its owner."""
        return self._swap(like, parts, self.plan.received, self.plan.sent)

    def add_returned(self, grad: Tensor, rows: Tensor) -> Tensor:
        for part, value in _unpacked(rows, self.plan.sent):
            grad[part.source] += value
        return grad

    def start_extend(self, x: Tensor) -> Transfer:
        return self.fetch(x).then(lambda rows: self.join(x, rows))

    def start_fold(self, joined: Tensor) -> Transfer:
        """The adjoint of `start_extend`."""

        def share(part: Part) -> Tensor:
            with without_autocast():  # CUDA's sums in float32, and the peers expect rows of this dtype
                value = joined[part.target].sum_to_size(part.shape)
            return value.flip(part.flips) if part.flips else value

        returning = self.give_back(joined, [share(part) for parts in self.plan.received.values() for part in parts])
        total = joined.new_zeros(self.shape)
        for part in self.plan.kept:
            total[part.source] += share(part)
        return returning.then(lambda rows: self.add_returned(total, rows))

    def run(self, step: Callable[["Halo", Tensor], Transfer], x: Tensor, shape: Shape) -> Tensor:
        """`start_extend` or `start_fold`, awaited. A graph gets one call, which plans at run time."""
        if not is_traced(x):
            return step(self, without_lazy_signs(arrived(x))).wait()
        grid, forms, fill, ndim = self.grid, [reach.form for reach in self.reaches], self.fill, len(shape)

        def start(x: Tensor, numbers: list[int]) -> Transfer:
            rest = iter(numbers[ndim:])
            return step(Halo(grid, [Reach.filled(form, rest) for form in forms], numbers[:ndim], fill), x)

        name = f"halo {step.__name__} {grid.key} {ndim} {forms} {fill}".replace("'", "")
        return record(name, Errand(start), x, [*self.shape, *(n for r in self.reaches for n in r.numbers)], shape)

    def _swap(self, like: Tensor, parts: Sequence[Tensor], sent: ByPeer, got: ByPeer) -> Transfer:
        if not self.plan.axes:
            return finished(like.new_empty(0))
        with without_autocast():  # whose `cat` refuses the other half-precision dtype
            flat = torch.cat([part.reshape(-1) for part in parts]) if parts else like.new_empty(0)
        return start_swap(self.grid, self.plan.axes, flat, _counts(sent), _counts(got))


def _counts(by_peer: ByPeer) -> dict[int, int]:
    return {peer: sum(math.prod(part.shape) for part in parts) for peer, parts in by_peer.items()}


def _unpacked(rows: Tensor, by_peer: ByPeer) -> Iterator[tuple[Part, Tensor]]:
    parts = [part for parts in by_peer.values() for part in parts]
    values = rows.split([math.prod(part.shape) for part in parts]) if parts else ()
    return ((part, value.view(part.shape)) for part, value in zip(parts, values, strict=True))


class _Extend(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: Halo, rows: Tensor | None) -> Tensor:
        ctx.halo = halo
        if rows is None:
            return halo.run(Halo.start_extend, x, halo.extended)
        return halo.join(x, rows, memory_format_of(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return fold(grad, ctx.halo), None, None


class _Fold(Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, halo: Halo) -> Tensor:
        ctx.halo = halo
        return halo.run(Halo.start_fold, joined, halo.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        halo = ctx.halo
        return extend(grad, Halo(halo.grid, halo.reaches, halo.shape), None), None


extend = applier(_Extend)
"""The rows that this rank reads. If what `fetch` brought is given, only backward communicates."""
fold = applier(_Fold)
