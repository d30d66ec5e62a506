"""Attention, along dims that it treats independently."""

from shardwise._layout.sizes import holds
from shardwise._ops.forms import rule
from shardwise._tensor.call import Call
from shardwise._tensor.pattern import Pattern
from shardwise._tensor.rules import Dims

_BY_QUERY = Pattern("... query _, ... _ _, ... _ _, ... query? _? -> ... query _")
_BY_HEAD = Pattern("... _ _, ... _ _, ... _ _, ... _? _? -> ... _ _")
_BY_BATCH = Pattern("... _ _ _, ... _ _ _, ... _ _ _, ... _? _? _? -> ... _ _ _")


def attention(call: Call) -> Dims | None:
    call.assume_not_empty()  # the choice of a kernel asks
    if holds(call["dropout_p"] != 0):
        return None
    if call["enable_gqa"]:
        return _BY_BATCH(call)
    return (_BY_HEAD if call["is_causal"] else _BY_QUERY)(call)


rule("scaled_dot_product_attention", attention)
