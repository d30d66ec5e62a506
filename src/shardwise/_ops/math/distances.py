"""`cdist` between two sets of points that are split over the same ranks.

The result is split by the first set's points. The pieces of the second are passed to each rank one at a time, and again
in backward, so no rank holds that set whole, or keeps any piece but its own.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._collectives.send_plan import shift
from shardwise._dispatch.call import Call
from shardwise._dispatch.pattern import Pattern
from shardwise._dispatch.registry import DimLabels, decomposition
from shardwise._graph.multi_step_op import run_multi_step_single
from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.arranging import axes_on, with_split
from shardwise._layout.sizes import cuts_of
from shardwise._ops.pieces import accumulation_dtype, own_piece, shared_piece, wrap_result
from shardwise._ops.rules import rule
from shardwise._tensor.local import layout_on
from shardwise._torch.functions import make_apply

_PAIRS = Pattern("... p _, ... q _ -> ... p q")
_IF_MANY, _ALWAYS, _NEVER = range(3)
"""The values of `compute_mode`, which says when to use a matrix product."""
_BY_PRODUCT_ABOVE = 25
"""Torch takes Euclidean distances from a matrix product if either set has more points than this."""


def _share_an_axis(call: Call) -> bool:
    a, b = (set(axes_on(o.layout, [o.tensor.ndim - 2])) for o in call.operands)
    return bool(a & b)


def cdist_labels(call: Call) -> DimLabels | None:
    return None if _share_an_axis(call) else _PAIRS(call)


rule("cdist _cdist_forward", cdist_labels, takes_empty=True)


@decomposition("cdist _cdist_forward")
def distances(call: Call) -> Any:
    if not _share_an_axis(call):
        return NotImplemented
    # A shape-only run of `cdist` itself would branch on the numbers of points.
    kernel = Call(torch.ops.aten._cdist_forward.default, (*call.args[:2], call["p"], call["compute_mode"]), {})
    mesh, batch = call.mesh, kernel.output.shape[:-2]
    a, b = (o.tensor.expand(*batch, *o.tensor.shape[-2:]) for o in call.operands)
    if torch.is_autocast_enabled(a.device.type):
        a, b = a.to(accumulation_dtype(a.dtype)), b.to(accumulation_dtype(b.dtype))
    if a.dtype is not b.dtype:
        raise RuntimeError(f"cdist: both sets must have one dtype, but got {a.dtype} and {b.dtype}")
    ours, theirs, dim = layout_on(mesh, a), layout_on(mesh, b), len(batch)
    kept = Layout(mesh, tuple(s for s in ours.splits if s.dim < dim and not set(s.axes) & set(axes_on(theirs, [dim]))))

    def by_points(layout: Layout, size: int, over: set[int]) -> Layout:
        axes, split = tuple(sorted(over - kept.split_axes)), layout.plain_split(dim)
        stays = split is not None and split.axes == axes
        return with_split(kept, split if split and stays else Split.chunked(dim, axes, size, mesh))

    rows = by_points(ours, a.shape[dim], ours.split_axes | theirs.split_axes)
    columns = by_points(theirs, b.shape[dim], theirs.split_axes)
    ring = _CdistRing(mesh, columns.on(dim)[0].axes, call["p"], call["compute_mode"] or _IF_MANY)
    counts = (a.shape[dim], *columns.on(dim)[0].sizes)
    return wrap_result(call, _distances(own_piece(a, rows), shared_piece(b, columns, rows), ring, counts), rows)


class _CdistRing(NamedTuple):
    """The ranks that pass the second set round, and the op's settings.

    Unlike attention's ring, this one is open to autograd, which gives the second derivatives.
    """

    mesh: MeshInfo
    axes: tuple[int, ...]
    p: float
    mode: int

    def by_product(self, counts: list[int]) -> bool:
        """Return whether one process would use a matrix product.

        `counts` has the size of the first set, and then those of the second set's pieces.
        """
        many = max(counts[0], sum(counts[1:])) > _BY_PRODUCT_ABOVE
        return self.p == 2 and (self.mode == _ALWAYS or (self.mode == _IF_MANY and many))

    def pieces(self, b: Tensor, sizes: list[int]) -> Iterator[tuple[int, slice, Tensor]]:
        """Yield the step at which each piece of the second set comes, its columns in the result, and the piece."""
        here, cuts = self.mesh.index(self.axes), cuts_of(sizes)
        for step in range(len(sizes)):
            owner = (here - step) % len(sizes)
            yield step, slice(cuts[owner], cuts[owner + 1]), self.shifted(b, step, sizes[owner])

    def shifted(self, points: Tensor, step: int, count: int) -> Tensor:
        """Send `points` to the rank `step` places on, and get `count` points from the one as far back."""
        return shift(points, self.mesh, self.axes, step, count) if step else points


def _measure(ring: _CdistRing, tensors: list[Tensor], counts: list[int]) -> Tensor:
    """Return the distances from this rank's points of the first set to all points of the second."""
    a, b = tensors
    found, mode = a.new_empty(*a.shape[:-1], sum(counts[1:])), _ALWAYS if ring.by_product(counts) else _NEVER
    for _, columns, points in ring.pieces(b, counts[1:]):
        found[..., columns] = torch.ops.aten.cdist(a, points, ring.p, mode)
    return found


def _gradients(ring: _CdistRing, tensors: list[Tensor], counts: list[int]) -> Tensor:
    """Return the gradients of both pieces, concatenated. They are differentiable where torch's own are."""
    grad, a, b, found = tensors
    of_a, of_b = torch.zeros_like(a), torch.zeros_like(b)
    gradient = _gradient_by_product if ring.by_product(counts) else partial(_gradient, p=ring.p)
    for step, columns, points in ring.pieces(b, counts[1:]):
        weights, lengths = grad[..., columns], found[..., columns]
        of_a = of_a + gradient(weights, a, points, lengths)
        of_b = of_b + ring.shifted(gradient(weights.mT, points, a, lengths.mT), -step, b.shape[-2])
    return torch.cat([of_a, of_b], -2).contiguous()


def _gradient(grad: Tensor, a: Tensor, b: Tensor, lengths: Tensor, p: float) -> Tensor:
    grad, a, b, lengths = (x.contiguous() for x in (grad, a, b, lengths))
    return torch.ops.aten._cdist_backward(grad, a, b, p, lengths)


def _gradient_by_product(grad: Tensor, a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    ratio = (grad / lengths.masked_fill(lengths == 0, 1)).masked_fill(lengths == 0, 0)
    return a * ratio.sum(-1, keepdim=True) - ratio @ b


class _Distances(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, ring: _CdistRing, counts: tuple[int, ...]) -> Tensor:
        shape = (*a.shape[:-1], sum(counts[1:]))
        found = run_multi_step_single("cdist", partial(_measure, ring), [a, b], counts, shape)
        ctx.ring, ctx.numbers = ring, counts
        ctx.save_for_backward(a, b, found)
        return found

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b, found = ctx.saved_tensors
        sizes, ring = [a.shape[-2], b.shape[-2]], ctx.ring
        shape = (*a.shape[:-2], sum(sizes), a.shape[-1])
        both = run_multi_step_single(
            "cdist backward", partial(_gradients, ring), [grad, a, b, found], ctx.numbers, shape
        )
        return *(part.clone(memory_format=torch.contiguous_format) for part in both.split(sizes, -2)), None, None


_distances = make_apply(_Distances)
