"""Attention tile by tile, as one differentiable call. Backward fetches the keys again, so that none is kept.

Along a mesh axis that splits the keys but not the queries, no keys travel: the ranks merge their results.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._collectives.adjoint import linear_move
from shardwise._comm.async_tensor import waited
from shardwise._comm.observers import OBSERVERS, notify_choice
from shardwise._graph.multi_step_op import MultiStepOp, run_multi_step
from shardwise._layout import Layout, Shape, StaticLayout
from shardwise._ops.attention import passes
from shardwise._ops.attention.dropout import Dropout
from shardwise._ops.attention.kernels import Kernel
from shardwise._ops.attention.masks import Masking, Opened, Pattern
from shardwise._ops.attention.merging import merged
from shardwise._ops.attention.ring_products import ring_product
from shardwise._ops.attention.team import Team, team_of
from shardwise._ops.attention.tiles import Scores, Setup, Softmax, finite
from shardwise._ops.pieces import accumulator
from shardwise._refusal import refusal
from shardwise._tensor.local import from_local, to_local, whole
from shardwise._tensor.spec import dense_spec
from shardwise._torch.attention import CUDNN
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.functions import make_apply
from shardwise._torch.tracing import is_traced


class Recipe(NamedTuple):
    """What is computed, whatever the split."""

    pattern: Pattern
    causal: bool
    scale: float | None
    backends: tuple[int, ...]
    """The fused kernels that may be used, the best first."""
    dropout: float = 0.0
    fused_dropout: bool = False
    rounds_totals: bool = False
    """Whether one process has the CPU's fused backward, which loses the total of a row whose bias swamps it."""
    method: str = ""
    """How the work is shared out, for `shardwise.trace`."""
    kernel: Kernel | None = None
    """The user's own, in place of `backends`. It is pickled into graphs. The pattern's tiles must need no bias."""
    sinks: bool = False
    """Whether the last extra has one more score for each head, whose key has a value of 0. It gets no gradient."""


class Job(NamedTuple):
    """All that a graph is specialised on. Its numbers are those of a `Team`.

    Its tensors are q, k, v, the extras of the pattern, the seed of fused dropout, and the noise of any dropout.
    """

    ndim: int
    rows: StaticLayout
    keys: StaticLayout
    """The splits of the keys' rows, and no others."""
    recipe: Recipe
    learned: tuple[int, ...]
    """The extras that need a gradient."""

    def team(self, q: Tensor, numbers: list[int]) -> Team:
        return team_of(self.ndim, self.rows, self.keys, tuple(numbers), q.shape[-1], q.is_cpu)

    def masking(self, team: Team, tensors: Sequence[Tensor]) -> Masking:
        # Noise that was drawn beforehand has this rank's rows only.
        movable = not (self.recipe.dropout and tensors[-1].dtype is torch.bool)
        return self.recipe.pattern.opened(team, self._extras(tensors), self.recipe.causal, movable)

    def _extras(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors[3 : len(tensors) - bool(self.recipe.dropout) - self.recipe.fused_dropout]

    def opened(self, tensors: Sequence[Tensor], numbers: list[int]) -> tuple["Job", list[Tensor]]:
        """In eager code, the job and the tensors with which backward need not look at a mask again."""
        tensors = [waited(x) for x in tensors]
        masking = self.masking(self.team(tensors[0], numbers), tensors)
        # Without extras nothing is saved, since a checkpoint's second run may find that a deferred mask has memory.
        saved = masking.masks if (extras := self._extras(tensors)) else ()
        pattern = Opened(masking._replace(masks=()) if saved else masking, bool(saved))
        job = self._replace(recipe=self.recipe._replace(pattern=pattern))
        return job, [*tensors[:3], *(saved or extras), *tensors[3 + len(extras) :]]

    def setup(self, team: Team, tensors: Sequence[Tensor], fusable: bool, forward: bool) -> Setup:
        recipe, q, masking = self.recipe, tensors[0], self.masking(team, tensors)
        swamps = masking.swamps and (forward or not recipe.rounds_totals)
        # A CUDA graph would replay the seeds of its capture, whereas it draws the key anew.
        seed = tensors[-2] if recipe.fused_dropout and not is_capturing(q.device) else None
        # No kernel gives a mask's gradient, and dropout must draw in the same way in both passes.
        learns = bool(self.learned) and (not forward or seed is not None)
        unfused = swamps or learns or masking.modify or (recipe.dropout and seed is None) or not fusable
        backends = () if unfused or recipe.dropout == 1 else recipe.backends
        if masking.irregular and len(backends) > 1:  # cuDNN builds a graph for each new shape
            backends = tuple(backend for backend in backends if backend != CUDNN)
        scale = 1 / math.sqrt(max(q.shape[-1], 1)) if recipe.scale is None else recipe.scale
        dropout = Dropout(recipe.dropout, tensors[-1], seed) if recipe.dropout else None
        extras = self._extras(tensors)
        return Setup(team.shape, team.batch, masking, extras, recipe.causal, scale, dropout, backends, recipe.kernel)

    def forward_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        """The result, and each row's peak and total."""
        q, _, v = tensors[:3]
        statistics = [q.new_empty(*q.shape[:-1], 1, dtype=accumulator(q.dtype)) for _ in range(2)]
        return [q.new_empty(*q.shape[:-1], v.shape[-1]), *statistics]

    def forward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        team = self.team(tensors[0], numbers)
        setup = self.setup(team, tensors, fusable=True, forward=True)
        if OBSERVERS and self.recipe.method:
            notify_choice("; ".join(filter(None, [self.recipe.method, setup.masking.schedule.summary])))
        state = passes.attend(setup, *tensors[:3])
        if team.terms.partials:
            state = merged(state, team.shape[:-1], team.terms)
        if self.recipe.sinks:
            state.add(Softmax(state.total.new_zeros(()), setup.extras[-1], state.total.new_ones(())))
        out, peak, total = self.forward_shapes(tensors, numbers)
        torch.div(state.values, _nonzero(state.total), out=out)
        return [out, peak.copy_(state.peak), total.copy_(state.total)]

    def backward_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        inputs = tensors[numbers[0] :]
        return [x.new_empty(x.shape) for x in (*inputs[:3], *(inputs[3 + i] for i in self.learned))]

    def backward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        """The first number counts the tensors before the job's own, which are `given` to `Scores.gradients`."""
        (grad, out, peak, total, *lse_grad), inputs = tensors[: numbers[0]], tensors[numbers[0] :]
        setup = self.setup(self.team(inputs[0], numbers[1:]), inputs, fusable=not lse_grad, forward=False)
        learned = {i: torch.zeros_like(inputs[3 + i], dtype=accumulator(inputs[3 + i].dtype)) for i in self.learned}
        given = grad, out, finite(peak), _nonzero(total), *lse_grad
        found = *passes.gradients(setup, inputs[0], inputs[1], inputs[2], given, learned), *learned.values()
        return [blank.copy_(x) for blank, x in zip(self.backward_shapes(tensors, numbers), found, strict=True)]

    def differentiable_backward(
        self, grad: Tensor, peak: Tensor, tensors: Sequence[Tensor], numbers: list[int]
    ) -> list[Tensor | None] | None:
        """`backward` for `create_graph=True`, which keeps this rank's scores. None where there is no such thing."""
        # Aliases, since the inputs may be one tensor or depend on one another.
        inputs, team = [x.view_as(x) for x in tensors], self.team(tensors[0], numbers)
        setup, terms, peak = self.setup(team, inputs, fusable=False, forward=False), team.terms, finite(peak)
        by_index = setup.masking.seen or setup.masking.modify
        if not team.same_batch or self.recipe.fused_dropout or by_index or setup.kernel is not None:
            return None
        (q, k, v), masks = inputs[:3], setup.masking.masks
        scores = Scores(setup, team.row_places[team.here], q, masks[0] if masks else None)
        rows, merging, count = terms.reduced, [axis for axis, _ in terms.partials], team.shape[-1]
        with torch.autocast(grad.device.type, enabled=False):
            if team.axes:
                score, mix = (partial(ring_product, n, layout=team.keys, count=count) for n in ("scores", "mix"))
                both = scores.written_out(peak, slice(0, count), k, v, score, mix)
            else:
                both = scores.written_out(peak, team.key_places[0], k, v, lambda q, k: q @ k.mT, torch.matmul)
                both = linear_move(both, (*team.shape[:-1], both.shape[-1]), terms, rows, merging, True)
            out = (both[..., :-1] / _nonzero(both[..., -1:])).to(grad.dtype)
            # The ranks that merge all have the result, and each takes an equal share of its gradient.
            spec = dense_spec((*team.shape[:-1], grad.shape[-1]), None, grad.dtype, rows, False)
            share = to_local(from_local(grad, rows, rows, spec), rows, terms) / rows.mesh.count(merging)
            found = iter(torch.autograd.grad(out, [x for x in inputs if x.requires_grad], share, create_graph=True))
        return [next(found) if x.requires_grad else None for x in inputs[: 3 + len(self.learned)]]


def _nonzero(total: Tensor) -> Tensor:
    """A row that sees no key has a total of 0."""
    return total.masked_fill(total == 0, 1)


class _Attention(Function):
    """The result. With `statistics`, also each row's log-sum-exp and its peak."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, numbers: list[int], conform: Callable[[Tensor], Tensor], statistics: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        job, tensors = (job, list(inputs)) if any(map(is_traced, inputs)) else job.opened(inputs, numbers)
        out, peak, total = run_multi_step("attention", MultiStepOp(job.forward, job.forward_shapes), tensors, numbers)
        out = conform(out)  # so that the next op, which saves it too, saves the same memory
        ctx.job, ctx.numbers = job, numbers
        ctx.save_for_backward(out, peak, total, *tensors)
        ctx.set_materialize_grads(False)
        if not statistics:
            return (out,)
        highest = peak.clone()
        ctx.mark_non_differentiable(highest)
        return out, peak + total.log(), highest

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None = None, _: None = None) -> Any:
        (out, peak, total, *tensors), job = ctx.saved_tensors, ctx.job
        grad, found = torch.zeros_like(out) if grad is None else whole(grad), None
        if torch.is_grad_enabled() and lse_grad is None:
            found = job.differentiable_backward(grad, peak, tensors, ctx.numbers)
        given = [grad, out, peak, total, *([] if lse_grad is None else [whole(lse_grad)])]
        found = found or _gradients(job, [len(given), *ctx.numbers], *given, *tensors)
        by_input = dict(zip((0, 1, 2, *(3 + i for i in job.learned)), found, strict=True))
        return tuple(by_input.get(i - 4) for i in range(len(ctx.needs_input_grad)))


class _Gradients(Function):
    @staticmethod
    def forward(ctx: Any, job: Job, numbers: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        multi_step = MultiStepOp(job.backward, job.backward_shapes)
        return tuple(run_multi_step("attention backward", multi_step, tensors, numbers))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise refusal(
            "This attention has no second derivative. scaled_dot_product_attention has one, with two exceptions. With "
            "dropout, call shardwise.set_attention(fused_dropout=False). If one mesh dim splits the keys' sequence and "
            "also a dim of the queries that the keys are broadcast along, split the queries along their sequence."
        )


_attention = make_apply(_Attention)
_gradients = make_apply(_Gradients)


def attend_in_blocks(
    shape: Shape,
    rows: Layout,
    keys: Layout,
    recipe: Recipe,
    tensors: Sequence[Tensor],
    numbers: Sequence[int] = (),
    conform: Callable[[Tensor], Tensor] = Tensor.contiguous,
    statistics: bool = False,
) -> tuple[Tensor, ...]:
    """This rank's `rows` of the results, for scores of `shape`. `tensors` are a `Job`'s, `numbers` the pattern's."""
    ndim = len(shape)
    q, k, v = (with_dims(x, ndim) for x in tensors[:3])
    q, keys = q.expand(*rows.local_shape(shape)[:-1], -1), keys.with_splits(keys.on(ndim - 2))
    learned = tuple(i for i, x in enumerate(tensors[3:]) if x.requires_grad and torch.is_grad_enabled())
    job, numbers = Job(ndim, rows.static, keys.static, recipe, learned), [*rows.flat_sizes, *keys.flat_sizes, *numbers]
    return _attention(job, [*shape, *numbers], conform, statistics, q, k, v, *tensors[3:])


def with_dims(x: Tensor, ndim: int) -> Tensor:
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x
