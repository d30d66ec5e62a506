"""The autograd Function that runs a convolution, a pool or an enlargement on a piece and its halo, in one of two ways.

The op runs on a large piece as it is, while the halo travels. That gives all results but those at the cuts, which are
computed again from a thin *strip* of rows and overwritten, so that half precision rounds them once. A small piece is
joined with its halo instead, which takes fewer kernels, and so is a piece in a graph, whose compiler fuses the copy.
Both ways make the same exchange, so each rank chooses alone, in `stencil.py`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise._collectives.halo import Halo, JoinPlan, cut, exchange_halo, halo_adjoint, source_gradient
from shardwise._comm.buffers import memory_format_of
from shardwise._comm.transfer import Transfer
from shardwise._layout import Shape
from shardwise._layout.halo import Box, Rows
from shardwise._layout.sizes import statically_known_true
from shardwise._ops.spatial.halo_buffer import padded_to
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.functions import make_apply


class WindowKernel(Protocol):
    """An op on plain tensors, with all its arguments but the tensors."""

    def forward(self, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        """Return the result, and for a maximum also its indices."""

    def backward(self, grad: Tensor, x: Any, shape: Shape, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        """Return the gradients of the input, which has `shape`, and of the weights.

        `saved` has the weight or the indices. `x` is None unless the op has a weight, or a second derivative is to
        come.
        """


class LocalKernel(NamedTuple):
    """A kernel whose padding and other arguments have been adapted to some rows of the input."""

    kernel: WindowKernel
    made: Box = ()
    """The rows of the whole result that the kernel gives, where those may be more than were asked for."""
    taps: Box = ()
    """The part of the weight that the kernel takes. An empty box is all of it."""


class CroppedKernel(NamedTuple):
    """A kernel for an input of `shape`, followed by the `crop` that leaves the results that were asked for."""

    kernel: WindowKernel
    shape: Shape
    crop: Box
    padding: list[int]
    """The argument of `pad` that undoes the crop."""
    taps: Box

    @staticmethod
    def of(local: LocalKernel | None, results: Box, shape: Shape) -> "CroppedKernel":
        assert local is not None
        crop, padding = [], [0] * 2 * len(shape)
        for made, rows in zip(local.made, results, strict=False):
            if not statically_known_true(made.length == rows.length):
                crop.append(Rows(rows.dim, rows.start - made.start, rows.length))
                padding[-2 * rows.dim - 2], padding[-2 * rows.dim - 1] = crop[-1].start, made.stop - rows.stop
        return CroppedKernel(local.kernel, shape, tuple(crop), padding, local.taps)

    def forward(self, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        found = self.kernel.forward(x, *weights)
        return (cut(found[0], self.crop), *found[1:]) if self.crop else found

    def backward(self, grad: Tensor, x: Tensor | None, saved: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        grad = torch.constant_pad_nd(grad, self.padding) if self.crop else grad
        return self.kernel.backward(grad, x, self.shape, saved, wanted)


class EdgeStrip(NamedTuple):
    """The results at one cut, counted from this rank's first, and the input that they read.

    With a 3 x 3 convolution, the row from the rank above affects result row 0 only. That reads a strip of 3 rows.
    """

    results: Rows
    recipe: JoinPlan
    """How to put the strip together from the piece and the halo."""
    step: CroppedKernel
    redone: list[Rows]
    """For an op without a weight, the rows whose gradient comes from the strip, counted in the piece and in it."""


class StripPlan(NamedTuple):
    """How the op runs without a copy of the piece: on the piece as it is, and then on a strip at each cut."""

    interior: CroppedKernel
    strips: list[EdgeStrip]
    arrivals: list[tuple[Box, CroppedKernel]]
    """For a convolution, the results that read each part of the halo, and the kernel from that part to them."""


class StencilPlan(NamedTuple):
    """All that `run_stencil` needs. It is part of a cached program, so it holds none of a call's tensors."""

    halo: Halo
    joined: CroppedKernel
    """The kernel for the piece joined with its halo."""
    edges: StripPlan | None
    """The plan with strips, or None if the piece is joined with its halo."""
    overlaps: bool
    """Whether the weight's gradient is worth a call of its own, during which the halo's gradient travels."""
    has_weight: bool
    keeps_input: bool
    gives_indices: bool


class BufferedHalo(Halo):
    """A halo along one dim that is received straight into a halo buffer, which has the piece as its `own` rows."""

    def __init__(self, halo: Halo, own: Rows) -> None:
        vars(self).update(vars(halo))
        self.of_piece, self.own = halo, own

    def fetch(self, x: Tensor) -> Transfer:
        def filled(rows: Tensor) -> Tensor:
            for part, value in zip(self.received, self.arrivals(rows), strict=True):
                _overwrite(x, part.target[0], value)
            return rows

        return super().fetch(x.narrow(*self.own)).then(filled)

    def join(self, x: Tensor, rows: Tensor, memory_format: Any = None, strip: JoinPlan | None = None) -> Tensor:
        return super().join(x.narrow(*self.own), rows, memory_format, strip) if strip else x

    def start_adjoint(self, joined: Tensor, memory_format: Any = None) -> Transfer:
        def added(rows: Tensor) -> Tensor:
            self.add_returned(joined.narrow(*self.own), rows)
            return joined

        return self.return_gradients(joined).then(added)


class _StencilFunction(torch.autograd.Function):
    """Runs a `StencilPlan`. It saves the piece and its halo for backward, and no copy of the two joined."""

    @staticmethod
    def forward(ctx: Any, plan: StencilPlan, x: Tensor, *weights: Tensor) -> Any:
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
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> Any:
        grad = ctx.zeros() if grad is None else grad  # the peers may have a gradient, and wait for this rank's
        (x, rows, *saved), (halo, joined, edges, overlaps, has_weight, *_) = ctx.saved_tensors, ctx.plan
        ctx.maybe_clear_saved_tensors()
        wanted, count = (*ctx.needs_input_grad[1:], False, False)[:3], len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            return (None, *_differentiable_backward(ctx.plan, grad, x, rows, saved, wanted))[:count]
        if edges and not has_weight:
            return None, _backward_overwriting_edges(halo, edges, grad, rows, saved)
        if edges and type(halo) is not BufferedHalo:
            return (None, *_backward_adding_edges(halo, edges, grad, x, rows, saved, wanted))[:count]
        x = halo.join(x, rows, ctx.order) if has_weight else None
        if overlaps and wanted[0] and wanted[1]:
            returning = halo.start_adjoint(joined.backward(grad, x, saved, (True, False, False))[0], ctx.order)
            _, *others = joined.backward(grad, x, saved, (False, *wanted[1:]))
            return (None, returning.wait(), *others)[:count]
        of_joined, *others = joined.backward(grad, x, saved, wanted)
        del x, saved  # the adjoint makes one more tensor of the piece's size
        return (None, halo.start_adjoint(of_joined, ctx.order).wait() if wanted[0] else None, *others)[:count]


run_stencil = make_apply(_StencilFunction, direct=True)
"""`run_stencil(plan, piece, *weights)` returns this rank's result, and its indices if the plan gives them."""


def _overwrite(y: Tensor, rows: Rows, values: Tensor) -> None:
    """Copy `values` into the `rows` of `y`, unseen by autograd and by checkpoints.

    A selective checkpoint may keep `y`, and refuses one that has changed. Writing the same rows again is harmless, so
    its dispatch mode must neither count this write, nor skip it when it computes `y` again.
    """
    with outside_checkpoints():
        y.data.narrow(*rows).copy_(values)


def _differentiable_backward(
    plan: StencilPlan, grad: Tensor, x: Any, rows: Tensor, saved: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """Compute the gradients by ops that autograd records, for a second derivative.

    Pooling reads `x` too, as it does on a rank without a halo.
    """
    halo = plan.halo
    if isinstance(halo, BufferedHalo):
        of_x, *others = _differentiable_backward(
            plan._replace(halo=halo.of_piece), grad, x.narrow(*halo.own), rows, saved, wanted
        )
        return padded_to(of_x, halo.own, x.shape[halo.own.dim]) if wanted[0] else None, *others
    x = None if x is None else exchange_halo(x, halo, rows)
    if plan.edges and saved and not plan.has_weight:  # the saved indices are those of the interior and the strips
        saved = plan.joined.forward(x.detach())[1:]
    of_joined, *others = plan.joined.backward(grad, x, saved, wanted)
    return halo_adjoint(of_joined, halo) if wanted[0] else None, *others


def _backward_adding_edges(
    halo: Halo, edges: StripPlan, grad: Tensor, x: Tensor, rows: Tensor, saved: list[Tensor], wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """Compute a convolution's gradients. The piece and each part of the halo add their share to the weight's."""
    at_edges = [
        step.backward(cut(grad, box), value, [cut(saved[0], step.taps)], (*wanted[:2], False))
        for (box, step), value in zip(edges.arrivals, halo.arrivals(rows), strict=True)
    ]
    returning = wanted[0] and halo.send_gradients(rows, [grads[0] for grads in at_edges])
    of_x, of_weight, of_bias = edges.interior.backward(grad, x, saved, wanted)
    if wanted[1]:
        for (_, step), grads in zip(edges.arrivals, at_edges, strict=True):
            cut(of_weight, step.taps).add_(grads[1])
    return halo.add_returned(of_x, returning.wait()) if returning else None, of_weight, of_bias


def _backward_overwriting_edges(
    halo: Halo, edges: StripPlan, grad: Tensor, rows: Tensor, saved: list[Tensor]
) -> Tensor:
    """Compute the gradient of an op without a weight, with the rows at the cuts taken from the strips.

    `saved` is empty, or has the indices of the interior and of each strip.
    """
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
    returning = halo.send_gradients(rows, [leaving[source] for source in sorted(leaving)])
    (of_x,) = edges.interior.backward(grad, None, saved[:1], (True,))
    for strip, of_strip in zip(edges.strips, at_edges, strict=True):
        of_x.narrow(*strip.redone[0]).copy_(of_strip.narrow(*strip.redone[1]))
    return halo.add_returned(of_x, returning.wait())
