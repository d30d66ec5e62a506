"""Plans for views. They run below autograd, which so treats them as it treats the views of any tensor."""

from typing import Any

import torch
from torch import Tensor

from shardwise._compat.dispatcher import copy_lazy_signs, share_storage, tracking_versions
from shardwise._compat.engine import accumulating_leaf
from shardwise._compat.tracing import in_sight
from shardwise._lowering.call import Call
from shardwise._lowering.functional import local_op
from shardwise._lowering.gather import announcer
from shardwise._lowering.propagation import loses_split, place
from shardwise._lowering.registry import Alias, Dims, Program, Rule, lowering, rule_for
from shardwise._sharding.sizes import equal
from shardwise._tensor.adoption import is_adopting_gradient
from shardwise._tensor.core import ShardTensor, shell, wrap
from shardwise._tensor.local import whole
from shardwise._tensor.materialized import Mirror, MirrorView, piece_to_view
from shardwise._tensor.size_tensor import carrier_of
from shardwise._tensor.spec import Spec, dense_spec, order_of, spec_of
from shardwise._tensor.user_functions import keep_gradient_in_place

_WHOLE = Rule(
    lambda call: Dims(
        [[None] * o.tensor.ndim for o in call.operands], [[None] * len(o.shape) for o in call.outputs if o]
    ),
    takes_empty=True,
)


def plan_view(call: Call) -> Program:
    x, planner = call.x, lowering.find(call.op)
    assert isinstance(x, ShardTensor)
    base, alias = x._spec, None
    by_rule = _by_rule(call)
    if planner and (by_rule.mirror or not rule_for(call.op)):
        alias = planner(call)
    layouts, take, moved, fetch = alias or by_rule

    specs = []
    for output, layout in zip(call.outputs, layouts, strict=True):
        assert output is not None
        # The shape-only run starts at 0, so its offset is relative, unless the call names an absolute one.
        start = 0 if call.get("storage_offset") is not None else base.offset * x.itemsize // output.dtype.itemsize
        offset = start + in_sight(output.offset)
        stride = tuple(map(in_sight, output.stride))
        specs.append(spec_of(output.shape, stride, offset, output.dtype, layout, call.traced))
    announce = mirror_spec = None
    if moved:
        like = base if fetch or equal(moved[0], base.shape) else specs[0]
        mirror_spec = dense_spec(moved[0], order_of(like.shape, like.stride), x.dtype, moved[1], call.traced)
        if loses_split(call.operands[0], moved[1]):
            announce = announcer(call, call.operands[:1])
    signed = x.is_complex() or call.op is torch.ops.aten._neg_view.default
    differentiable = call.op is not torch.ops.aten.detach.default

    def plan(*args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if announce:
            announce()
        if not differentiable and is_adopting_gradient():
            if type(accumulating_leaf()) is not ShardTensor:  # a hook has split a plain tensor's gradient
                return whole(x).clone()
            # Autograd adopts a wrapper that nothing else refers to, but another wrapper may have the same piece.
            return wrap(x._spec.conform(x._local.clone()), x._spec.dense)
        if x.requires_grad and differentiable and torch.is_grad_enabled():
            keep_gradient_in_place(x)
        mirror = Mirror(x, mirror_spec, fetch) if mirror_spec else x._mirror
        with tracking_versions():
            result = take(x._local if mirror is None else mirror.local if mirror_spec else piece_to_view(x))
        if isinstance(result, Tensor):
            return _view(x, result, specs[0], mirror, signed)
        return [_view(x, local, spec, mirror, signed) for local, spec in zip(result, specs, strict=True)]

    return plan


def _by_rule(call: Call) -> Alias:
    rule = rule_for(call.op)
    dims = rule and rule.relate(call)
    if not rule or not dims:
        rule, dims = _WHOLE, _WHOLE.relate(call)
    assert dims
    pending = call.layout.pending
    # A view that only picks elements commutes with any reduction.
    placing = place(call, rule, dims, pending if rule.additive else ())
    run, rest, kwargs = local_op(call, rule, placing), call.args[1:], call.kwargs
    moved = None if placing.inputs[0] is call.layout else (tuple(call.x.shape), placing.inputs[0])
    return Alias(placing.outputs, lambda local: run(local, *rest, **kwargs), moved)


def _view(base: ShardTensor, local: Tensor, spec: Spec, mirror: Any, signed: bool) -> ShardTensor:
    if torch.is_inference_mode_enabled() == base.is_inference():
        x = shell(spec, local.device)
    else:  # a view is an inference tensor if and only if its base is
        with torch.inference_mode(base.is_inference()):
            x = shell(spec, local.device)
    share_storage(x, base)  # AOTAutograd finds aliases by their storage
    if signed or base.is_neg():
        copy_lazy_signs(x, local)
    if mirror is not None:
        x._mirror = mirror
    if type(mirror) is Mirror:
        x._source = MirrorView(mirror, local)
    else:
        x._local = local
    if spec.traced:
        x._carrier = carrier_of(spec, local)
    return x
