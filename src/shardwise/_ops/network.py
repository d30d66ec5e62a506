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


def batch_norm(call: Call) -> Dims | None:
    """Running statistics are updated where they lie, so their channels cannot be shared out."""
    labels = list(range(call.x.ndim))
    if call["training"]:
        if call["running_mean"] is not None:
            return None
        labels = [1 if dim == 1 else None for dim in labels]  # type: ignore[misc]
    return Dims([labels] + [[1]] * (len(call.operands) - 1), [labels], broadcasts=False)


rule("batch_norm", batch_norm)
rule("group_norm", lambda call: independent_except(call, range(1, call.x.ndim)))
rule("instance_norm", lambda call: None if call["running_mean"] is not None else batch_and_channels(call))


def batch_and_channels(call: Call) -> Dims:
    labels = [0, 1] + [None] * (call.x.ndim - 2)
    return Dims([labels] + [[1]] * (len(call.operands) - 1), [labels], broadcasts=False)
