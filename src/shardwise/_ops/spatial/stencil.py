"""The one way to run a convolution, a pooling or an enlargement on a piece and its halo, forward and backward.

The op runs on a large piece as it is, while the halo travels. That gives all results but those at the cuts, which are
computed again from a thin *strip* of rows and overwritten, so that half precision rounds them once. A small piece is
joined with its halo instead, which takes fewer kernels, and so is a piece in a graph, whose compiler fuses the copy.
Both ways make the same exchange, so each rank chooses alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise._comm.buffers import memory_format_of
from shardwise._comm.halo import Halo, Recipe, cut, exchange_halo, halo_adjoint, source_gradient
from shardwise._comm.margins import Margins
from shardwise._comm.transfer import Transfer
from shardwise._compat.checkpoints import outside_checkpoints
from shardwise._compat.dispatcher import applier
from shardwise._lowering.call import Call
from shardwise._ops.spatial.room import padded_to
from shardwise._ops.spatial.windows import Windows
from shardwise._sharding import Shape
from shardwise._sharding.halo import Box, Rows
from shardwise._sharding.sizes import guard_or_false, statically_known_true

COPY_BYTES = 1 << 20
"""Up to this size, copying a piece into its halo costs less than computing the edges apart."""
WEIGHT_COPIES = 3
"""A strip costs as much as so many copies of the weight, forward and backward together, however thin it is."""


class Kernel(Protocol):
    """An op on plain tensors, with all its arguments but the tensors."""

    def forward(self, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        """The result, and for a maximum its indices."""

    def backward(self, grad: Tensor, x: Any, shape: Shape, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        """The gradients of the input, which has `shape`, and of the weights. `saved` is the weight or the indices.

        `x` is None unless the op has a weight, or a second derivative is to come.
        """


class Local(NamedTuple):
    """A kernel for some rows of the input."""

    kernel: Kernel
    made: Box = ()
    """The rows of the whole result that it gives, where those may be more than were asked for."""
    taps: Box = ()
    """The part of the weight that it takes."""


class Stencil(NamedTuple):
    """What a family of ops tells `slider` about itself. Rows are numbered as in the whole tensors."""

    local: Callable[[Box, Box | None], Local | None]
    """From results and rows of the input, to the kernel that gives those results if all other rows are padding.

    It may answer None, unless the rows are None too. That stands for exactly the rows that the results read.
    """
    reaches: Sequence[tuple[int, int]] | None
    """What `Margins` needs to know, if the op can tell."""
    weight_bytes: int = 0
    on_halo: Callable[[Box, Box], Local] | None = None
    """For a convolution, `local` for a part of the halo alone. Its gradients are added to those of the piece."""
    keeps_input: bool = True
    """Whether torch's own autograd node saves the input."""
    gives_indices: bool = False
    """Whether the caller wants the indices of a maximum. Those count the rows of the piece joined with its halo."""


class _Step(NamedTuple):
    """A kernel on an input of `shape`, and the `crop` that leaves the results that were asked for."""

    kernel: Kernel
    shape: Shape
    crop: Box
    padding: list[int]
    """The argument of `pad` that undoes the crop."""
    taps: Box

    @staticmethod
    def of(local: Local | None, results: Box, shape: Shape) -> "_Step":
        assert local is not None
        crop, padding = [], [0] * 2 * len(shape)
        for made, rows in zip(local.made, results, strict=False):
            if not statically_known_true(made.length == rows.length):
                crop.append(Rows(rows.dim, rows.start - made.start, rows.length))
                padding[-2 * rows.dim - 2], padding[-2 * rows.dim - 1] = crop[-1].start, made.stop - rows.stop
        return _Step(local.kernel, shape, tuple(crop), padding, local.taps)

    def forward(self, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        found = self.kernel.forward(x, *weights)
        return (cut(found[0], self.crop), *found[1:]) if self.crop else found

    def backward(self, grad: Tensor, x: Tensor | None, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        grad = torch.constant_pad_nd(grad, self.padding) if self.crop else grad
        return self.kernel.backward(grad, x, self.shape, saved, wanted)


class _Strip(NamedTuple):
    """The results at one cut, counted from this rank's first, and the input that they read.

    With a 3 x 3 convolution, the row from the rank above affects result row 0 only. That reads a strip of 3 rows.
    """

    results: Rows
    recipe: Recipe
    step: _Step
    redone: list[Rows]
    """For an op without a weight, the rows whose gradient is taken from the strip: in the piece, and in the strip."""


class _Edges(NamedTuple):
    """How the op runs without a copy of the piece."""

    interior: _Step
    strips: list[_Strip]
    arrivals: list[tuple[Box, _Step]]
    """For a convolution, the results that read each part of the halo, and the step from that part to them."""


class _Plan(NamedTuple):
    """It outlives the call, so it leaves out the functions of the `Stencil`, which may hold the call's tensors."""

    halo: Halo
    joined: _Step
    edges: _Edges | None
    overlaps: bool
    """Whether the weight's gradient is worth a call of its own, during which the halo's gradient travels."""
    has_weight: bool
    keeps_input: bool
    gives_indices: bool


def slider(call: Call, windows: Windows, stencil: Stencil, dtype: torch.dtype) -> Callable[..., Any]:
    """A function from a piece of `dtype`, and any weights, to this rank's result, or to that and its indices."""
    halo, results = windows.halo, windows.halo.results
    joined = _Step.of(stencil.local(results, None), results, halo.extended)
    traits = bool(stencil.on_halo), stencil.keeps_input, stencil.gives_indices

    def by_autograd(step: _Step, read: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
        wanted = slice(None) if stencil.gives_indices else 0
        return lambda x, *weights: step.forward(read(x), *weights)[wanted]

    if not call.traced:
        size, interior = math.prod(halo.shape) * dtype.itemsize, _interior(halo, stencil)
        if interior and not interior.crop and not halo.plan.axes:
            return by_autograd(interior, partial(cut, box=()))
        if windows.own_rows is not None:
            return by_autograd(joined, windows.read)
        edges = None
        if interior:  # joining copies the piece three times in a step, and a crop copies the result and its gradient
            crops = (bool(joined.crop) - bool(interior.crop)) * math.prod(call.output.shape) / call.x.numel()
            edges = _edges(halo, stencil, interior) if size * (3 + 2 * crops) > _cost_of_strips(halo, stencil) else None
        return partial(_slide, _Plan(halo, joined, edges, size > COPY_BYTES, *traits))

    margins = Margins.of(halo, stencil.reaches) if stencil.reaches and windows.own_rows is None else None
    if margins is None:
        return by_autograd(joined, windows.read)
    if all(guard_or_false(w.head + w.tail == 0) for w in margins.widths) and not stencil.gives_indices:
        # Windows of one row. The rows after the last one give no more results, so they can stay.
        pairs = zip(results, margins.widths, strict=True)
        box = [Rows(r.dim, w.offset, w.rows - w.offset) for r, w in pairs if not statically_known_true(w.offset == 0)]
        return by_autograd(joined, partial(cut, box=tuple(box)))
    if not stencil.keeps_input:  # the compiler takes an enlargement apart, and fuses the backward of the parts
        return by_autograd(joined, lambda x: exchange_halo(x, margins, None))
    return partial(_slide, _Plan(margins, joined, None, True, *traits))


class _InRoom(Halo):
    """A halo along one dim, for a buffer that has the piece as its `own` rows and room for the rest."""

    def __init__(self, halo: Halo, own: Rows) -> None:
        vars(self).update(vars(halo))
        self.of_piece, self.own = halo, own

    def fetch(self, x: Tensor) -> Transfer:
        def filled(rows: Tensor) -> Tensor:
            for part, value in zip(self.received, self.arrivals(rows), strict=True):
                _overwrite(x, part.target[0], value)
            return rows

        return super().fetch(x.narrow(*self.own)).then(filled)

    def join(self, x: Tensor, rows: Tensor, memory_format: Any = None, strip: Recipe | None = None) -> Tensor:
        return super().join(x.narrow(*self.own), rows, memory_format, strip) if strip else x

    def start_adjoint(self, joined: Tensor, memory_format: Any = None) -> Transfer:
        def added(rows: Tensor) -> Tensor:
            self.add_returned(joined.narrow(*self.own), rows)
            return joined

        return self.return_gradients(joined).then(added)


def slider_in_room(halo: Halo, stencil: Stencil, dtype: torch.dtype) -> tuple[Rows, range, Callable[..., Any]] | None:
    """For a convolution in eager code: the arguments of `take_room`, and a `slider` for the buffer that it gives."""
    if len(halo.results) != 1 or not halo.plan.axes or not halo.plan.kept or halo.plan.gaps:
        return None
    (piece,), (spec,) = _piece(halo), halo.halo_specs
    own, length = _within(piece, spec.read_by(halo.results[0])), halo.extended[piece.dim]
    joined = _Step.of(stencil.local(halo.results, None), halo.results, halo.extended)
    size = math.prod(halo.shape) * dtype.itemsize
    edges = _edges(halo, stencil, joined) if 3 * size > _cost_of_strips(halo, stencil) else None
    plan = _Plan(_InRoom(halo, own), joined, edges, size > COPY_BYTES, True, True, False)
    return own, range(length, length + spec.step), partial(_slide, plan)


def _cost_of_strips(halo: Halo, stencil: Stencil) -> int:
    """In bytes that could be copied instead."""
    strips = min(len(halo.received), 2 * len(halo.results))
    return strips and 3 * COPY_BYTES + WEIGHT_COPIES * stencil.weight_bytes * strips


def _piece(halo: Halo) -> Box:
    return tuple(Rows(s.source.dim, s.source.start(halo.mesh), s.source.size(halo.mesh)) for s in halo.halo_specs)


def _interior(halo: Halo, stencil: Stencil) -> _Step | None:
    """The op on the piece as it is, if the kernel can line its windows up with this rank's results."""
    specs = halo.halo_specs
    if stencil.gives_indices or not all(spec.source.size(halo.mesh) and spec.result.size(halo.mesh) for spec in specs):
        return None
    local = stencil.local(halo.results, _piece(halo))
    return local and _Step.of(local, halo.results, halo.shape)


def _edges(halo: Halo, stencil: Stencil, interior: _Step) -> _Edges | None:
    """None if the piece is so thin that one strip would need the halos of both its ends."""
    specs, results, piece, strips, arrivals = halo.halo_specs, halo.results, _piece(halo), [], []
    if len(specs) > 1 and halo.received and not stencil.on_halo:
        return None
    reads = [spec.read_by(rows) for spec, rows in zip(specs, results, strict=True)]
    for i, (spec, own, read) in enumerate(zip(specs, piece, reads, strict=True)):
        starts = [read.start + part.target[i].start for part in halo.received]
        for is_front in {start < own.start for start in starts if not own.start <= start < own.stop}:
            start, stop = (read.start, own.start) if is_front else (own.stop, read.stop)
            edge = spec.readers(Rows(own.dim, start, stop - start), results[i])
            # Without a weight, the gradient of all rows that these results read is redone. Others read those rows too.
            redone = spec.read_by(edge)
            edge = edge if stencil.on_halo else spec.readers(redone, results[i])
            strip, box = spec.read_by(edge), (*results[:i], edge, *results[i + 1 :])
            if strip.stop > own.stop if is_front else strip.start < own.start:
                return None
            recipe = halo.strip(_within(strip, read))
            if sum(source == 0 for source, _ in recipe.parts) != 1 and not stencil.on_halo:
                return None  # the padding repeats some of the piece's rows
            start, stop = max(redone.start, own.start), min(redone.stop, own.stop)
            places = [_within(Rows(own.dim, start, stop - start), outer) for outer in (own, strip)]
            step = _Step.of(stencil.local(box, None), box, recipe.shape)
            strips.append(_Strip(_within(edge, results[i]), recipe, step, places))
    for part in halo.received if stencil.on_halo else ():
        rows = tuple(at._replace(start=at.start + read.start) for at, read in zip(part.target, reads, strict=True))
        box = tuple(spec.readers(*pair) for spec, *pair in zip(specs, rows, results, strict=True))
        step = _Step.of(stencil.on_halo(box, rows), box, part.shape)  # type: ignore[misc]
        arrivals.append((tuple(map(_within, box, results)), step))
    return _Edges(interior, strips, arrivals)


def _within(rows: Rows, outer: Rows) -> Rows:
    return rows._replace(start=rows.start - outer.start)


class _Slide(torch.autograd.Function):
    """Keeps the piece and its halo for backward, and no copy of the two joined."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, *weights: Tensor) -> Any:
        halo, joined, edges, *_ = ctx.plan = plan
        arriving, ctx.order = halo.fetch(x), memory_format_of(x)
        if edges is None:
            rows = arriving.wait()
            y, *indices = joined.forward(halo.join(x, rows, ctx.order), *weights)
        else:
            y, *indices = edges.interior.forward(x, *weights)
            rows = arriving.wait()
            for strip in edges.strips:
                values, *more = strip.step.forward(halo.join(x, rows, ctx.order, strip.recipe), *weights)
                _overwrite(y, strip.results, values)
                indices += more
        ctx.save_for_backward(x if plan.keeps_input else None, rows, *weights[:1], *indices)
        if not plan.gives_indices:
            return y
        ctx.set_materialize_grads(False)  # or the indices would get zeros too
        ctx.zeros = partial(torch.zeros, y.shape, dtype=y.dtype, device=y.device)
        return y, *indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> Any:  # type: ignore[override]
        grad = ctx.zeros() if grad is None else grad  # the peers may have a gradient, and wait for this rank's
        (x, rows, *saved), (halo, joined, edges, overlaps, has_weight, *_) = ctx.saved_tensors, ctx.plan
        ctx.maybe_clear_saved_tensors()
        wanted, count = (*ctx.needs_input_grad[1:], False, False)[:3], len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            return (None, *_differentiable(ctx.plan, grad, x, rows, saved, wanted))[:count]
        if edges and not has_weight:
            return None, _overwritten_at_edges(halo, edges, grad, rows, saved)
        if edges and type(halo) is not _InRoom:
            return (None, *_added_at_edges(halo, edges, grad, x, rows, saved, wanted))[:count]
        x = halo.join(x, rows, ctx.order) if has_weight else None
        if overlaps and wanted[0] and wanted[1]:
            returning = halo.start_adjoint(joined.backward(grad, x, saved, (True, False, False))[0], ctx.order)
            _, *others = joined.backward(grad, x, saved, (False, *wanted[1:]))
            return (None, returning.wait(), *others)[:count]
        of_joined, *others = joined.backward(grad, x, saved, wanted)
        del x, saved  # the adjoint makes one more tensor of the piece's size
        return (None, halo.start_adjoint(of_joined, ctx.order).wait() if wanted[0] else None, *others)[:count]


_slide = applier(_Slide, direct=True)


def _overwrite(y: Tensor, rows: Rows, values: Tensor) -> None:
    """A selective checkpoint may keep `y`, and refuses one that has changed. Writing the same rows again is harmless.

    So its dispatch mode must neither count this write, nor skip it when it computes `y` again.
    """
    with outside_checkpoints():
        y.data.narrow(*rows).copy_(values)


def _differentiable(
    plan: _Plan, grad: Tensor, x: Any, rows: Tensor, saved: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """The gradients, by ops that autograd records. Pooling reads `x` too, as it does on a rank without a halo."""
    halo = plan.halo
    if isinstance(halo, _InRoom):
        of_x, *others = _differentiable(
            plan._replace(halo=halo.of_piece), grad, x.narrow(*halo.own), rows, saved, wanted
        )
        return padded_to(of_x, halo.own, x.shape[halo.own.dim]) if wanted[0] else None, *others
    x = None if x is None else exchange_halo(x, halo, rows)
    if plan.edges and saved and not plan.has_weight:  # the saved indices are those of the interior and the strips
        saved = plan.joined.forward(x.detach())[1:]
    of_joined, *others = plan.joined.backward(grad, x, saved, wanted)
    return halo_adjoint(of_joined, halo) if wanted[0] else None, *others


def _added_at_edges(
    halo: Halo, edges: _Edges, grad: Tensor, x: Tensor, rows: Tensor, saved: list[Tensor], wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """A convolution's gradients. The piece and each part of the halo add their own share to the weight's."""
    at_edges = [
        step.backward(cut(grad, box), value, [cut(saved[0], step.taps)], (*wanted[:2], False))
        for (box, step), value in zip(edges.arrivals, halo.arrivals(rows), strict=True)
    ]
    returning = wanted[0] and halo.give_back(rows, [grads[0] for grads in at_edges])
    of_x, of_weight, of_bias = edges.interior.backward(grad, x, saved, wanted)
    if wanted[1]:
        for (_, step), grads in zip(edges.arrivals, at_edges, strict=True):
            cut(of_weight, step.taps).add_(grads[1])
    return halo.add_returned(of_x, returning.wait()) if returning else None, of_weight, of_bias


def _overwritten_at_edges(halo: Halo, edges: _Edges, grad: Tensor, rows: Tensor, saved: list[Tensor]) -> Tensor:
    """The gradient of an op without a weight. `saved` is empty, or has the indices of the interior and each strip."""
    at_edges = [
        strip.step.backward(grad.narrow(*strip.results), None, saved[i : i + 1], (True,))[0]
        for i, strip in enumerate(edges.strips, 1)
    ]
    leaving = {
        source: source_gradient(of_strip, part)
        for strip, of_strip in zip(edges.strips, at_edges, strict=True)
        for source, part in strip.recipe.parts
        if source
    }
    returning = halo.give_back(rows, [leaving[source] for source in sorted(leaving)])
    (of_x,) = edges.interior.backward(grad, None, saved[:1], (True,))
    for strip, of_strip in zip(edges.strips, at_edges, strict=True):
        of_x.narrow(*strip.redone[0]).copy_(of_strip.narrow(*strip.redone[1]))
    return halo.add_returned(of_x, returning.wait())
