"""The halo exchange in a compiled graph. The collective brings only the margins, and the graph joins them to the piece.

So the compiler chooses the order in memory and fuses the join, and backward need not keep the joined rows. Where the
cuts are symbols, the margins have enough rows for any cuts. Rows that no window reads do not travel.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from shardwise._collectives.halo import Halo, JoinPlan, StaticHalo, cut, halo_of, source_gradient, with_rows
from shardwise._comm.buffers import memory_format_of
from shardwise._comm.transfer import Transfer, finished
from shardwise._graph.collective_op import CollectiveOp, record_collective
from shardwise._graph.multi_step_op import MultiStepOp, record_composite
from shardwise._layout import Shape
from shardwise._layout.halo import Box, HaloBlock, Rows
from shardwise._layout.sizes import guard_or_false, known, statically_known_true
from shardwise._torch.checkpoints import always_recomputed


class _Widths(NamedTuple):
    """Along one split dim, a piece of `rows` is widened by `before` and `after` rows.

    The windows read `length` of those from `offset` on. Peers read at most its first `head` rows and its last `tail`.
    """

    rows: int
    before: int
    after: int
    offset: int
    length: int
    head: int
    tail: int


class Margins(Halo):
    """A `Halo` whose steps are nodes of the graph being traced."""

    def __init__(self, halo: Halo, widths: list[_Widths]) -> None:
        vars(self).update(vars(halo))
        self.widths, self._dims = widths, [rows.dim for rows in halo.results]

    @staticmethod
    def of(halo: Halo, reaches: Sequence[tuple[int, int]]) -> "Margins | None":
        """Return `halo` as `Margins`, or None if this rank may have no input rows or no output rows.

        In that case `halo` itself makes the same exchange. `reaches` has, for each split dim, the most rows that any
        rank reads before its piece and after it.
        """
        widths = []
        for halo_spec, results, (tail, head) in zip(halo.halo_specs, halo.results, reaches, strict=True):
            rows, length, count = halo.shape[results.dim], halo.extended[results.dim], halo_spec.result.size(halo.mesh)
            front = halo_spec.source.start(halo.mesh) - halo_spec.first(results.start)
            if not (known(rows, count, front) and guard_or_false(rows > 0) and guard_or_false(count > 0)):
                return None
            sides = (front, tail), (length - front - rows, head)
            before, after = (max(int(exact), 0) if is_concrete_int(exact) else most for exact, most in sides)
            widths.append(_Widths(rows, before, after, before - front, length, head, tail))
        return Margins(halo, widths) if len(widths) == 1 or known(*halo.shape) else None

    def fetch(self, x: Tensor) -> Transfer:
        return finished(self._record(_MarginExchange.fetch, x, False))

    def join(self, x: Tensor, rows: Tensor, memory_format: Any = None, strip: JoinPlan | None = None) -> Tensor:
        with always_recomputed():
            return self._locally(_joined, False, x, rows)

    def start_adjoint(self, joined: Tensor, memory_format: Any = None) -> Transfer:
        edges = self._record(_MarginExchange.send_gradients, joined, True)
        return Transfer((), lambda: self._locally(_folded, True, joined, edges))

    def exchange(self, x: Tensor) -> Tensor:
        return self.join(x, self.fetch(x).wait())

    def adjoint(self, joined: Tensor) -> Tensor:
        return self.start_adjoint(joined).wait()

    def _record(self, step: Callable[["_MarginExchange", Tensor], Transfer], x: Tensor, back: bool) -> Tensor:
        shape = _packed(_shapes(self.shape, self._dims, self.widths, back))
        numbers = [*chain(*self.widths), *self.flat_sizes]
        return record_collective("halo", CollectiveOp(partial(_start, step, self.static)), x, numbers, shape)

    def _locally(self, step: Callable[..., list[Tensor]], back: bool, *tensors: Tensor) -> Tensor:
        work = MultiStepOp(partial(step, self._dims), partial(_fake_result, self._dims, back))
        return record_composite("halo", work, tensors, list(chain(*self.widths)))[0]


def _widths_in(numbers: Sequence[int]) -> list[_Widths]:
    count = len(_Widths._fields)
    return [_Widths(*numbers[i : i + count]) for i in range(0, len(numbers), count)]


def _shapes(shape: Sequence[int], dims: list[int], widths: list[_Widths], back: bool) -> list[Shape]:
    """Return, for each dim, the shape of its two margins, or with `back` of the gradients for the head and tail.

    Each is as wide as the piece has become along the dims before it, so it holds their corners.
    """
    shape, found = list(shape), []
    for dim, w in zip(dims, widths, strict=True):
        shape[dim] = w.rows
    for dim, w in zip(dims, widths, strict=True):
        found.append(with_rows(shape, dim, w.head + w.tail if back else w.before + w.after))
        shape[dim] = w.before + w.rows + w.after
    return found


def _packed(shapes: list[Shape]) -> Shape:
    """Return the shape of the one tensor in which a collective gives all of `shapes`."""
    return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)


def _unpacked(packed: Tensor, shapes: list[Shape]) -> list[Tensor]:
    if len(shapes) == 1:
        return [packed]
    parts = packed.split_with_sizes([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _joined(dims: list[int], tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """Concatenate a piece with its packed margins, and keep the rows that the windows read."""
    (x, packed), widths = tensors, _widths_in(numbers)
    order = memory_format_of(x)
    for dim, w, margins in zip(dims, widths, _unpacked(packed, _shapes(x.shape, dims, widths, False)), strict=True):
        margins = margins.contiguous(memory_format=order)
        front, back = (
            [] if statically_known_true(length == 0) else [margins.narrow(dim, start, length)]
            for start, length in ((0, w.before), (w.before, w.after))
        )
        x = torch.cat([*front, x, *back], dim)
    for dim, w in zip(dims, widths, strict=True):
        x = x if _reads_all(w) else x.narrow(dim, w.offset, w.length)
    return [x]


def _folded(dims: list[int], tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """Apply the adjoint of `_joined`, given the gradients that the peers have sent back."""
    (grad, packed), widths = tensors, _widths_in(numbers)
    for dim, w in zip(dims, widths, strict=True):
        if not _reads_all(w):
            unread = [w.offset, w.before + w.rows + w.after - w.offset - w.length]
            grad = torch.constant_pad_nd(grad, [0, 0] * (grad.ndim - 1 - dim) + unread)
    edges = _unpacked(packed, _shapes(grad.shape, dims, widths, True))
    for dim, w, edge in reversed(list(zip(dims, widths, edges, strict=True))):
        slots = torch.arange(w.head + w.tail, device=grad.device)
        places = slots + w.before + (slots >= w.head) * (w.rows - w.head - w.tail)
        if not statically_known_true(w.rows >= w.head + w.tail):  # slots beyond a thin piece hold zeros
            places = places.clamp(w.before, w.before + w.rows - 1)
        grad = grad.index_add(dim, places, edge).narrow(dim, w.before, w.rows)
    # A copy in any order. A later `contiguous()` would tie Inductor's convolutions to the order that tracing sees.
    return [grad.clone()]


def _reads_all(w: _Widths) -> bool:
    return statically_known_true(w.offset == 0) and statically_known_true(w.length == w.before + w.rows + w.after)


def _fake_result(dims: list[int], back: bool, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    x, shape = tensors[0], list(tensors[0].shape)
    for dim, w in zip(dims, _widths_in(numbers), strict=True):
        shape[dim] = w.rows if back else w.length
    return [torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format_of(x))]


class _MarginExchange:
    """The run-time side of `Margins`. It makes the halo's exchange, and puts each part in its place in the margins."""

    def __init__(self, halo: Halo, widths: list[_Widths]) -> None:
        self.halo, self.widths, self.dims = halo, widths, [rows.dim for rows in halo.results]
        self.shapes = [_shapes(halo.shape, self.dims, widths, back) for back in (False, True)]
        self.repeated = [part for part in halo.plan.kept if self._target(part)]
        """This rank's own rows that also stand outside the tensor, as with reflected or circular padding."""
        self.targets: list[Any] = [self._target(part) for part in (*halo.received, *self.repeated)]
        self.sources: list[Any] = [self._source(part) for part in (*halo.sent, *self.repeated)]

    def _target(self, part: HaloBlock) -> tuple[int, Box] | None:
        """Return a part's place in the margins of the last dim along which it lies outside the piece, if any."""
        pairs = zip(part.target, self.widths, strict=True)
        box = [rows._replace(start=rows.start + w.offset - w.before) for rows, w in pairs]
        for i, (rows, w) in reversed(list(enumerate(zip(box, self.widths, strict=True)))):
            if not 0 <= rows.start < w.rows:
                return self._place(box, i, rows.start + w.before - (w.rows if rows.start > 0 else 0))
        return None

    def _source(self, part: HaloBlock) -> tuple[int, Box] | None:
        """Return the place of a part's gradient, along the first dim in which it lies in the piece's head or tail."""
        named = {rows.dim: rows for rows in part.source}
        box = [named.get(dim, Rows(dim, 0, w.rows)) for dim, w in zip(self.dims, self.widths, strict=True)]
        for i, (rows, w) in enumerate(zip(box, self.widths, strict=True)):
            if rows.stop <= w.head or rows.start >= w.rows - w.tail:
                return self._place(box, i, rows.start + (0 if rows.stop <= w.head else w.head + w.tail - w.rows))
        return None

    def _place(self, box: list[Rows], i: int, start: int) -> tuple[int, Box]:
        """Translate a `box` of the piece's rows into tensor `i`, where it begins at `start` along that dim."""
        starts = [rows.start + w.before * (j < i) for j, (rows, w) in enumerate(zip(box, self.widths, strict=True))]
        starts[i] = start
        return i, tuple(rows._replace(start=at) for rows, at in zip(box, starts, strict=True))

    def fetch(self, x: Tensor) -> Transfer:
        def placed(rows: Tensor) -> Tensor:
            packed = x.new_full(_packed(self.shapes[0]), self.halo.fill)
            margins = _unpacked(packed, self.shapes[0])
            values = self.halo.arrivals(rows) + [cut(x, part.source) for part in self.repeated]
            for (i, box), value in zip(self.targets, values, strict=True):
                cut(margins[i], box).copy_(value)
            return packed

        return self.halo.fetch(x).then(placed)

    def send_gradients(self, grad: Tensor) -> Transfer:
        """Start turning the gradient of what the windows read into what the peers add to the piece's head and tail."""

        def placed(rows: Tensor) -> Tensor:
            packed = grad.new_zeros(_packed(self.shapes[1]))
            edges = _unpacked(packed, self.shapes[1])
            values = self.halo.returned_gradients(rows) + [source_gradient(grad, part) for part in self.repeated]
            for (i, box), value in zip(self.sources, values, strict=True):
                cut(edges[i], box).add_(value)
            return packed

        return self.halo.return_gradients(grad).then(placed)


@lru_cache(maxsize=1024)
def _exchange_of(static: StaticHalo, *numbers: int) -> _MarginExchange:
    count = len(static.specs) * len(_Widths._fields)
    return _MarginExchange(halo_of(static, *numbers[count:]), _widths_in(numbers[:count]))


def _start(
    step: Callable[[_MarginExchange, Tensor], Transfer], static: StaticHalo, x: Tensor, numbers: list[int]
) -> Transfer:
    return step(_exchange_of(static, *numbers), x)
