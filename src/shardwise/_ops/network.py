"""Norms and attention, along dims that they treat independently."""

from shardwise._layout.sizes import holds
from shardwise._ops.forms import independent_except, rule
from shardwise._tensor.call import Call
from shardwise._tensor.pattern import Pattern
from shardwise._tensor.rules import Dims


def normalized(call: Call) -> Dims:
    ndim = call.x.ndim
    return independent_except(call, range(ndim - len(call["normalized_shape"]), ndim))


rule("layer_norm rms_norm native_layer_norm", normalized)

_BY_QUERY = Pattern("... query _, ... _ _, ... _ _, ... query? _? -> ... query _")
_BY_HEAD = Pattern("... _ _, ... _ _, ... _ _, ... _? _? -> ... _ _")
_BY_BATCH = Pattern("... _ _ _, ... _ _ _, ... _ _ _, ... _? _? _? -> ... _ _ _")


def attention(call: Call) -> Dims | None:
    if holds(call["dropout_p"] != 0):
        return None
    if call["enable_gqa"]:
        return _BY_BATCH(call)
    return (_BY_HEAD if call["is_causal"] else _BY_QUERY)(call)


rule("scaled_dot_product_attention", attention)
