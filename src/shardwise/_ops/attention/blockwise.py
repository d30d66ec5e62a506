"""Blockwise attention runs tile by tile, as one differentiable op. Backward fetches the keys again, so none is saved.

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
from shardwise._layout import Layout, MeshInfo, Shape, StaticLayout
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.attention import passes
from shardwise._ops.attention.kernels import AttentionKernel
from shardwise._ops.attention.masks import Masking, MaskPattern, ResolvedPattern
from shardwise._ops.attention.operands import OperandPlan
from shardwise._ops.attention.ring_matmul import ring_product
from shardwise._ops.attention.schedule import RingGroup, ring_group_for
from shardwise._ops.attention.tiles import Dropout, Scores, SoftmaxState, TileContext, finite
from shardwise._ops.pieces import accumulation_dtype
from shardwise._refusal import refusal
from shardwise._tensor.local import from_local, to_local, whole
from shardwise._tensor.spec import dense_spec, order_of
from shardwise._torch.attention import CUDNN
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import is_any_autocast_enabled
from shardwise._torch.functions import make_apply
from shardwise._torch.tracing import is_traced


class AttentionConfig(NamedTuple):
    """The config says what an attention call computes, independently of how its operands are split."""

    pattern: MaskPattern
    causal: bool
    scale: float | None
    backends: tuple[int, ...]
    """These fused kernels may be used, and the best comes first."""
    dropout: float = 0.0
    fused_dropout: bool = False
    loses_swamped_sums: bool = False
    """This is true if one process would run the CPU's fused backward, which loses the sum of a swamped row."""
    method: str = ""
    """This text tells `shardwise.trace` how the work is shared out."""
    kernel: AttentionKernel | None = None
    """An external kernel replaces `backends`. It is pickled into graphs, and its tiles must need no bias."""
    sinks: bool = False
    """If true, the last extra has an attention sink for each head: a score with value 0 and no gradient."""


class BlockwiseOp(NamedTuple):
    """This is the static part of a blockwise call, and so all that a compiled graph is specialised on.

    Its methods take `tensors` and `numbers`. The tensors are q, k, v, the pattern's extras, the seed of fused dropout,
    and the noise of any dropout. The numbers are those that `RingGroup` takes.
    """

    ndim: int
    rows: StaticLayout
    keys: StaticLayout
    """This layout has the splits of the keys' sequence, and no others."""
    config: AttentionConfig
    trainable: tuple[int, ...]
    """These are the positions of the extras that need a gradient."""

    def ring_group(self, q: Tensor, numbers: list[int]) -> RingGroup:
        return ring_group_for(self.ndim, self.rows, self.keys, tuple(numbers), q.shape[-1], q.is_cpu)

    def masking(self, ring: RingGroup, tensors: Sequence[Tensor]) -> Masking:
        # Noise that was drawn beforehand has this rank's rows only.
        may_offload = not (self.config.dropout and tensors[-1].dtype is torch.bool)
        return self.config.pattern.resolve(ring, self._extras(tensors), self.config.causal, may_offload)

    def _extras(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors[3 : len(tensors) - bool(self.config.dropout) - self.config.fused_dropout]

    def with_resolved_mask(self, tensors: Sequence[Tensor], numbers: list[int]) -> tuple["BlockwiseOp", list[Tensor]]:
        """Return an op and tensors with the mask resolved, so that an eager backward need not analyse it again."""
        tensors = [waited(x) for x in tensors]
        masking = self.masking(self.ring_group(tensors[0], numbers), tensors)
        # Without extras nothing is saved, since a checkpoint's second run may find that a deferred mask has memory.
        saved = masking.masks if (extras := self._extras(tensors)) else ()
        pattern = ResolvedPattern(masking._replace(masks=()) if saved else masking, bool(saved))
        op = self._replace(config=self.config._replace(pattern=pattern))
        return op, [*tensors[:3], *(saved or extras), *tensors[3 + len(extras) :]]

    def tile_context(self, ring: RingGroup, tensors: Sequence[Tensor], fusable: bool, forward: bool) -> TileContext:
        """Collect what the tiles of one pass share, and decide whether they may use fused kernels."""
        config, q, masking = self.config, tensors[0], self.masking(ring, tensors)
        swamps = masking.swamps and (forward or not config.loses_swamped_sums)
        # A CUDA graph would replay the seeds of its capture, whereas it draws the key anew.
        seed = tensors[-2] if config.fused_dropout and not is_capturing(q.device) else None
        # No kernel gives a mask's gradient, and dropout must draw in the same way in both passes.
        learns = bool(self.trainable) and (not forward or seed is not None)
        unfused = swamps or learns or masking.modify or (config.dropout and seed is None) or not fusable
        backends = () if unfused or config.dropout == 1 else config.backends
        if masking.irregular and len(backends) > 1:  # cuDNN builds a graph for each new shape
            backends = tuple(backend for backend in backends if backend != CUDNN)
        scale = 1 / math.sqrt(max(q.shape[-1], 1)) if config.scale is None else config.scale
        dropout = Dropout(config.dropout, tensors[-1], seed) if config.dropout else None
        extras = self._extras(tensors)
        return TileContext(
            ring.shape, ring.batch, masking, extras, config.causal, scale, dropout, backends, config.kernel
        )

    def forward_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        """Return empty tensors for the result, and for each row's max and sum."""
        q, _, v = tensors[:3]
        statistics = [q.new_empty(*q.shape[:-1], 1, dtype=accumulation_dtype(q.dtype)) for _ in range(2)]
        return [q.new_empty(*q.shape[:-1], v.shape[-1]), *statistics]

    def forward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        ring = self.ring_group(tensors[0], numbers)
        context = self.tile_context(ring, tensors, fusable=True, forward=True)
        if OBSERVERS and self.config.method:
            notify_choice("; ".join(filter(None, [self.config.method, context.masking.schedule.summary])))
        state = passes.forward_pass(context, *tensors[:3])
        if ring.partial_layout.partials:
            state = passes.merge_across_ranks(state, ring.shape[:-1], ring.partial_layout)
        if self.config.sinks:
            state.merge(SoftmaxState(state.row_sum.new_zeros(()), context.extras[-1], state.row_sum.new_ones(())))
        out, row_max, row_sum = self.forward_shapes(tensors, numbers)
        torch.div(state.values, _nonzero(state.row_sum), out=out)
        return [out, row_max.copy_(state.row_max), row_sum.copy_(state.row_sum)]

    def backward_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        inputs = tensors[numbers[0] :]
        return [x.new_empty(x.shape) for x in (*inputs[:3], *(inputs[3 + i] for i in self.trainable))]

    def backward(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        """Return the gradients of q, k, v and the trainable extras.

        Before the op's own tensors come those that `Scores.gradients` takes as `given`. The first number counts them.
        """
        (grad, out, row_max, row_sum, *lse_grad), inputs = tensors[: numbers[0]], tensors[numbers[0] :]
        context = self.tile_context(
            self.ring_group(inputs[0], numbers[1:]), inputs, fusable=not lse_grad, forward=False
        )
        trainable = {
            i: torch.zeros_like(inputs[3 + i], dtype=accumulation_dtype(inputs[3 + i].dtype)) for i in self.trainable
        }
        given = grad, out, finite(row_max), _nonzero(row_sum), *lse_grad
        found = *passes.backward_pass(context, inputs[0], inputs[1], inputs[2], given, trainable), *trainable.values()
        return [empty.copy_(x) for empty, x in zip(self.backward_shapes(tensors, numbers), found, strict=True)]

    def differentiable_backward(
        self, grad: Tensor, row_max: Tensor, tensors: Sequence[Tensor], numbers: list[int]
    ) -> list[Tensor | None] | None:
        """Do `backward` for `create_graph=True`, keeping this rank's scores. Return None where that is unsupported."""
        # Aliases, since the inputs may be one tensor or depend on one another.
        inputs, ring = [x.view_as(x) for x in tensors], self.ring_group(tensors[0], numbers)
        context = self.tile_context(ring, inputs, fusable=False, forward=False)
        partial_layout, row_max = ring.partial_layout, finite(row_max)
        by_index = context.masking.seen or context.masking.modify
        if not ring.same_batch or self.config.fused_dropout or by_index or context.kernel is not None:
            return None
        (q, k, v), masks = inputs[:3], context.masking.masks
        scores = Scores(context, ring.row_places[ring.rank], q, masks[0] if masks else None)
        rows, merging, count = partial_layout.reduced, [axis for axis, _ in partial_layout.partials], ring.shape[-1]
        with torch.autocast(grad.device.type, enabled=False):
            if ring.axes:
                score, mix = (partial(ring_product, n, layout=ring.keys, count=count) for n in ("scores", "mix"))
                both = scores.differentiable_sums(row_max, slice(0, count), k, v, score, mix)
            else:
                both = scores.differentiable_sums(
                    row_max, ring.key_places[0], k, v, lambda q, k: q @ k.mT, torch.matmul
                )
                both = linear_move(both, (*ring.shape[:-1], both.shape[-1]), partial_layout, rows, merging, True)
            out = (both[..., :-1] / _nonzero(both[..., -1:])).to(grad.dtype)
            # The ranks that merge all have the result, and each takes an equal share of its gradient.
            spec = dense_spec((*ring.shape[:-1], grad.shape[-1]), None, grad.dtype, rows, False)
            share = to_local(from_local(grad, rows, rows, spec), rows, partial_layout) / rows.mesh.count(merging)
            found = iter(torch.autograd.grad(out, [x for x in inputs if x.requires_grad], share, create_graph=True))
        return [next(found) if x.requires_grad else None for x in inputs[: 3 + len(self.trainable)]]


def _nonzero(row_sum: Tensor) -> Tensor:
    """Make the sums safe to divide by. A row that sees no key has a sum of 0."""
    return row_sum.masked_fill(row_sum == 0, 1)


class _Attention(Function):
    """This Function returns the result and, with `statistics`, each row's log-sum-exp and max."""

    @staticmethod
    def forward(
        ctx: Any,
        op: BlockwiseOp,
        numbers: list[int],
        conform: Callable[[Tensor], Tensor],
        statistics: bool,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        op, tensors = (op, list(inputs)) if any(map(is_traced, inputs)) else op.with_resolved_mask(inputs, numbers)
        out, row_max, row_sum = run_multi_step(
            "attention", MultiStepOp(op.forward, op.forward_shapes), tensors, numbers
        )
        out = conform(out)  # so that the next op, which saves it too, saves the same memory
        ctx.op, ctx.numbers = op, numbers
        ctx.save_for_backward(out, row_max, row_sum, *tensors)
        ctx.set_materialize_grads(False)
        if not statistics:
            return (out,)
        detached_max = row_max.clone()
        ctx.mark_non_differentiable(detached_max)
        return out, row_max + row_sum.log(), detached_max

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None = None, _: None = None) -> Any:
        (out, row_max, row_sum, *tensors), op = ctx.saved_tensors, ctx.op
        grad, found = torch.zeros_like(out) if grad is None else whole(grad), None
        if torch.is_grad_enabled() and lse_grad is None:
            found = op.differentiable_backward(grad, row_max, tensors, ctx.numbers)
        given = [grad, out, row_max, row_sum, *([] if lse_grad is None else [whole(lse_grad)])]
        found = found or _gradients(op, [len(given), *ctx.numbers], *given, *tensors)
        by_input = dict(zip((0, 1, 2, *(3 + i for i in op.trainable)), found, strict=True))
        return tuple(by_input.get(i - 4) for i in range(len(ctx.needs_input_grad)))


class _Gradients(Function):
    """Backward is a Function too, so that differentiating it gives a clear error."""

    @staticmethod
    def forward(ctx: Any, op: BlockwiseOp, numbers: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        multi_step = MultiStepOp(op.backward, op.backward_shapes)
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


def blockwise_attention(
    shape: Shape,
    rows: Layout,
    keys: Layout,
    config: AttentionConfig,
    tensors: Sequence[Tensor],
    numbers: Sequence[int] = (),
    conform: Callable[[Tensor], Tensor] = Tensor.contiguous,
    statistics: bool = False,
) -> tuple[Tensor, ...]:
    """Compute this rank's piece of attention, whose whole score matrix has `shape`.

    `rows` and `keys` are the layouts of the queries and the keys. `tensors` are those of a `BlockwiseOp`, and `numbers`
    those of the pattern. `conform` gives the result its strides.
    """
    ndim = len(shape)
    q, k, v = (with_dims(x, ndim) for x in tensors[:3])
    q, keys = q.expand(*rows.local_shape(shape)[:-1], -1), keys.with_splits(keys.on(ndim - 2))
    trainable = tuple(i for i, x in enumerate(tensors[3:]) if x.requires_grad and torch.is_grad_enabled())
    op = BlockwiseOp(ndim, rows.static, keys.static, config, trainable)
    numbers = [*shape, *rows.flat_sizes, *keys.flat_sizes, *numbers]
    return _attention(op, numbers, conform, statistics, q, k, v, *tensors[3:])


def with_dims(x: Tensor, ndim: int) -> Tensor:
    """Put dims of size 1 in front of `x` until it has `ndim` dims."""
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x


def as_under_autocast(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Cast the operands as autocast would for torch's own attention."""
    device = operands[0].device.type
    if is_any_autocast_enabled() and torch.is_autocast_enabled(device):
        return [x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in operands]
    return operands


class AttentionPlan:
    """The plan reshards q, k and v, and joins the results, for `flex_attention`, `varlen_attn` and other kernels.

    It serves all calls with operands like the given ones, whose last dims are the heads, the tokens and the width.
    """

    def __init__(self, mesh: MeshInfo, operands: Sequence[Tensor], sparse: bool, traced: bool) -> None:
        (q, k, v), self._traced = operands, traced
        self.shape = *q.shape[:-1], k.shape[-2]
        """This is the shape of the whole score matrix."""
        plan = OperandPlan(mesh, self.shape, operands, grouped=True, sparse=sparse)
        self.strategy, self.reshard, self._result_shape = plan.strategy, plan.reshard, (*q.shape[:-1], v.shape[-1])
        self.order = order_of(q.shape, q.stride()) if guard_or_false(q.stride(-1) == 1) else None
        """This is the order of the result's dims in memory."""

    def run(
        self,
        config: AttentionConfig,
        operands: Sequence[Tensor],
        extras: Sequence[Tensor],
        numbers: Sequence[int],
        statistics: int,
    ) -> list[Tensor]:
        """Run blockwise attention. Return the result and the first `statistics` of each row's log-sum-exp and max."""
        strategy = self.strategy
        tensors, config = [*self.reshard(*operands), *extras], config._replace(method=strategy.method)
        conform = dense_spec(self._result_shape, self.order, tensors[0].dtype, strategy.rows, self._traced).conform
        out, *rows = blockwise_attention(
            self.shape, strategy.rows, strategy.keys, config, tensors, numbers, conform, statistics > 0
        )
        return [self.result(out), *(self.statistic(x.squeeze(-1), strategy.result_layout) for x in rows[:statistics])]

    def result(self, local: Tensor) -> Tensor:
        """Join the ranks' local results into a tensor that is split like the queries."""
        return self._joined(local, self._result_shape, self.order, self.strategy.result_layout)

    def statistic(self, local: Tensor, layout: Layout) -> Tensor:
        """Join a local tensor with one number for each row into a tensor with `layout`."""
        return self._joined(local, self.shape[:-1], None, layout)

    def _joined(self, local: Tensor, shape: Shape, order: Shape | None, layout: Layout) -> Tensor:
        rows, spec = self.strategy.rows, dense_spec(tuple(shape), order, local.dtype, layout, self._traced)
        return from_local(local, rows, rows, spec, layout.is_whole)
