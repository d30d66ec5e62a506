"""Builds the programs of views. They run below autograd, which so treats them as it treats the views of any tensor.

Most views are views of each rank's piece. One that cuts across the pieces, as a reshape may, is *materialised*: it gets
memory of its own, which `_tensor` keeps in step with the base.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from shardwise._dispatch.call import Call
from shardwise._dispatch.element_writes import is_for_a_write
from shardwise._dispatch.functional import local_op
from shardwise._dispatch.gather import gather_warning
from shardwise._dispatch.propagation import loses_split, propagate
from shardwise._dispatch.registry import DimLabels, Program, Rule, ViewPlan, lowering, rule_for
from shardwise._layout import Layout
from shardwise._layout.sizes import equal, known
from shardwise._refusal import refusal
from shardwise._tensor.backward import keep_gradient_in_place
from shardwise._tensor.core import ShardTensor, bare_wrapper, is_adopting_gradient, wrap
from shardwise._tensor.local import whole
from shardwise._tensor.materialized import MaterializedSource, MaterializedView, piece_to_view
from shardwise._tensor.spec import Spec, dense_spec, order_of, spec_of
from shardwise._torch.autograd import accumulating_leaf, current_autograd_node
from shardwise._torch.dispatcher import tracking_versions, tree_leaves
from shardwise._torch.tensors import allowing_data_ptr, copy_lazy_signs, share_storage
from shardwise._torch.tracing import reproxied, size_hint

aten = torch.ops.aten

_WHOLE = Rule(
    lambda call: DimLabels(
        [[None] * o.tensor.ndim for o in call.operands], [[None] * len(o.shape) for o in call.outputs if o]
    ),
    takes_empty=True,
)
"""The rule for a view that has none, by which every dim must be whole."""


RESHAPES = {
    aten.view.default: "ViewBackward0",
    aten._reshape_alias.default: "ReshapeAliasBackward0",
    aten.squeeze.default: "SqueezeBackward0",
    aten.squeeze.dim: "SqueezeBackward1",
    aten.squeeze.dims: "SqueezeBackward2",
}
"""The views that may merge, divide or drop a split dim, and the names of their autograd nodes."""
_KEY = "shardwise: reshaped"
"""Under this key, an autograd node's metadata holds the shape and layout of each result that has been reshaped."""


def lower_view(call: Call) -> Program:
    """Build the program for a view, from the op's rule, or from its lowering if the rule would move the tensor."""
    x, lower = call.x, lowering.find(call.op)
    assert isinstance(x, ShardTensor)
    base, plan = x._spec, None
    if call.traced:
        _refuse_unchecked_bounds(call)
    by_rule = _plan_by_rule(call)
    if lower and (by_rule.materialized or not rule_for(call.op)):
        plan = lower(call)
    layouts, take, moved, fetch = plan or by_rule

    specs = []
    for output, layout in zip(call.outputs, layouts, strict=True):
        assert output is not None
        # The shape-only run starts at 0, so its offset is relative, unless the call names an absolute one.
        start = 0 if call.get("storage_offset") is not None else base.offset * x.itemsize // output.dtype.itemsize
        offset = start + reproxied(output.offset)
        stride = tuple(map(reproxied, output.stride))
        specs.append(spec_of(output.shape, stride, offset, output.dtype, layout, call.traced))
    warn = materialized_spec = None
    if moved:
        shape, layout = moved
        like = base if fetch or equal(shape, base.shape) else specs[0]
        materialized_spec = dense_spec(shape, order_of(like.shape, like.stride), x.dtype, layout, call.traced)
        if loses_split(call.operands[0], layout):
            warn = gather_warning(call, call.operands[:1])
    signed = x.is_complex() or call.op is aten._neg_view.default
    differentiable = call.op is not aten.detach.default
    reshapes = bool(moved) and not call.traced and call.op in RESHAPES and not (warn or base.layout.partials)
    is_element = reshapes and not specs[0].shape and bool(base.layout.splits)

    def program(*args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if warn:
            warn()
        if not differentiable and is_adopting_gradient():
            if type(accumulating_leaf()) is not ShardTensor:  # a hook has split a plain tensor's gradient
                return whole(x).clone()
            # Autograd adopts a wrapper that nothing else refers to, but another wrapper may have the same piece.
            return wrap(x._spec.conform(x._local.clone()), x._spec.dense)
        if differentiable:
            x._was_viewed = True
            if x.requires_grad and torch.is_grad_enabled():
                keep_gradient_in_place(x)
        if is_element and is_for_a_write():
            element = MaterializedView(x, specs[0].dense, local=piece_to_view(x).new_ones(())).mark_unfetched()
            with tracking_versions():
                return _wrap_view(x, element.local.view(()), specs[0], element, signed)
        if reshapes:
            _remember_cuts(x)
            if (cuts := _remembered_cuts(specs[0].shape)) is not None and cuts.mesh is base.layout.mesh:
                return _reshaped_to(x, specs[0], cuts, signed)
        materialized = MaterializedView(x, materialized_spec, fetch) if materialized_spec else x._materialized
        with tracking_versions():
            result = take(
                x._local if materialized is None else materialized.local if materialized_spec else piece_to_view(x)
            )
        if isinstance(result, Tensor):
            return _wrap_view(x, result, specs[0], materialized, signed)
        return [_wrap_view(x, local, spec, materialized, signed) for local, spec in zip(result, specs, strict=True)]

    return program


def _reshaped_to(x: ShardTensor, like: Spec, layout: Layout, signed: bool) -> ShardTensor:
    """Return the view of `x` that has the geometry of `like`, materialised in `layout`."""
    spec = spec_of(like.shape, like.stride, like.offset, like.dtype, layout, False)
    materialized = MaterializedView(x, spec.dense)
    with tracking_versions():
        return _wrap_view(x, materialized.local.view_as(materialized.local), spec, materialized, signed)


def _refuse_unchecked_bounds(call: Call) -> None:
    """Refuse a traced view whose bounds depend on data and may be out of range.

    Torch would give such a view new symbols for its sizes, and other new symbols to the view of the piece.
    """
    symbols: list[Any] = [n for n in tree_leaves((call.args, call.kwargs)) if type(n) is torch.SymInt]
    given = [n for n in symbols if not known(n)]
    if not given:
        return
    found = [n for output in call.outputs if output for n in (*output.shape, output.offset)]
    if free_unbacked_symbols(found) - free_unbacked_symbols([*given, *call.x.shape, *call.x.stride()]):
        raise refusal(
            f"A compiled {call.op} of a ShardTensor {tuple(map(size_hint, call.x.shape))} has a bound that depends on "
            "data, and may be out of range. State its range first, as in torch._check(0 <= n) and "
            "torch._check(n <= size), or use index_select."
        )


def _plan_by_rule(call: Call) -> ViewPlan:
    rule = rule_for(call.op)
    dims = rule and rule.relate(call)
    if not rule or not dims:
        rule, dims = _WHOLE, _WHOLE.relate(call)
    assert dims
    partials = call.layout.partials
    # A view that only picks elements commutes with any reduction.
    sharding = propagate(call, rule, dims, partials if rule.additive else ())
    run, rest, kwargs = local_op(call, rule, sharding), call.args[1:], call.kwargs
    moved = None if sharding.inputs[0] is call.layout else (tuple(call.x.shape), sharding.inputs[0])
    return ViewPlan(sharding.outputs, lambda local: run(local, *rest, **kwargs), moved)


def _wrap_view(base: ShardTensor, local: Tensor, spec: Spec, materialized: Any, signed: bool) -> ShardTensor:
    """Wrap `local` as a ShardTensor that torch takes for an alias of `base`."""
    if torch.is_inference_mode_enabled() == base.is_inference():
        x = bare_wrapper(spec, local.device)
    else:  # a view is an inference tensor if and only if its base is
        with torch.inference_mode(base.is_inference()):
            x = bare_wrapper(spec, local.device)
    try:
        share_storage(x, base)  # AOTAutograd finds aliases by their storage
    except RuntimeError:  # the base is an argument of a user's Function
        with allowing_data_ptr(base):
            share_storage(x, base)
    if signed or base.is_neg():
        copy_lazy_signs(x, local)
    if materialized is not None:
        x._materialized = materialized
    if type(materialized) is MaterializedView:
        x._source = MaterializedSource(materialized, local)
    else:
        x._local = local
    return x


def _remember_cuts(x: ShardTensor) -> None:
    """Note the layout of `x` on its autograd node. Call this when `x` is reshaped across its cuts.

    Autograd computes the gradient of `x` as a view of the result's gradient, which is materialised too. Left alone,
    that view would get the nearest cuts, which need not be those of `x`, and it would keep its base alive. The next
    node would then move it again, and so hold three copies where one process holds one.
    """
    node = x.grad_fn
    if node is None or not torch.is_grad_enabled():
        return
    metadata: Any = node.metadata
    if _KEY not in metadata:
        node.register_prehook(_without_bases)
    metadata.setdefault(_KEY, {})[x.output_nr] = x._spec.shape, x._spec.layout.reduced


def _remembered_cuts(shape: tuple[int, ...]) -> Layout | None:
    """If backward is taking a view of this shape as the gradient of a reshaped tensor, return that tensor's layout."""
    node = current_autograd_node()
    if node is None or node.name() not in RESHAPES.values() or torch.is_grad_enabled():
        return None
    source, number = node.next_functions[0]
    known_shape, layout = source.metadata.get(_KEY, {}).get(number, (None, None))
    return layout if known_shape == shape else None


def _without_bases(grads: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace the gradients that are materialised views by tensors of their own, so that their bases can be freed."""

    def alone(grad: Any) -> Any:
        if type(grad) is not ShardTensor or grad._materialized is None or grad.requires_grad or grad._spec.traced:
            return grad
        return wrap(grad._spec.conform(grad._local), grad._spec.dense)

    return tuple(map(alone, grads))
