"""The halo exchange, which gives each rank the rows that its sliding windows read, in one exchange for all dims.

With a kernel of 3 rows, for example, a rank needs one row from each neighbour. Backward adds the gradients of those
rows to their owners'.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.async_tensor import waited
from shardwise._comm.buffers import memory_format_of, without_lazy_signs
from shardwise._comm.call_log import Label
from shardwise._comm.exchange import Exchange
from shardwise._comm.transfer import Transfer, finished
from shardwise._graph.collective_op import CollectiveOp, record_collective
from shardwise._layout import MeshInfo, Shape
from shardwise._layout.halo import Box, HaloBlock, HaloPlan, HaloSpec, Rows, plan_halo
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._torch.device_cache import device_cache
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.functions import make_apply
from shardwise._torch.tensors import unflatten_dense_tensors
from shardwise._torch.tracing import is_traced

_planned = lru_cache(maxsize=1024)(plan_halo)


class StaticHalo(NamedTuple):
    """The part of a `Halo` that is a constant of a compiled graph. `Halo.flat_sizes` has the rest."""

    mesh: MeshInfo
    ndim: int
    specs: tuple[Any, ...]
    fill_text: str
    """The fill as text, which keeps -0.0 and 0 apart in a cache's key."""
    fill: Any


class _Traffic(NamedTuple):
    """The boxes of a halo's plan that travel, and the exchanges for forward and for backward."""

    sent: list[HaloBlock]
    received: list[HaloBlock]
    forth: Exchange | None
    back: Exchange | None
    label: Label


class JoinPlan(NamedTuple):
    """How to put together the rows that a rank reads, or a strip of them, from its piece and what has arrived."""

    shape: Shape
    parts: list[tuple[int, HaloBlock]]
    """Each part comes with the index of its source tensor: 0 for the piece, and from 1 on for the arrivals."""
    gaps: list[Rows]
    """The rows outside the tensor, which get the fill value."""
    concatenated: list[tuple[int | None, Any]] | None
    """If one `cat` joins the boxes, this has each one's index and source, or None and the shape of a gap."""


class Halo:
    """The exchange that extends a piece of `shape` to all the rows that this rank's windows read.

    Rows outside the tensor get `fill`. A rank that has no output rows reads one window of `fill`.
    """

    def __init__(self, mesh: MeshInfo, halo_specs: Sequence[HaloSpec], shape: Sequence[int], fill: Any = 0) -> None:
        self.mesh, self.halo_specs, self.shape, self.fill = mesh, tuple(halo_specs), tuple(shape), fill
        extended, results = list(shape), []
        """The shape of the piece with its halo."""
        for halo_spec in halo_specs:
            dim, row, count = halo_spec.source.dim, halo_spec.result.start(mesh), halo_spec.result.size(mesh)
            results.append(Rows(dim, row, count if guard_or_false(count > 0) else sym_max(count, 1)))
            extended[dim] = halo_spec.span(row, results[-1].length)
        self.results: Box = tuple(results)
        """The output rows that this rank computes."""
        self.extended: Shape = tuple(extended)

    @cached_property
    def plan(self) -> HaloPlan:
        return _planned(self.mesh, self.halo_specs, self.shape, self.extended)

    @cached_property
    def _traffic(self) -> _Traffic:
        plan = self.plan
        sent, received = ([part for parts in side.values() for part in parts] for side in (plan.sent, plan.received))
        counts = _counts(plan.sent), _counts(plan.received)
        forth, back = (
            Exchange(self.mesh, plan.axes, *sides, few_peers=True) if plan.axes else None
            for sides in (counts, counts[::-1])
        )
        totals = {spec.source.dim: spec.source.total for spec in self.halo_specs}
        rows = ", ".join(f"{spec.before} to {spec.after} in dim {spec.source.dim}" for spec in self.halo_specs)
        label = "halo", "", f"of {tuple(totals.get(dim, n) for dim, n in enumerate(self.shape))}, rows {rows}"
        return _Traffic(sent, received, forth, back, label)

    @property
    def sent(self) -> list[HaloBlock]:
        return self._traffic.sent

    @property
    def received(self) -> list[HaloBlock]:
        return self._traffic.received

    @cached_property
    def _everything(self) -> JoinPlan:
        dim = self.halo_specs[0].source.dim if self.halo_specs else 0
        return self.strip(Rows(dim, 0, self.extended[dim]))

    def strip(self, rows: Rows) -> JoinPlan:
        """Plan the join of some of the rows that this rank reads. They may cut through its own rows, but no others."""
        dim, shape, parts = rows.dim, with_rows(self.extended, rows.dim, rows.length), []

        def inside(found: Rows) -> Rows:
            start, stop = max(found.start, rows.start), min(found.stop, rows.stop)
            return Rows(dim, start - rows.start, stop - start) if found.dim == dim else found

        arrived = [(i, part._replace(source=())) for i, part in enumerate(self.received, 1)]
        for i, part in [*((0, part) for part in self.plan.kept), *arrived]:
            target = tuple(map(inside, part.target))
            if all(new.length > 0 for new in target):
                shorter = [(old, new) for old, new in zip(part.target, target, strict=True) if new.length < old.length]
                cuts = (Rows(dim, new.start + rows.start - old.start, new.length) for old, new in shorter)
                parts.append((i, part._replace(source=(*part.source, *cuts), target=target)))
        gaps = [gap for gap in map(inside, self.plan.gaps) if gap.length > 0]
        if len(self.halo_specs) != 1 or not all(part.is_copy for _, part in parts):
            return JoinPlan(shape, parts, gaps, None)
        items: dict[int, Any] = {gap.start: (None, with_rows(shape, dim, gap.length)) for gap in gaps}
        items |= {part.target[0].start: (i, part.source) for i, part in parts}
        return JoinPlan(shape, parts, gaps, [items[start] for start in sorted(items)])

    def fetch(self, x: Tensor) -> Transfer:
        """Start getting the peers' rows. They arrive as one flat tensor."""
        traffic = self._traffic
        return _send(traffic.forth, traffic.label, x, [cut(x, part.source) for part in traffic.sent])

    def arrivals(self, rows: Tensor) -> list[Tensor]:
        """Split the result of `fetch` into one tensor for each of the parts in `received`."""
        return _unpacked(rows, self._traffic.received)

    def join(
        self,
        x: Tensor,
        rows: Tensor,
        memory_format: torch.memory_format = torch.contiguous_format,
        strip: JoinPlan | None = None,
    ) -> Tensor:
        """Return all the rows that this rank reads, or a `strip` of them, from its piece and the result of `fetch`."""
        shape, parts, gaps, concatenated = strip or self._everything
        joined = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)
        sources = [x, *_unpacked(rows, self._traffic.received)]
        if concatenated:
            fill: Any = gaps and _scalar(self.fill, repr(self.fill), x.dtype, x.device)
            row = [
                fill.expand(box) if i is None else cut(sources[i], box) if box else sources[i]
                for i, box in concatenated
            ]
            return torch.cat(row, self.halo_specs[0].source.dim, out=joined)
        for gap in gaps:
            joined.narrow(*gap).fill_(self.fill)
        for i, part in parts:
            value = cut(sources[i], part.source)
            cut(joined, part.target).copy_(value.flip(part.flips) if part.flips else value)
        return joined

    def send_gradients(self, like: Tensor, parts: Sequence[Tensor]) -> Transfer:
        """Start sending a gradient for each of the `arrivals` to its owner."""
        return _send(self._traffic.back, (*self._traffic.label, "in backward"), like, parts)

    def return_gradients(self, joined: Tensor) -> Transfer:
        """Call `send_gradients` with the peers' parts of the gradient of all the rows that this rank reads."""
        return self.send_gradients(joined, [source_gradient(joined, part) for part in self._traffic.received])

    def returned_gradients(self, rows: Tensor) -> list[Tensor]:
        """Split the result of `send_gradients` into one gradient for each of the parts in `sent`."""
        return _unpacked(rows, self._traffic.sent)

    def add_returned(self, grad: Tensor, rows: Tensor) -> Tensor:
        """Add the result of `send_gradients` to the piece's gradient, in place."""
        parts = self._traffic.sent
        for part, value in zip(parts, _unpacked(rows, parts), strict=True):
            cut(grad, part.source).add_(value)
        return grad

    def start_exchange(self, x: Tensor) -> Transfer:
        return self.fetch(x).then(lambda rows: self.join(x, rows))

    def start_adjoint(self, joined: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Transfer:
        """Start the adjoint of `start_exchange`, which turns the gradient of the extended piece into the piece's."""
        returning, kept = self.return_gradients(joined), self.plan.kept
        if kept and kept[0].shape == self.shape:
            total, kept = source_gradient(joined, kept[0]).clone(memory_format=memory_format), kept[1:]
        else:
            total = joined.new_zeros(self.shape)
        for part in kept:
            cut(total, part.source).add_(source_gradient(joined, part))
        return returning.then(lambda rows: self.add_returned(total, rows))

    def exchange(self, x: Tensor) -> Tensor:
        """Return all the rows that this rank reads, outside autograd."""
        return self._run(Halo.start_exchange, x, self.extended)

    def adjoint(self, joined: Tensor) -> Tensor:
        """Apply the adjoint of `exchange`, outside autograd."""
        return self._run(Halo.start_adjoint, joined, self.shape)

    def _run(self, step: Callable[["Halo", Tensor], Transfer], x: Tensor, shape: Shape) -> Tensor:
        """Run `start_exchange` or `start_adjoint` and wait. A graph gets one call, which plans at run time."""
        if not is_traced(x):
            return step(self, without_lazy_signs(waited(x))).wait()
        start = partial(_start_in_graph, step, self.static)
        return record_collective("halo", CollectiveOp(start), x, self.flat_sizes, shape)

    @property
    def static(self) -> StaticHalo:
        return StaticHalo(
            self.mesh,
            len(self.shape),
            tuple(halo_spec.static for halo_spec in self.halo_specs),
            repr(self.fill),
            self.fill,
        )

    @property
    def flat_sizes(self) -> list[int]:
        """The sizes that `static` leaves out, which may be symbols in a graph."""
        return [*self.shape, *(n for halo_spec in self.halo_specs for n in halo_spec.flat_sizes)]


@lru_cache(maxsize=1024)
def halo_of(static: StaticHalo, *numbers: int) -> Halo:
    """Rebuild a halo from its `static` and its `flat_sizes`."""
    shape, rest = numbers[: static.ndim], iter(numbers[static.ndim :])
    return Halo(static.mesh, [HaloSpec.unflatten(spec, rest) for spec in static.specs], shape, static.fill)


def _start_in_graph(
    step: Callable[[Halo, Tensor], Transfer], static: StaticHalo, x: Tensor, numbers: list[int]
) -> Transfer:
    return step(halo_of(static, *numbers), x)


@device_cache(maxsize=64)
def _scalar(value: Any, text: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `value` as a tensor. `text` repeats it for the cache's key, since -0.0 equals 0."""
    return torch.full((), value, dtype=dtype, device=device)


def with_rows(shape: Sequence[int], dim: int, rows: int) -> Shape:
    return (*shape[:dim], rows, *shape[dim + 1 :])


def cut(x: Tensor, box: Box) -> Tensor:
    for dim, start, count in box:
        x = x.narrow(dim, start, count)
    return x


def source_gradient(joined: Tensor, part: HaloBlock) -> Tensor:
    """Return the gradient of a part's source, given that of the extended piece."""
    value = cut(joined, part.target)
    if part.is_copy:
        return value
    with DisableAutocast():  # CUDA's sums in float32, and the peers expect rows of this dtype
        value = value.sum_to_size(part.shape)
    return value.flip(part.flips) if part.flips else value


def _send(exchange: Exchange | None, label: Label, like: Tensor, parts: Sequence[Tensor]) -> Transfer:
    if exchange is None:
        return finished(like.new_empty(0))
    if len(parts) == 1:
        return exchange.start(parts[0].reshape(-1), label)
    flat = like.new_empty(sum(part.numel() for part in parts))
    if len(flat):
        torch._foreach_copy_(unflatten_dense_tensors(flat, parts), list(parts))
    return exchange.start(flat, label)


def _counts(by_peer: dict[int, list[HaloBlock]]) -> dict[int, int]:
    return {peer: sum(math.prod(part.shape) for part in parts) for peer, parts in by_peer.items()}


def _unpacked(rows: Tensor, parts: list[HaloBlock]) -> list[Tensor]:
    if len(parts) <= 1:
        return [rows.view(part.shape) for part in parts]
    values = rows.split_with_sizes([math.prod(part.shape) for part in parts])
    return [value.view(part.shape) for part, value in zip(parts, values, strict=True)]


class _HaloExchange(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, halo: Halo, rows: Tensor | None) -> Tensor:
        ctx.halo = halo
        if rows is None:
            return halo.exchange(x)
        return halo.join(x, rows, memory_format_of(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return halo_adjoint(grad, ctx.halo), None, None


class _HaloAdjoint(Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, halo: Halo) -> Tensor:
        ctx.halo = halo
        return halo.adjoint(joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        halo = ctx.halo
        return exchange_halo(grad, Halo(halo.mesh, halo.halo_specs, halo.shape), None), None


exchange_halo = make_apply(_HaloExchange)
"""`exchange_halo(x, halo, rows)` is a differentiable `halo.exchange(x)`.

If `rows` is the result of `halo.fetch(x)` and not None, only backward communicates.
"""
halo_adjoint = make_apply(_HaloAdjoint)
"""`halo_adjoint(joined, halo)` is a differentiable `halo.adjoint(joined)`."""
