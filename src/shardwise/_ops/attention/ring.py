"""Attention block by block, while K and V go round a ring. Backward sends them round again, so none is kept.

Along a mesh axis that splits the keys but not the queries, nothing goes round: the ranks merge their results.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.adjoint import linear_move
from shardwise._comm.groups import MESHES
from shardwise._comm.move import move
from shardwise._comm.multi_step_op import MultiStepOp, perform
from shardwise._comm.refusal import refusal
from shardwise._comm.ring import Ring
from shardwise._compat.dispatcher import applier
from shardwise._ops.attention.ring_products import ring_product
from shardwise._ops.attention.tiles import Scores, Softmax, finite
from shardwise._ops.pieces import accumulator
from shardwise._sharding import Layout, Outline, Shape
from shardwise._sharding.arranging import axes_on
from shardwise._tensor.local import from_local, to_local, whole
from shardwise._tensor.spec import dense_spec


class Job(NamedTuple):
    """All that a graph is specialised on. Its numbers are the scores' shape, and those of the two layouts."""

    ndim: int
    rows: Outline
    keys: Outline
    """The splits of the keys' rows, and no others."""
    masked: bool
    causal: bool
    dropout: float
    scale: float | None
    learns_mask: bool

    def opened(self, tensors: Sequence[Tensor], numbers: list[int]) -> tuple[Scores, Ring, Layout]:
        """`tensors` are q, k, v, and the mask and the noise if there are any. The layout is that of local results."""
        mesh, rest = MESHES[self.rows.mesh], iter(numbers)
        shape = tuple(islice(rest, self.ndim))
        rows, keys = self.rows.filled(mesh, rest), self.keys.filled(mesh, rest)
        mask, noise = tensors[3] if self.masked else None, tensors[-1] if self.dropout else None
        return (
            Scores(shape, rows, tensors[0], mask, noise, self.causal, self.dropout, self.scale),
            Ring(tuple(sorted(keys.split_axes & rows.split_axes)), keys, self.ndim - 2, shape[-1]),
            rows.summed_over(keys.split_axes - rows.split_axes),
        )

    def forward_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        """The result, and each row's peak and total."""
        q, _, v = tensors[:3]
        statistics = [q.new_empty(*q.shape[:-1], 1, dtype=accumulator(q.dtype)) for _ in range(2)]
        return [q.new_empty(*q.shape[:-1], v.shape[-1]), *statistics]

    def forward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        scores, ring, terms = self.opened(tensors, numbers)
        out, peak, total = self.forward_shapes(tensors, numbers)
        state = Softmax(torch.zeros_like(out, dtype=peak.dtype), peak.fill_(-torch.inf), total.zero_())
        kernel = scores.kernel_for(tensors[2], forward=True)
        for place, (k, v) in ring.visits(*tensors[1:3]):
            scores.attend(state, place, k, v, kernel)
        if terms.partials:
            state = _merged(state, scores.shape[:-1], terms)
        total = state.total.masked_fill(state.total == 0, 1).contiguous()
        return [torch.div(state.values, total, out=out), finite(state.peak), total]

    def backward_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in tensors[4 : 7 + self.learns_mask]]

    def backward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        """`tensors` are the gradient, then the results of `forward`, then its arguments."""
        grad, result, inputs = tensors[0], Softmax(*tensors[1:4]), tensors[4:]
        scores, ring, _ = self.opened(inputs, numbers)
        q_grad = torch.zeros_like(inputs[0], dtype=scores.wide)
        mask_grad = torch.zeros_like(inputs[3], dtype=scores.wide) if self.learns_mask else None
        kernel = None if self.learns_mask else scores.kernel_for(inputs[2], forward=False)

        def terms() -> Iterator[Tensor]:
            for place, (k, v) in ring.visits(*inputs[1:3]):
                yield scores.gradients(grad, result, place, k, v, kernel, q_grad, mask_grad)

        found = [q_grad, *ring.sums(terms()).split([x.shape[-1] for x in inputs[1:3]], -1)]
        found += [] if mask_grad is None else [mask_grad]
        return [blank.copy_(x) for blank, x in zip(self.backward_shapes(tensors, numbers), found, strict=True)]

    def differentiable_backward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor | None] | None:
        """`backward` for `create_graph=True`. It keeps this rank's scores. None if the ring's ranks differ in batch."""
        # Aliases, since the inputs may be one tensor or depend on one another.
        grad, peak, inputs = tensors[0], tensors[2], [x.view_as(x) for x in tensors[4:]]
        scores, ring, terms = self.opened(inputs, numbers)
        if not set(ring.axes) <= set(axes_on(terms, [ring.dim])):
            return None
        rows, k, v, merging = terms.reduced, inputs[1], inputs[2], [axis for axis, _ in terms.partials]
        with torch.autocast(grad.device.type, enabled=False):
            if ring.axes:
                score, mix = (partial(ring_product, n, layout=ring.layout, count=ring.size) for n in ("scores", "mix"))
                both = scores.written_out(peak, slice(0, ring.size), k, v, score, mix)
            else:
                both = scores.written_out(peak, ring.places()[0], k, v, lambda q, k: q @ k.mT, torch.matmul)
                both = linear_move(both, (*scores.shape[:-1], both.shape[-1]), terms, rows, merging, True)
            total = both[..., -1:]
            out = (both[..., :-1] / total.masked_fill(total == 0, 1)).to(grad.dtype)
            # The ranks that merge all have the result, and each takes an equal share of its gradient.
            spec = dense_spec((*scores.shape[:-1], grad.shape[-1]), None, grad.dtype, rows, False)
            share = to_local(from_local(grad, rows, rows, spec), rows, terms) / rows.mesh.count(merging)
            found = iter(torch.autograd.grad(out, [x for x in inputs if x.requires_grad], share, create_graph=True))
        return [next(found) if x.requires_grad else None for x in inputs]


def _merged(state: Softmax, rows: Shape, terms: Layout) -> Softmax:
    peaks = terms._replace(partials=tuple((axis, "max") for axis, _ in terms.partials))
    state.lower(move(state.peak, (*rows, 1), peaks, terms.reduced))
    both = torch.cat([state.values, state.total], -1)
    both = move(both, (*rows, both.shape[-1]), terms, terms.reduced)
    return Softmax(both[..., :-1], state.peak, both[..., -1:])


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, job: Job, numbers: list[int], conform: Callable[[Tensor], Tensor], *tensors: Tensor
    ) -> Tensor:
        out, peak, total = perform("attention", MultiStepOp(job.forward, job.forward_shapes), tensors, numbers)
        out = conform(out)  # so that the next op, which saves it too, saves the same memory
        ctx.job, ctx.numbers = job, numbers
        ctx.save_for_backward(out, peak, total, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        tensors = [whole(grad), *ctx.saved_tensors]
        found = ctx.job.differentiable_backward(tensors, ctx.numbers) if torch.is_grad_enabled() else None
        found = found or _gradients(ctx.job, ctx.numbers, *tensors)
        return None, None, None, *found, *[None] * (len(ctx.needs_input_grad) - 3 - len(found))


class _Gradients(Function):
    @staticmethod
    def forward(ctx: Any, job: Job, numbers: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        multi_step = MultiStepOp(job.backward, job.backward_shapes)
        return tuple(perform("attention backward", multi_step, tensors, numbers))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise refusal(
            "scaled_dot_product_attention has no second derivative where one mesh dim splits the keys' sequence and "
            "also a dim of the queries that the keys are broadcast along. Split the queries along their sequence."
        )


_attention = applier(_Attention)
_gradients = applier(_Gradients)


def attend_in_blocks(
    shape: Shape,
    rows: Layout,
    keys: Layout,
    pieces: Sequence[Tensor],
    noise: Tensor | None,
    conform: Callable[[Tensor], Tensor],
    *,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """This rank's `rows` of the result, for scores of `shape`. `pieces` are of q, k, v and any mask."""
    ndim, masked = len(shape), len(pieces) == 4
    q, *rest = (x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x for x in pieces)
    q = q.expand(*rows.local_shape(shape)[:-1], -1)
    keys = keys.with_splits(keys.on(ndim - 2))
    job = Job(ndim, rows.outline, keys.outline, masked, causal, dropout, scale, masked and pieces[3].requires_grad)
    numbers = [*shape, *rows.numbers, *keys.numbers]
    return _attention(job, numbers, conform, q, *rest, *([] if noise is None else [noise]))  # type: ignore[no-any-return]
