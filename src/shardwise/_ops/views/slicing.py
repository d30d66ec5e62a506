"""Views of a part of a tensor, and their gradients."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import DimLabels, ViewPlan, decomposition, lowering
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import axes_on, one_range_each, with_split
from shardwise._layout.sizes import bounded, guard_or_false, statically_known_true
from shardwise._ops.pieces import own_piece, wrap_result
from shardwise._ops.rules import LabelList, along, rearranging, rule, view_rule
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.spec import Spec
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.dispatcher import skipping_interception
from shardwise._torch.functions import make_apply

aten = torch.ops.aten


def unfold_labels(call: Call, labels: LabelList) -> LabelList:
    return [*(None if dim == call["dimension"] % len(labels) else dim for dim in range(len(labels))), None]


def diagonal_labels(call: Call, labels: LabelList) -> LabelList:
    return [label for label in labels if label not in (labels[call["dim1"]], labels[call["dim2"]])] + [None]


def gradient_of(view: Any, sizes: str) -> Any:
    """Return the rule of a view's backward op, given the view's labels. Its argument `sizes` is the viewed shape."""

    def relate(call: Call) -> DimLabels:
        labels: LabelList = list(range(len(call[sizes])))
        return DimLabels([view(call, list(labels))], [labels])

    return relate


def slice_labels(call: Call, labels: LabelList) -> LabelList:
    labels[call["dim"]] = None
    return labels


def select_labels(call: Call, labels: LabelList) -> LabelList:
    del labels[call["dim"]]
    return labels


def unfold_backward_labels(call: Call, labels: LabelList) -> LabelList:
    return slice_labels(call, labels) + [None] if labels else [None]


view_rule("slice split split_with_sizes select unbind", along("dim"))
view_rule("unfold", rearranging(unfold_labels))
view_rule("diagonal", rearranging(diagonal_labels))
rule("slice_backward", gradient_of(slice_labels, "input_sizes"), size="input_sizes", takes_empty=True)
rule("select_backward", gradient_of(select_labels, "input_sizes"), size="input_sizes", takes_empty=True)
rule("diagonal_backward", gradient_of(diagonal_labels, "input_sizes"), size="input_sizes", takes_empty=True)
rule("unfold_backward", gradient_of(unfold_backward_labels, "input_sizes"), size="input_sizes", takes_empty=True)


def _slice_of(layout: Layout, split: Split, start: int | None, count: int, step: int) -> tuple[Layout, int, int]:
    """Return the layout of `count` rows from `start` on, and where this rank's rows start and end in its piece."""
    total, mesh = split.total, layout.mesh
    start = 0 if start is None else bounded(start + total if guard_or_false(start < 0) else start, 0, total)
    part, size = split.recut(count, -start, 1, step), split.size(mesh)
    first = bounded(start + part.start(mesh) * step - split.start(mesh), 0, size)
    last = (
        first + part.size(mesh)
        if statically_known_true(step == 1)
        else bounded(first + part.size(mesh) * step, 0, size)
    )
    for bound in (first >= 0, part.size(mesh) >= 0, first <= last, last <= size):
        torch._check(bound)
    return with_split(layout, part), first, last


@lowering("slice")
def slice_across(call: Call) -> ViewPlan:
    shape, dim, step = tuple(call.x.shape), call["dim"] % call.x.ndim, call["step"]
    if statically_known_true(call.output.shape[dim] == shape[dim]):
        return ViewPlan([call.layout], aten.alias.default)
    layout, split = one_range_each(call.layout, dim, shape[dim])
    part, first, last = _slice_of(layout, split, call["start"], call.output.shape[dim], step)
    moved = None if layout is call.layout else (shape, layout)
    return ViewPlan([part], lambda local: aten.slice.Tensor(local, dim, first, last, step), moved)


def _splits(x: Any, dim: int) -> bool:
    return type(x) is ShardTensor and dim % (x.ndim or 1) in x._spec.split_dims


@decomposition("slice", "first", when=lambda x, dim=0, *_: x.requires_grad and _splits(x, dim))
def remember_layout(call: Call) -> Any:
    """Slice, and note the input's layout on the autograd node.

    Autograd tells `slice_backward` the shape that was sliced, but not how it was split.
    """
    if call.is_below_autograd:
        return NotImplemented
    with skipping_interception():
        result = call.op(*call.args, **call.kwargs)
    if torch.is_grad_enabled():
        result.grad_fn.metadata["shardwise"] = call.layout.reduced
    return result


def _remembered_layout() -> Layout | None:
    node = current_autograd_node()
    return node.metadata.get("shardwise") if node is not None else None


@decomposition("slice_backward", "first", when=lambda *_: _remembered_layout() is not None)
def back_to_remembered_layout(call: Call) -> Any:
    """Give a slice's gradient the layout that the input had, even where the op's rule would apply.

    The gradient of one row lies on one rank, where the rule would pad it to the global size.
    """
    return slice_backward(call)


@decomposition("slice_backward")
def slice_backward(call: Call) -> Any:
    shape, layout = call["input_sizes"], _remembered_layout()
    dim, step = call["dim"] % len(shape), call["step"]
    if layout is None or not layout.on(dim):
        if statically_known_true(call.x.shape[dim] == shape[dim]):
            return call.x.clone()
        axes = axes_on(call.layout, [dim])
        even = Split.chunked(dim, axes, shape[dim], call.mesh)
        layout = with_split(call.layout.reduced, even)
    layout, split = one_range_each(layout, dim, shape[dim])
    part, first, last = _slice_of(layout, split, call["start"], call.x.shape[dim], step)
    local = call.op(own_piece(call.x, part), layout.local_shape(shape), dim, first, last, step)
    return wrap_result(call, local, layout)


@decomposition("select", "first", when=lambda x, dim, index: _splits(x, dim))
def select(call: Call) -> Any:
    """Select along a split dim. One rank owns the result, which is split over another dim in otherwise empty pieces."""
    x, dim, index = call.x, call["dim"], call["index"]
    if call.traced or not (-x.ndim <= dim < x.ndim and -x.shape[dim] <= index < x.shape[dim]):
        call.validate()
    return x.narrow(dim, index + x.shape[dim] if guard_or_false(index < 0) else index, 1).squeeze(dim)


@decomposition("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind", "first")
def split(call: Call) -> Any:
    x, dim = call.x, call["dim"]
    if call.op.overloadpacket in (aten.unsafe_split, aten.unsafe_split_with_sizes):
        # Torch's recurrent cells write to these parts, which autograd refuses for views that come several at a time.
        copies = x.requires_grad and torch.is_grad_enabled() and not _splits(x, dim)
        return [part.clone() if copies else part for part in x.split(call.args[1], dim)]
    if not x.ndim or call.op is aten.split.sizes:
        return NotImplemented
    if _splits(x, dim):
        if call.op.overloadpacket is aten.unbind:
            return [x.select(dim, index) for index in range(len(call.outputs))]
        sizes = [output.shape[dim] for output in call.outputs if output]
        return [x.narrow(dim, start, n) for start, n in zip(accumulate(sizes, initial=0), sizes, strict=False)]
    if call.is_below_autograd or not (x.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    return list(_split_parts(x, call.op, call.args[1:], call.kwargs, dim))


class _SplitParts(torch.autograd.Function):
    """Runs `split` or `unbind` along a whole dim, and gives an unused part a split gradient of zeros.

    Autograd's own formula would use plain zeros of the global size.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Any, args: Any, kwargs: Any, dim: int) -> Any:
        with skipping_interception():
            parts = op(x, *args, **kwargs)
        ctx.set_materialize_grads(False)
        ctx.specs, ctx.device = [part._spec.gradient for part in parts], x.device
        ctx.join = partial(torch.stack if op.overloadpacket is aten.unbind else torch.cat, dim=dim)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        def zeros(spec: Spec) -> Tensor:
            local = torch.zeros(spec.layout.local_shape(spec.shape), dtype=spec.dtype, device=ctx.device)
            return wrap(spec.conform(local), spec)

        filled = [zeros(spec) if grad is None else grad for grad, spec in zip(grads, ctx.specs, strict=True)]
        return ctx.join(filled), None, None, None, None


_split_parts = make_apply(_SplitParts, direct=True)
