"""The halo of sliding windows in a compiled graph. The collective brings only the margins, and the graph joins them.

So the compiler chooses the order in memory, and backward keeps the piece and its margins, but not the two joined.
The margins have a fixed number of rows, enough for any cuts. Rows that no window reads do not travel.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.collective_op import CollectiveOp, record
from shardwise._comm.composite_op import composite
from shardwise._comm.halo import Halo, HaloForm, cut, exchange_halo, halo_adjoint, halo_of, source_gradient
from shardwise._comm.multi_step_op import MultiStepOp
from shardwise._comm.transfer import Transfer
from shardwise._compat.dispatcher import applier
from shardwise._compat.nodes import always_recomputed
from shardwise._sharding import Shape
from shardwise._sharding.halo import Part
from shardwise._sharding.sizes import guard_or_false, known, statically_known_true, sym_max


def sliding_halo(x: Tensor, halo: Halo, overshoots: bool) -> Tensor:
    """`exchange_halo` for specs made by `sliding`. With `overshoots`, the last window may end beyond the padding.

    The dims take turns, so the corners travel with the margins of the later one.
    """
    for halo_spec in halo.halo_specs:
        along = Halo(halo.mesh, [halo_spec], x.shape, halo.fill)
        dim, span, padding = halo_spec.source.dim, halo_spec.span(0, 1), -halo_spec.before
        repeated = 0 if halo_spec.edge == "constant" else halo_spec.period
        before = sym_max(sym_max(padding, (span - 1) // 2), repeated)
        after = sym_max(sym_max(padding + (halo_spec.step - 1) * overshoots, span // 2), repeated)
        offset = halo_spec.first(halo_spec.result.start(halo.mesh)) - halo_spec.source.start(halo.mesh) + before
        rows, count = x.shape[dim], halo_spec.result.size(halo.mesh)
        if not (known(rows, count, offset) and guard_or_false(rows > 0) and guard_or_false(count > 0)):
            x = exchange_halo(x, along, None)  # which has the same traffic
        elif guard_or_false(before + after == 0):
            x = x.narrow(dim, offset, along.extended[dim])
        else:
            x = _widen(x, _Margins(along, before, after, offset))
    return x


def _with_rows(shape: Sequence[int], dim: int, rows: int) -> Shape:
    return (*shape[:dim], rows, *shape[dim + 1 :])


class _Margins:
    """The widened piece has `before` more rows in front and `after` more behind. The windows start at its row `offset`.

    Peers read only a piece's first `after` rows and its last `before`, so as many rows of gradient come back.
    """

    def __init__(self, halo: Halo, before: int, after: int, offset: int) -> None:
        self.halo, self.before, self.after, self.offset = halo, before, after, offset
        self.dim = halo.halo_specs[0].source.dim
        self.rows, self.shape = halo.shape[self.dim], _with_rows(halo.shape, self.dim, before + after)

    def record(self, step: Any, x: Tensor) -> Tensor:
        numbers = [self.before, self.after, self.offset, *self.halo.numbers]
        return record("halo", CollectiveOp(partial(_start, step, self.halo.form)), x, numbers, self.shape)

    @cached_property
    def _repeated(self) -> list[Part]:
        """Own rows that also stand outside the tensor."""
        own = self.before - self.offset
        return [part for part in self.halo.plan.kept if not own <= part.target[0].start < own + self.rows]

    def fetch(self, x: Tensor) -> Transfer:
        def placed(rows: Tensor) -> Tensor:
            margins = x.new_full(self.shape, self.halo.fill)
            for part, value in (*self.halo.arrivals(rows), *((p, cut(x, p.source)) for p in self._repeated)):
                dim, start, length = part.target[0]
                start += self.offset
                margins.narrow(dim, start if start < self.before else start - self.rows, length).copy_(value)
            return margins

        return self.halo.fetch(x).then(placed)

    def give_back(self, grad: Tensor) -> Transfer:
        """From the gradient of what the windows read, to what the piece's first and last rows get on top of that."""

        def terms(rows: Tensor) -> Iterator[tuple[Part, Tensor]]:
            yield from self.halo.returns(rows)
            yield from ((part, source_gradient(grad, part)) for part in self._repeated)

        def placed(rows: Tensor) -> Tensor:
            edges = grad.new_zeros(self.shape)
            for part, value in terms(rows):
                dim, start, length = part.source[0] if part.source else (self.dim, 0, self.rows)
                start += 0 if start + length <= self.after else self.after + self.before - self.rows
                edges.narrow(dim, start, length).add_(value)
            return edges

        return self.halo.return_gradients(grad).then(placed)


@lru_cache(maxsize=1024)
def _margins_of(form: HaloForm, before: int, after: int, offset: int, *numbers: int) -> _Margins:
    return _Margins(halo_of(form, *numbers), before, after, offset)


def _start(step: Any, form: HaloForm, x: Tensor, numbers: list[int]) -> Transfer:
    return step(_margins_of(form, *numbers), x)  # type: ignore[no-any-return]


def _joined(dim: int, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    (x, margins), (length, before, after, offset) = tensors, numbers
    margins = margins.contiguous(memory_format=memory_format_of(x))
    widened = torch.cat([margins.narrow(dim, 0, before), x, margins.narrow(dim, before, after)], dim)
    return [widened if _is_all(widened.shape[dim], offset, length) else widened.narrow(dim, offset, length)]


def _folded(dim: int, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """The adjoint of `_joined`, given what the peers have sent back."""
    (grad, edges), (rows, before, after, offset) = tensors, numbers
    width, length = before + rows + after, grad.shape[dim]
    if not _is_all(width, offset, length):
        grad = torch.constant_pad_nd(grad, [0, 0] * (grad.ndim - 1 - dim) + [offset, width - offset - length])
    slots = torch.arange(before + after, device=grad.device)
    places = slots + before + (slots + before) // (before + after) * (rows - before - after)
    # A copy in any order. A later `contiguous()` would tie Inductor's convolutions to the order that tracing sees.
    return [grad.index_add(dim, places, edges).narrow(dim, before, rows).clone()]


def _is_all(width: int, offset: int, length: int) -> bool:
    return statically_known_true(offset == 0) and statically_known_true(length == width)


def _blank(dim: int, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    x, shape = tensors[0], _with_rows(tensors[0].shape, dim, numbers[0])
    return [torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format_of(x))]


def _locally(step: Any, margins: _Margins, rows: int, *tensors: Tensor) -> Tensor:
    work = MultiStepOp(partial(step, margins.dim), partial(_blank, margins.dim))
    return composite("halo", work, tensors, [rows, margins.before, margins.after, margins.offset])[0]


class _Widen(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, margins: _Margins) -> Tensor:
        ctx.margins, fetched = margins, margins.record(_Margins.fetch, x)
        with always_recomputed():
            return _locally(_joined, margins, margins.halo.extended[margins.dim], x, fetched)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        margins = ctx.margins
        if torch.is_grad_enabled():
            return halo_adjoint(grad, margins.halo), None
        return _locally(_folded, margins, margins.rows, grad, margins.record(_Margins.give_back, grad)), None


_widen = applier(_Widen, direct=True)
